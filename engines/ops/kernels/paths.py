"""Dynamic time warping, as `whisper.alignment` defines it."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _earliest_best(value: tl.tensor, tag: tl.tensor, later_value: tl.tensor, later_tag: tl.tensor) -> tuple:
    return tl.maximum(value, later_value), tl.where(later_value > value, later_tag, tag)


@triton.jit(do_not_specialize=["rows", "columns"])
def _best_paths(
    maps: tl.tensor,
    sizes: tl.tensor,
    entries: tl.tensor,
    starts: tl.tensor,
    rows: int,
    columns: int,
    BLOCK: tl.constexpr,
) -> None:
    """`entries` gets, for each cell, twice the frame at which its best path entered the row, plus one if diagonally."""
    window, frame = tl.program_id(0), tl.arange(0, BLOCK)
    tokens, frames = tl.load(sizes + 2 * window).to(tl.int32), tl.load(sizes + 2 * window + 1).to(tl.int32)
    above, before = tl.where(frame == 0, 0, -float("inf")), tl.full((BLOCK,), -float("inf"), tl.float32)
    for token in range(tokens):
        at = (window * rows + token) * columns + frame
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
        row = window * rows + tokens - 1 - back
        step = tl.load(entries + row * columns + last)
        tl.store(starts + row, step // 2)
        last = step // 2 - step % 2


def best_paths(maps: Tensor, sizes: Tensor) -> Tensor:
    windows, rows, columns = maps.shape
    entries, starts = torch.empty_like(maps, dtype=torch.int32), maps.new_empty(windows, rows, dtype=torch.int32)
    block = max(2048, triton.next_power_of_2(columns))
    _best_paths[(windows,)](maps, sizes, entries, starts, rows, columns, block, num_warps=8)
    return starts
