"""The Decoder deployment."""

from deployments import metrics
from deployments.stage import Stage
from engines.device import open_device
from engines.families import open_family
from engines.handoff import Parcel, receive, shares_device
from engines.options import Job
from engines.settings import Settings
from engines.transcript import Decoded


class Decoder(Stage):
    def __init__(self, settings: Settings) -> None:
        super().__init__("decoder", settings)
        self._device = open_device(settings.device)
        self._decoder = open_family(settings).decoder()
        slots = settings.decoder.batch_size
        metrics.watch_cache(settings.model, "decoder", "decoder", lambda: min(self._backlog.size, slots), slots)

    async def __call__(
        self, signature: str, parcel: Parcel, job: Job, sender_busy_for: float
    ) -> Decoded | Exception | None:
        try:
            self._expect(signature)
            if (states := receive(parcel, self._device)) is None:
                return None
            with self._backlog.holding():
                return await self._decoder(states, job, sender_busy_for * shares_device(parcel, self._device))
        except Exception as error:
            return await self._reply_to(error)

    def _check(self) -> None:
        self._decoder.check_health()

    def _close(self) -> None:
        self._decoder.close()

    def __del__(self) -> None:
        if hasattr(self, "_decoder"):
            self._close()
