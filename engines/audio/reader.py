"""Reads many recordings at once, off the event loop."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor

from engines import memfd
from engines.audio.container import Upload
from engines.audio.reading import Rules, Step, read, warm_up
from engines.audio.workers import Workers
from engines.settings import Settings
from engines.timing import StageTimes

_MOST_CORES = 16
_SMALL_BYTES = 1 << 20
"""A smaller recording costs far more in pieces than whole, which is worth it only when it is alone."""


def reading_cores(settings: Settings) -> int:
    """One core reads far faster than a model transcribes on a CPU, and far slower than one on a GPU."""
    if settings.device == "cpu" or not memfd.AVAILABLE:
        return 1
    return min(len(os.sched_getaffinity(0)), _MOST_CORES)


class Reader:
    """One core means one thread. More mean processes, because PyAV gives up the GIL several times a packet,
    and threads that all do so mostly wait for each other.
    """

    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._workers = Workers(cores, warm_up) if cores > 1 else None
        # These threads only wait for the workers. With two for each, its next job is always queued.
        self._threads = ThreadPoolExecutor(2 * cores if self._workers else 1, "audio")
        self._threads.submit(warm_up).result()

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    async def __call__(
        self, upload: Upload, rules: Rules, times: StageTimes, requests: int = 1
    ) -> AsyncGenerator[Step, None]:
        """A recording is spread over its share of the cores, among so many `requests`."""

        def advance(asked: float) -> Step:
            start = time.perf_counter()
            step = next(steps)
            times.record("queue", start - asked)
            times.record("features", time.perf_counter() - start)
            return step

        whole = requests > 1 and len(upload.data) < _SMALL_BYTES
        steps = read(upload, rules, self._workers, 1 if whole else self._cores // requests)
        step, running = Step([]), None
        try:
            while step.duration is None:
                running = self._threads.submit(advance, time.perf_counter())
                yield (step := await asyncio.wrap_future(running))
        finally:
            if running:
                running.add_done_callback(lambda _: steps.close())
