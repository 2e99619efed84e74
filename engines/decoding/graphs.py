"""Runs a decoder step as a CUDA graph, padded up to the nearest captured size."""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from engines.decoding.scheduler import Plan
from engines.device import GraphPool, staged, upload

type Step = Callable[[Tensor, Tensor], None]
"""Takes each lane's slot and position."""


def bucket_sizes(most: int) -> list[int]:
    return [size for size in (1, 2, 4, 8, 16, *range(32, most, 32)) if size < most] + [most]


class EagerRunner:
    def __init__(self, step: Step, device: torch.device) -> None:
        self._step = step
        self._device = device

    def __call__(self, plan: Plan) -> None:
        self._step(*upload([plan.slots, plan.positions], self._device))


class GraphRunner:
    """Padding lanes work on `idle_slot`."""

    def __init__(self, step: Step, device: torch.device, lanes: int, idle_slot: int) -> None:
        self._idle_slot, self._device = idle_slot, device
        self._sizes = bucket_sizes(lanes)
        pool = GraphPool()
        self._graphs = {
            size: pool.capture(lambda inputs: step(*inputs), self._padded(Plan([]), size).to(device))
            for size in reversed(self._sizes)  # Largest first, so that the others fit in its memory.
        }

    def __call__(self, plan: Plan) -> None:
        size = self._sizes[bisect_left(self._sizes, len(plan.slots))]
        self._graphs[size](self._padded(plan, size))

    def _padded(self, plan: Plan, size: int) -> Tensor:
        padding = size - len(plan.slots)
        return staged([plan.slots + [self._idle_slot] * padding, plan.positions + [0] * padding], self._device)
