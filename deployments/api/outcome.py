"""Counts and logs how each audio request ends."""

import logging
import time
from collections.abc import AsyncIterator
from typing import Self

from deployments import metrics
from deployments.api.responses import CLIENT_LEFT, status_of
from deployments.proxy import PLAIN_ID
from engines.transcript import Transcript

logger = logging.getLogger("ray.serve")

_REFUSALS = {413: "too_large", 429: "overloaded", 503: "unavailable"}


class Outcome:
    """Keeps nothing that a client wrote or said. An error's message can quote either, so only its type is logged."""

    def __init__(self, request_id: str) -> None:
        self._id = request_id if PLAIN_ID.fullmatch(request_id) else "-"
        self._model, self._start = metrics.NO_MODEL, time.perf_counter()
        self._done: Transcript | None = None
        self._error: BaseException | None = None

    def begin(self, model: str) -> None:
        """The upload has come, and is for this model."""
        self._model, self._start = model, time.perf_counter()

    def finish(self, transcript: Transcript) -> None:
        self._done = transcript

    async def follow(self, parts: AsyncIterator[Transcript]) -> AsyncIterator[Transcript]:
        """A stream's status is 200 whatever happens later, so it is judged by its parts."""
        total = Transcript()
        try:
            async for part in parts:
                total.duration = part.duration
                total.times.add(part.times)
                yield part
        except Exception as error:
            self._error = error
            raise
        self.finish(total)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, raised: BaseException | None, __: object) -> None:
        error, seconds = self._error or raised, time.perf_counter() - self._start
        if isinstance(error, Exception):
            status, what = status_of(error), type(error).__name__
        elif self._done:
            status, what = 200, f"{self._done.duration:.1f} s of audio"
            metrics.record_transcript(self._model, self._done, seconds)
        else:
            status, what = CLIENT_LEFT, "the client left"
        metrics.count_request(self._model, status)
        if reason := _REFUSALS.get(status):
            metrics.count_refusal(self._model, reason)
        # Ray sends what goes to stderr through two more processes, so only faults go there as well as to the file.
        # With its access log off, Serve would leave the id out of the file.
        extra = {"log_to_stderr": status == 500, "request_id": self._id}
        logger.info("%d in %.0f ms: %s, model %s", status, seconds * 1000, what, self._model, extra=extra)
