"""Dynamic time warping, as `whisper.alignment` defines it."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from engines.device import upload


@triton.jit
def _earliest_best(value: tl.tensor, tag: tl.tensor, later_value: tl.tensor, later_tag: tl.tensor) -> tuple:
    return tl.maximum(value, later_value), tl.where(later_value > value, later_tag, tag)


@triton.jit
def _best_paths(
    maps: tl.tensor, shapes: tl.tensor, entries: tl.tensor, starts: tl.tensor, ROW: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """`entries` gets, for each cell, twice the frame at which its best path entered the row, plus one if diagonally."""
    window, frame = tl.program_id(0), tl.arange(0, BLOCK)
    offset, tokens, frames = (
        tl.load(shapes + 3 * window),
        tl.load(shapes + 3 * window + 1),
        tl.load(shapes + 3 * window + 2),
    )
    above, before = tl.where(frame == 0, 0, -float("inf")), tl.full((BLOCK,), -float("inf"), tl.float32)
    for token in range(tokens):
        at = offset + token * frames + frame
        attention = tl.load(maps + at, frame < frames, other=0)
        through = tl.cumsum(attention)
        entry = attention - through + tl.maximum(above, before)
        best, entered = tl.associative_scan((entry, 2 * frame + (before > above)), 0, _earliest_best)
        tl.store(entries + at, entered, frame < frames)
        above = through + best
        before = tl.gather(above, tl.maximum(frame - 1, 0), 0)
    tl.debug_barrier()
    last = frames - 1
    for back in range(tokens):
        step = tl.load(entries + offset + (tokens - 1 - back) * frames + last)
        tl.store(starts + window * ROW + tokens - 1 - back, step // 2)
        last = step // 2 - step % 2


def best_paths(maps: Sequence[Tensor], row: int) -> Tensor:
    cells, offsets = torch.cat([each.flatten() for each in maps]), accumulate([0, *map(Tensor.numel, maps[:-1])])
    shapes = upload(
        [[offset, *each.shape] for offset, each in zip(offsets, maps, strict=True)], cells.device, torch.int32
    )
    starts, block = (
        shapes.new_empty(len(maps), row),
        max(2048, triton.next_power_of_2(max(each.shape[1] for each in maps))),
    )
    _best_paths[(len(maps),)](
        cells, shapes, torch.empty_like(cells, dtype=torch.int32), starts, row, block, num_warps=8
    )
    return starts
