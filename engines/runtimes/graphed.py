"""CUDA graphs for an encoder, so that a batch costs the host one launch however busy Python is."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from engines.device import GraphPool

_PART = 4


def graphed(module: nn.Module, batch_size: int, shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    """A batch runs in small parts, which fill a GPU and are a little quicker for each window than large ones."""
    like, pool = next(module.parameters()), GraphPool()
    sizes = range(min(batch_size, _PART), 0, -1)
    graphs = {size: pool.capture(module, like.new_zeros(size, *shape)) for size in sizes}

    def run(features: Tensor) -> Tensor:
        states = [graphs[len(part)](part).clone() for part in features.split(_PART)]
        return torch.cat(states) if len(states) > 1 else states[0]

    return run
