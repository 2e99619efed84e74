"""The Encoder deployment."""

from ray.serve.handle import DeploymentHandle

from deployments.hops import Hop
from deployments.relay import Relay
from deployments.stage import Stage
from engines.families import open_family
from engines.handoff import Parcel, receive
from engines.options import Job
from engines.settings import Settings
from engines.stages import encoder_stage
from engines.transcript import Decoded


class Encoder(Stage):
    def __init__(self, settings: Settings, decoder: DeploymentHandle) -> None:
        super().__init__("encoder", settings)
        self._stage = encoder_stage(open_family(settings), settings)
        self._relay = Relay("encoder", settings, self._stage, self._backlog, Hop(decoder, "decoder", settings))

    async def __call__(self, signature: str, parcel: Parcel, job: Job, _busy_for: float) -> Decoded | Exception | None:
        try:
            self._expect(signature)
            features = receive(parcel, self._stage.device)
            return None if features is None else await self._relay(features, job)
        except Exception as error:
            return await self._reply_to(error)

    def _check(self) -> None:
        self._stage.health.check()
