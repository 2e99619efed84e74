"""CUDA graphs for an encoder, so that a batch costs the host one launch however busy Python is."""

from functools import partial

import torch
from torch import Tensor, nn

from engines.device import GraphPool
from engines.layouts import Encode

_STATES_A_PART = 6000


def graphed(module: nn.Module, batch_size: int, shape: tuple[int, ...]) -> Encode:
    """A batch runs in small parts, which fill a GPU and are a little quicker for each window than large ones."""
    like, pool = next(module.parameters()), GraphPool()
    most = max(1, min(batch_size, _STATES_A_PART // module(like.new_zeros(1, *shape)).shape[1]))
    graphs = {size: pool.capture(module, like.new_zeros(size, *shape)) for size in range(most, 0, -1)}
    return partial(in_parts, lambda part: graphs[len(part)](part).clone(), most)


def in_parts(encode: Encode, most: int, features: Tensor) -> Tensor:
    states = [encode(part) for part in features.tensor_split(-(-len(features) // most))]
    return torch.cat(states) if len(states) > 1 else states[0]
