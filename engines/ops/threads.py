"""Spreads work that frees the GIL over as many threads as torch has."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import torch


def side_by_side[Part, Result](work: Callable[[Part], Result], parts: Iterable[Part]) -> list[Result]:
    """Each thread takes the next part when it is free, so one that loses its core holds up no other.

    The caller works too, and waits for no helper that has yet to start. So calls may be nested.
    """

    def job(index: int, part: Part) -> None:
        results[index] = work(part)

    results: dict[int, Result] = {}
    jobs = deque(partial(job, *numbered) for numbered in enumerate(parts))
    helpers = [_helpers().submit(_drain, jobs) for _ in range(min(len(jobs), torch.get_num_threads()) - 1)]
    _drain(jobs)
    for helper in [each for each in helpers if not each.cancel()]:
        helper.result()
    return [results[index] for index in range(len(results))]


def _drain(jobs: deque[partial[None]]) -> None:
    """Emptied, the queue keeps no tensor alive for a cancelled helper that is still in line."""
    while True:
        try:
            job = jobs.popleft()
        except IndexError:
            return
        job()


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(torch.get_num_threads() - 1, "kernels")
