"""`attend_to_audio` for lanes that share a window, as beams and a prompt's tokens do. They read it together.

A bundle of such lanes has too many sums for one pass. But its two passes are plain matrix products.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from engines.ops.kernels.launch import await_inputs, chained

_ROWS, _TILE, _DEPTH = 128, 128, 64
"""Of a product. Its rows are the heads of all of a bundle's lanes."""
_FEWEST_IN_ONE = tl.constexpr(3)
FEWEST_IN_ALL = tl.constexpr(48)
"""Lanes. The bundles of fewer would leave most of the GPU idle."""


@triton.jit
def _larger(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left, right)


@triton.jit
def _smaller(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.minimum(left, right)


@triton.jit(do_not_specialize=["lanes"])
def _bundle(
    windows: tl.tensor,
    others: tl.tensor,
    bundles: tl.tensor,
    lanes: int,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """`bundles` gets their number, then each one's window, first lane and size. `others` is `windows` without them."""
    lane = tl.arange(0, LANES)
    window = tl.load(windows + lane, lane < lanes, -1)
    begins = window != tl.load(windows + lane - 1, (lane > 0) & (lane < lanes), -1)
    ends = window != tl.load(windows + lane + 1, lane + 1 < lanes, -1)
    first = lane - (lane - tl.associative_scan(tl.where(begins, lane, 0), 0, _larger)) % SIZE
    size = tl.minimum(tl.associative_scan(tl.where(ends, lane + 1, LANES), 0, _smaller, reverse=True) - first, SIZE)
    bundled = (window >= 0) & (size >= _FEWEST_IN_ONE)
    bundled &= lane < tl.where(tl.sum(bundled.to(tl.int32)) < FEWEST_IN_ALL, 0, lanes)
    leads = bundled & (lane == first)
    number = tl.cumsum(leads.to(tl.int32))
    await_inputs(CHAINED)
    tl.store(others + lane, tl.where(bundled, -1, window), lane < lanes)
    tl.store(bundles, tl.max(number))
    tl.store(bundles + 3 * number - 2, window, leads)
    tl.store(bundles + 3 * number - 1, lane, leads)
    tl.store(bundles + 3 * number, size, leads)


@triton.jit
def _score_bundles(
    query: tl.tensor,
    audio: tl.tensor,
    bundles: tl.tensor,
    shares: tl.tensor,
    log_masses: tl.tensor,
    scale: float,
    FRAMES: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Each tile of frames gets a softmax of its own, and the logarithm of its mass."""
    await_inputs(CHAINED)
    for job in range(tl.program_id(0), tl.load(bundles) * TILES, tl.num_programs(0)):
        bundle, start = bundles + job // TILES * 3, job % TILES * TILE
        window, first = tl.load(bundle + 1), tl.load(bundle + 2) * HEADS
        scores = tl.zeros((ROWS, TILE), tl.float32)
        for channel in range(0, WIDTH, DEPTH):
            x = audio.load([window, start, channel]).reshape(TILE, DEPTH)
            scores = tl.dot(query.load([first, channel]), x.T, scores)
        row, frame = tl.arange(0, ROWS), start + tl.arange(0, TILE)[None, :]
        scores = tl.where(frame < FRAMES, scores * (scale * 1.442695041), -float("inf"))
        peak = tl.max(scores, 1)
        weights = tl.exp2(scores - peak[:, None])
        mass, used = tl.sum(weights, 1), row[:, None] < tl.load(bundle + 3) * HEADS
        tl.store(shares + (first + row[:, None]) * (TILES * TILE) + frame, weights * (1 / mass)[:, None], used)
        tl.store(log_masses + job * ROWS + row, peak + tl.log2(mass))


@triton.jit
def _mix_bundles(
    shares: tl.tensor,
    audio: tl.tensor,
    bundles: tl.tensor,
    log_masses: tl.tensor,
    result: tl.tensor,
    FRAMES: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (WIDTH + TILE - 1) // TILE
    await_inputs(CHAINED)
    jobs, row = tl.load(bundles) * ACROSS, tl.arange(0, ROWS)
    for back in range(tl.program_id(0), jobs, tl.num_programs(0)):
        job = jobs - 1 - back  # The last bundle's audio is still in the L2 cache.
        number, channel = job // ACROSS, job % ACROSS * TILE
        bundle, logs = bundles + number * 3, log_masses + number * TILES * ROWS + row
        window, first = tl.load(bundle + 1), tl.load(bundle + 2) * HEADS
        whole, mix = _log_of_sum(logs, TILES, ROWS), tl.zeros((ROWS, TILE), tl.float32)
        for frame in range(0, FRAMES, DEPTH):
            weights = shares.load([first, frame])
            weights *= tl.exp2(tl.load(logs + frame // TILE * ROWS) - whole).to(weights.dtype)[:, None]
            mix = tl.dot(weights, audio.load([window, frame, channel]).reshape(DEPTH, TILE), mix)
        column = channel + tl.arange(0, TILE)[None, :]
        used = (row[:, None] < tl.load(bundle + 3) * HEADS) & (column < WIDTH)
        tl.store(result + (first + row[:, None]) * WIDTH + column, mix, used)


@triton.jit
def _log_of_sum(log_masses: tl.tensor, TILES: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    tl.static_assert(TILES <= 16)
    tile = tl.arange(0, 16)[:, None]
    logs = tl.load(log_masses[None, :] + tile * ROWS, tile < TILES, -float("inf"))
    peak = tl.max(logs, 0)
    return peak + tl.log2(tl.sum(tl.exp2(logs - peak[None, :]), 0))


def attend_in_bundles(
    attend_to_others: Callable[..., Tensor], query: Tensor, audio: Tensor, windows: Tensor, scale: float
) -> Tensor:
    def launch(kernel: Any, left: Tensor, block: list[int], *arguments: Any, warps: int) -> None:
        kernel[(2 * torch.cuda.get_device_properties().multi_processor_count if query.is_cuda else 2,)](
            *(TensorDescriptor.from_tensor(left, [_ROWS, _DEPTH]), TensorDescriptor.from_tensor(audio, [1, *block])),
            *(bundles, *arguments, frames, width, heads, tiles, _ROWS, _TILE, _DEPTH),
            num_warps=warps,
            num_stages=3,
            **chained(),
        )

    (lanes, heads, width), frames = query.shape, audio.shape[1]
    others, bundles = torch.empty_like(windows), windows.new_empty(lanes + 1, dtype=torch.int32)
    _bundle[(1,)](windows, others, bundles, lanes, _ROWS // heads, max(512, triton.next_power_of_2(lanes)), **chained())
    result, tiles = attend_to_others(query, audio, others, scale), triton.cdiv(frames, _TILE)
    shares = query.new_empty(lanes * heads, tiles * _TILE)
    log_masses = query.new_empty(lanes // _FEWEST_IN_ONE.value, tiles, _ROWS, dtype=torch.float32)
    launch(_score_bundles, query.flatten(0, 1), [_TILE, _DEPTH], shares, log_masses, scale, warps=8)
    launch(_mix_bundles, shares, [_DEPTH, _TILE], log_masses, result, warps=4)
    return result
