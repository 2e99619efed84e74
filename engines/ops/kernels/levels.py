"""Rounding a window of encoder output to a byte a value."""

import triton
import triton.language as tl
from torch import Tensor

_CHANNELS = 16


@triton.jit
def _round_audio(
    states: tl.tensor,
    pairs: tl.tensor,
    levels: tl.tensor,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    channel, row = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, ROWS)[:, None]
    at, inside = tl.minimum(row, HALF - 1) * WIDTH + channel[None, :], row < HALF
    halves = tl.load(states + at).to(tl.float32), tl.load(states + HALF * WIDTH + at).to(tl.float32)
    least, most = tl.min(tl.minimum(halves[0], halves[1]), 0), tl.max(tl.maximum(halves[0], halves[1]), 0)
    dtype: tl.constexpr = levels.dtype.element_ty
    step, middle = tl.maximum((most - least) / 254, 2**-14).to(dtype), ((most + least) / 2).to(dtype)
    tl.store(levels + channel, step)
    tl.store(levels + WIDTH + channel, middle)
    pair = tl.zeros((ROWS, CHANNELS), tl.int32)
    for half in tl.static_range(2):
        level = tl.floor((halves[half] - middle[None, :]) * (1 / step.to(tl.float32))[None, :] + 0.5)
        level = tl.clamp(level, -128, 127)
        tl.store(states + half * HALF * WIDTH + at, level * step[None, :] + middle[None, :], inside)
        pair |= (level.to(tl.int32) + 128) << 8 * half
    tl.store(pairs + at, pair.to(tl.int16), inside)


def round_audio(states: Tensor, pairs: Tensor, levels: Tensor) -> None:
    half, width = pairs.shape
    sizes = (half, width, triton.next_power_of_2(half), _CHANNELS)
    _round_audio[(width // _CHANNELS,)](states, pairs, levels, *sizes, num_warps=16)
