"""CUDA graphs for an encoder, so that a batch costs the host one launch however busy Python is."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from engines.device import GraphPool


def graphed(module: nn.Module, batch_size: int, shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    """Graphs are for powers of two, and other sizes are run as a sum of those."""
    like, pool = next(module.parameters()), GraphPool()
    sizes = [1 << bit for bit in reversed(range(batch_size.bit_length()))]
    graphs = {size: pool.capture(module, like.new_zeros(size, *shape)) for size in sizes}

    def run(features: Tensor) -> Tensor:
        parts = features.split([size for size in sizes if size & len(features)])
        states = [graphs[len(part)](part).clone() for part in parts]
        return torch.cat(states) if len(states) > 1 else states[0]

    return run
