"""What a decoder step looks up before its first layer."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engines.ops.reference import Lanes


@triton.jit
def _open_lanes(
    slots: tl.tensor, positions: tl.tensor, idle: int, tables: tl.tuple, lanes: tl.tuple, CONTEXT: tl.constexpr
) -> None:
    lengths, tokens, windows, origins = tables
    lane = tl.program_id(0)
    slot, position = tl.load(slots + lane), tl.load(positions + lane)
    ended = tl.load(lengths + slot) > 0
    slot, position = tl.where(ended, idle, slot), tl.where(ended, 0, position)
    tl.store(origins + slot * CONTEXT + position, slot)
    tl.store(lanes[0] + lane, tl.load(tokens + slot * CONTEXT + position))
    tl.store(lanes[1] + lane, slot)
    tl.store(lanes[2] + lane, position)
    tl.store(lanes[3] + lane, tl.load(windows + slot))


def open_lanes(
    slots: Tensor, positions: Tensor, idle: int, lengths: Tensor, tokens: Tensor, windows: Tensor, origins: Tensor
) -> Lanes:
    lanes = tuple(torch.empty_like(slots) for _ in range(4))
    tables = (lengths, tokens, windows, origins)
    _open_lanes[(len(slots),)](slots, positions, idle, tables, lanes, tokens.shape[1], num_warps=1)
    return Lanes._make((*lanes, origins))
