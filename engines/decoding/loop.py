"""Drives a stepping decoder on its own thread, for asyncio callers."""

import asyncio
import threading
import time
from asyncio import Future
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Protocol, runtime_checkable

from engines.futures import settle
from engines.health import Health


class SteppingDecoder[Request, Result](Protocol):
    def add(self, request: Request) -> None: ...

    def abort(self, request: Request) -> None:
        """Its tensors may be overwritten once nothing refers to them, so keep those that queued work will read."""

    def step(self) -> list[tuple[Request, Result | Exception]]:
        """Advance every running request, and return those that have ended or failed."""


@runtime_checkable
class Remote(Protocol):
    """A decoder in other processes, which can die between steps and must be ended."""

    def check_health(self) -> None: ...

    def close(self) -> None: ...


class StepLoop[Request, Result]:
    """Requests join and leave between steps. A failed step fails them all, and every later one.

    A step of a few requests costs nearly as much as one of many, and takes that time from an encoder on the
    same device. So while more requests are coming, steps wait until `worth_a_step` are here.
    """

    def __init__(self, decoder: SteppingDecoder[Request, Result], worth_a_step: int = 1) -> None:
        self._decoder = decoder
        self._worth_a_step, self._waiting_until = worth_a_step, 0.0
        self._remote = decoder if isinstance(decoder, Remote) else None
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._pending: dict[Request, Future[Result]] = {}
        self._health = Health("decoder")
        self._thread = threading.Thread(target=self._run, name="decoder", daemon=True)
        self._thread.start()

    async def __call__(self, request: Request, more_in: float | None = None) -> Result:
        """`more_in` is the seconds until further requests are due, or 0 if none is."""
        future: Future[Result] = asyncio.get_running_loop().create_future()
        if more_in is not None:
            self._waiting_until = time.monotonic() + more_in + min(more_in / 2, 0.25)
        self._inbox.put(partial(self._add, request, future))
        try:
            return await future
        except asyncio.CancelledError:
            self._inbox.put(partial(self._abort, request))
            raise

    def check_health(self) -> None:
        self._health.check()
        if self._remote:
            self._remote.check_health()

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join(timeout=10)
        if self._remote:
            self._remote.close()

    def _run(self) -> None:
        while True:
            try:
                with suppress(Empty):
                    while message := self._inbox.get(timeout=self._patience()):
                        message()
                        del message  # An aborted request's states are handed back when nothing refers to them.
                    return
                self._step()
            except Exception as error:
                self._health.failure = error
                settle([(self._pending.pop(request), error) for request in list(self._pending)])

    def _step(self) -> None:
        self._health.busy_since = time.perf_counter()
        settle([(self._pending.pop(request), result) for request, result in self._decoder.step()])
        self._health.busy_since = None

    def _patience(self) -> float | None:
        if not self._pending:
            return None
        return max(0, self._waiting_until - time.monotonic()) * (len(self._pending) < self._worth_a_step)

    def _add(self, request: Request, future: Future[Result]) -> None:
        try:
            self.check_health()
            self._decoder.add(request)
            self._pending[request] = future
        except Exception as error:
            settle([(future, error)])

    def _abort(self, request: Request) -> None:
        if self._pending.pop(request, None):
            self._decoder.abort(request)
