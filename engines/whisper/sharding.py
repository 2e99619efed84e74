"""How the decoder's weights are split among ranks. Both decoder backends follow this rule.

A rank has whole heads and a share of the feed-forward units. The projections into them are split by rows,
and those out of them by columns, so that each block ends in one sum over the ranks.
"""

import re

import torch
from torch import Tensor, nn

from engines.parallel.world import World

_FUSED = re.compile(r"\.qkv\.")
_BY_ROWS = re.compile(r"\.([qkv]_proj|fc1)\.")
_SUMMED = re.compile(r"\.(out_proj|fc2)\b")


def shard(name: str, weight: Tensor, rank: int, size: int) -> Tensor:
    """A rank's part of a weight. A bias that is added after a sum stays whole."""
    if size == 1:
        return weight
    if _FUSED.search(name):
        return torch.cat([part.chunk(size)[rank] for part in weight.chunk(3)])
    if _BY_ROWS.search(name):
        return weight.chunk(size)[rank].clone()
    if _SUMMED.search(name) and weight.ndim == 2:
        return weight.chunk(size, 1)[rank].contiguous()
    return weight


def keep_own_shard(network: nn.Module, world: World) -> None:
    for name, weight in network.named_parameters():
        weight.data = shard(name, weight.data, world.rank, world.size)
        if _SUMMED.search(name) and weight.ndim == 1 and world.rank:
            weight.data = torch.zeros_like(weight)  # Rank 0 adds the bias, so that the sum has it once.


def sum_over_ranks(network: nn.Module, world: World) -> None:
    for name, module in network.named_modules():
        if _SUMMED.search(name) and type(world) is not World:
            module.register_forward_hook(lambda _module, _inputs, partial: world.sum(partial))
