"""Gives a batch's results to those who await them."""

import asyncio
from asyncio import Future
from contextlib import suppress
from typing import Any


def settle(outcomes: list[tuple[Future[Any], object]]) -> None:
    """From any thread. Waking an event loop is a system call, so one does for all."""

    def deliver(loop: asyncio.AbstractEventLoop) -> None:
        for future, outcome in outcomes:
            if future.get_loop() is loop and not future.done():
                future.set_exception(outcome) if isinstance(outcome, Exception) else future.set_result(outcome)

    for loop in {future.get_loop() for future, _ in outcomes}:
        with suppress(RuntimeError):  # It has closed.
            loop.call_soon_threadsafe(deliver, loop)
