"""The Decoder deployment."""

from engines.device import open_device
from engines.families import open_family
from engines.handoff import Parcel, receive, shares_device
from engines.options import Job
from engines.settings import Settings
from engines.transcript import Decoded


class Decoder:
    def __init__(self, settings: Settings) -> None:
        self._device = open_device(settings.device)
        self._decoder = open_family(settings).decoder()

    async def __call__(self, parcel: Parcel, job: Job, sender_busy_for: float) -> Decoded | None:
        if (states := receive(parcel, self._device)) is None:
            return None
        return await self._decoder(states, job, sender_busy_for * shares_device(parcel, self._device))

    async def check_health(self) -> None:
        self._decoder.check_health()

    def __del__(self) -> None:
        if hasattr(self, "_decoder"):
            self._decoder.close()
