"""What Features, Encoder and Decoder have in common: health, backlog, and how a call fails."""

import asyncio
import logging
import os
import threading
from typing import Any

from deployments import metrics
from deployments.placement import own_gpu, take_seat
from deployments.retries import OutdatedError
from deployments.scaling import BACKLOG
from engines.audio.workers import WorkerLostError
from engines.errors import InputError, ServiceError
from engines.handoff import close_orphaned_pools
from engines.queues import Backlog
from engines.settings import Settings

logger = logging.getLogger("ray.serve")


class Stage:
    def __init__(self, name: str, settings: Settings) -> None:
        take_seat()
        self._signature, self._backlog, self._ending = settings.signature, Backlog(), False
        metrics.watch_queue(settings.model, name, lambda: self._backlog.size)

    def _check(self) -> None:
        """Raise if this replica can do no more work."""
        raise NotImplementedError

    def _close(self) -> None:
        """End any processes that would outlive this one."""

    def _end(self) -> None:
        try:
            self._close()
        finally:
            os._exit(1)

    async def check_health(self) -> None:
        """A replica that fails also ends. Serve would wait for its calls, which are retried elsewhere once it has."""
        close_orphaned_pools()
        try:
            self._check()
        except Exception:
            if not self._ending:
                self._ending = True
                logger.exception("This replica has failed, and will end")
                threading.Timer(1, self._end).start()
            raise

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {BACKLOG: self._backlog.mean()}

    async def record_routing_stats(self) -> dict[str, Any]:
        return {"gpu": own_gpu()}

    async def wake(self) -> None:
        """A call that waits is what makes Serve start a deployment that has no replica."""

    def _expect(self, signature: str) -> None:
        if signature != self._signature:
            raise OutdatedError(f"The model is being changed between {signature} and {self._signature}.")

    async def _reply_to(self, error: Exception) -> Exception:
        """What the caller acts on is returned, because Ray would log it as a fault and change its type."""
        if isinstance(error, InputError | ServiceError | WorkerLostError):
            return error.with_traceback(None)
        try:
            await self.check_health()
        except Exception:
            await asyncio.Event().wait()  # The caller learns of it as of any other death.
        raise error
