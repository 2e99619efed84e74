"""CUDA graphs for an encoder's small batches, whose kernels run faster than Python can launch them."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from engines.device import Captured


class Graphed:
    def __init__(self, module: nn.Module, shapes: Iterable[tuple[int, ...]]) -> None:
        self._module, like, pool = module, next(module.parameters()), torch.cuda.graph_pool_handle()
        self._graphs = {shape: Captured(module, like.new_zeros(shape), pool) for shape in shapes}

    def __call__(self, features: Tensor) -> Tensor:
        graph = self._graphs.get(tuple(features.shape))
        return graph(features).clone() if graph else self._module(features)
