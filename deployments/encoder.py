"""The Encoder deployment."""

from ray.serve.handle import DeploymentHandle

from deployments.relay import Relay
from engines.families import open_family
from engines.handoff import Parcel, receive
from engines.options import Job
from engines.settings import Settings
from engines.stages import encoder_stage
from engines.transcript import Decoded


class Encoder:
    def __init__(self, settings: Settings, decoder: DeploymentHandle) -> None:
        stage = encoder_stage(open_family(settings), settings)
        self._device = stage.device
        self._relay = Relay(stage, settings.encoder, settings.windows_in_flight, decoder)

    async def __call__(self, parcel: Parcel, job: Job, _sender_busy_for: float) -> Decoded | None:
        features = receive(parcel, self._device)
        return None if features is None else await self._relay(features, job)
