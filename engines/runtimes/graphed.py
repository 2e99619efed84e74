"""CUDA graphs, so that a batch costs the host a few launches however busy Python is."""

from functools import partial

import torch
from torch import Tensor, nn

from engines.device import GraphPool
from engines.layouts import Encode

_STATES_A_PART = 6000


def graphed(module: nn.Module, batch_size: int, shape: tuple[int, ...]) -> Encode:
    """A batch runs in small parts, which fill a GPU and are a little quicker for each window than large ones."""
    like = next(module.parameters())
    most = max(1, min(batch_size, _STATES_A_PART // module(like.new_zeros(1, *shape)).shape[1]))
    return in_graphs(module, like.new_zeros(most, *shape))


def in_graphs(function: Encode, example: Tensor) -> Encode:
    """For batches of any size, in parts no larger than the example."""
    pool = GraphPool()
    graphs = {size: pool.capture(function, example[:size]) for size in range(len(example), 0, -1)}
    return partial(in_parts, lambda part: graphs[len(part)](part).clone(), len(example))


def in_parts(encode: Encode, most: int, features: Tensor) -> Tensor:
    states = [encode(part) for part in features.tensor_split(-(-len(features) // most))]
    return torch.cat(states) if len(states) > 1 else states[0]
