"""When a call to a stage is made again, and when it is given up."""

import asyncio
import logging
import random
import time
from typing import Any, Self

from grpc import RpcError  # type: ignore[import-untyped]
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import DeploymentUnavailableError

from deployments import metrics
from engines.audio.workers import WorkerLostError
from engines.errors import GaveUpError, ServiceError, UnavailableError
from engines.settings import Settings

_SUSPECT_AFTER, MOST_LOSSES = 2, 4
_LEAST_WAIT = 10
_RETRY_AFTER = 30

logger = logging.getLogger("ray.serve")


class OutdatedError(ServiceError):
    """During an update, a window reached a stage that has another model. Only its Ingress can start it over."""


class Retries:
    """What one caller's calls to a stage share."""

    def __init__(self, stage: str, settings: Settings) -> None:
        self.stage, self.model, self.wait = stage, settings.model, settings.limits.wait_seconds
        self.suspects = asyncio.Lock()


class Attempts:
    """One call's. Calls that have been in two deaths go one at a time, so one that kills takes no other with it."""

    def __init__(self, retries: Retries) -> None:
        self._shared, self._losses, self._alone = retries, 0, False
        self._deadline = time.monotonic() + retries.wait
        self._outdated_since = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.forgive()

    def forgive(self) -> None:
        """After progress."""
        if self._alone:
            self._shared.suspects.release()
        self._losses, self._alone = 0, False
        self._deadline = time.monotonic() + self._shared.wait

    async def routed(self, response: Any) -> None:
        """Serve would wait for a replica for ever, and has no public way to tell that from a call that is running."""
        shared = self._shared
        try:
            async with asyncio.timeout(max(self._deadline - time.monotonic(), min(shared.wait, _LEAST_WAIT))):
                await response._fetch_future_result_async()
        except TimeoutError:
            why = f"No {shared.stage} replica of {shared.model} was free for {shared.wait:g} s (limits.wait_seconds)."
            raise UnavailableError(why, _RETRY_AFTER) from None
        except DeploymentUnavailableError:
            why = f"The {shared.stage} of {shared.model} fails to start. The server's log has the cause."
            raise UnavailableError(why, _RETRY_AFTER) from None

    async def prepare_next(self, error: BaseException) -> None:
        """Called while `error` is being handled, which is raised on unless it calls for another attempt."""
        shared, task = self._shared, asyncio.current_task()
        if task and task.cancelling():
            raise asyncio.CancelledError
        if isinstance(error, OutdatedError) and shared.stage == "features":
            self._outdated_since = self._outdated_since or time.monotonic()
            if time.monotonic() - self._outdated_since > shared.wait:
                raise UnavailableError(str(error), _RETRY_AFTER)
            await asyncio.sleep(1)
        elif _is_loss(error):
            # Serve cancels all of a request's calls with the first, so this task's own cancellation may be on its way.
            await asyncio.sleep(random.uniform(0.1, 0.3))
            await self._count_loss(type(error).__name__)
        else:
            raise
        metrics.count_retry(shared.model, shared.stage)

    async def _count_loss(self, kind: str) -> None:
        shared = self._shared
        self._losses, self._deadline = self._losses + 1, time.monotonic() + shared.wait
        logger.warning(
            "The %s replica was lost (%s), in attempt %d of %d", shared.stage, kind, self._losses, MOST_LOSSES
        )
        if self._losses == MOST_LOSSES:
            raise GaveUpError(
                f"The {shared.stage} replica died each of the {MOST_LOSSES} times that one was given this recording. "
                "The server's log has the cause."
            )
        if self._losses == _SUSPECT_AFTER:
            self._alone = await shared.suspects.acquire()


def _is_loss(error: BaseException) -> bool:
    """A death is an ActorDiedError through the object store, and over gRPC an ActorUnavailableError or gRPC's own.

    A call that the router gave up is cancelled, and a stream that is cut short may just stop.
    """
    if isinstance(error, RayTaskError):  # The replica lives, and its code raised this.
        return False
    if isinstance(error, RuntimeError) and str(error).startswith("Unexpected error (StatusCode"):
        return True
    return isinstance(error, RayError | RpcError | asyncio.CancelledError | StopAsyncIteration | WorkerLostError)
