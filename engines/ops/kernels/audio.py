"""The decoder's cross-attention, on any GPU: one pass over the audio for the scores, and one to mix it.

Few lanes would leave most of the GPU idle. So there each pass cuts its sum into parts of one tile, which a program
fetches while the kernel before it still runs. With many lanes it waits first, since that kernel may write `windows`.
"""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engines.ops.kernels.audio_shared import FEWEST_IN_ALL, attend_in_bundles
from engines.ops.kernels.launch import await_inputs, chained, has_copy_engine
from engines.ops.reference import Bytes, round_audio

FEW_LANES = 8


@triton.jit
def _score_frames(
    query: tl.tensor,
    audio: tl.tensor,
    windows: tl.tensor,
    scores: tl.tensor,
    scale: float,
    FRAMES: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    SOME_FRAMES: tl.constexpr,
    SOME_CHANNELS: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    PARTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    part, lane, head = tl.program_id(0), tl.program_id(2), tl.arange(0, ALL_HEADS)[None, :]
    frame = tl.program_id(1) * SOME_FRAMES + tl.arange(0, SOME_FRAMES)[:, None]
    await_inputs(CHAINED and PARTS == 1)
    channel, window = part * SOME_CHANNELS + tl.arange(0, SOME_CHANNELS), tl.load(windows + lane)
    if window < 0:
        await_inputs(CHAINED)
        return
    x_at = audio + (window * FRAMES + frame) * WIDTH + channel[None, :]
    q_at = query + (lane * HEADS + head) * WIDTH + channel[:, None]
    total = tl.zeros((SOME_FRAMES, ALL_HEADS), tl.float32)
    for first in range(0, WIDTH, SOME_CHANNELS * PARTS):
        x = tl.load(x_at + first, frame < FRAMES, other=0)
        await_inputs(CHAINED and PARTS > 1)
        total = tl.dot(x, tl.load(q_at + first, head < HEADS, other=0), total, input_precision="ieee")
    at = scores + ((lane * HEADS + head) * PARTS + part) * FRAMES + frame
    tl.store(at, total * scale, (frame < FRAMES) & (head < HEADS))


@triton.jit
def _summed(parts: tl.tensor, column: tl.tensor, PARTS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """This program's row of (rows, PARTS, COLUMNS)."""
    total = tl.zeros(column.shape, tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(parts + (tl.program_id(0) * PARTS + part) * COLUMNS + column, column < COLUMNS)
    return total


@triton.jit
def _softmax(
    scores: tl.tensor,
    weights: tl.tensor,
    PARTS: tl.constexpr,
    FRAMES: tl.constexpr,
    ROW: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    frame = tl.arange(0, ROW)
    score = tl.where(frame < FRAMES, _summed(scores, frame, PARTS, FRAMES), -float("inf"))
    shares = tl.exp(score - tl.max(score))
    tl.store(weights + tl.program_id(0) * ROW + frame, shares / tl.sum(shares))


@triton.jit
def _mix_frames(
    weights: tl.tensor,
    audio: tl.tensor,
    windows: tl.tensor,
    result: tl.tensor,
    ROW: tl.constexpr,
    FRAMES: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    SOME_FRAMES: tl.constexpr,
    SOME_CHANNELS: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    PARTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    # Last lane first: its audio is what `_score_frames` left in the L2 cache.
    part, lane, head = tl.program_id(0), tl.num_programs(2) - 1 - tl.program_id(2), tl.arange(0, ALL_HEADS)[None, :]
    channel = tl.program_id(1) * SOME_CHANNELS + tl.arange(0, SOME_CHANNELS)[:, None]
    await_inputs(CHAINED and PARTS == 1)
    window, row = tl.load(windows + lane), lane * HEADS + head
    if window < 0:
        await_inputs(CHAINED)
        return
    mix = tl.zeros((SOME_CHANNELS, ALL_HEADS), tl.float32)
    for first in range(0, FRAMES, SOME_FRAMES * PARTS):
        frame = first + part * SOME_FRAMES + tl.arange(0, SOME_FRAMES)
        x = tl.load(audio + (window * FRAMES + frame[None, :]) * WIDTH + channel, frame[None, :] < FRAMES, other=0)
        await_inputs(CHAINED and PARTS > 1)
        shares = tl.load(weights + row * ROW + frame[:, None], head < HEADS, other=0)
        mix = tl.dot(x, shares, mix, input_precision="ieee")
    tl.store(result + (row * PARTS + part) * WIDTH + channel, mix, head < HEADS)


@triton.jit
def _add_parts(
    parts: tl.tensor,
    result: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    SOME_CHANNELS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    channel = tl.program_id(1) * SOME_CHANNELS + tl.arange(0, SOME_CHANNELS)
    tl.store(result + tl.program_id(0) * WIDTH + channel, _summed(parts, channel, PARTS, WIDTH))


class Tiling(NamedTuple):
    frames: int
    channels: int
    parts: int = 1
    stages: int = 1


def _tilings(lanes: int, frames: int, width: int, dtype: torch.dtype) -> tuple[Tiling, Tiling]:
    """For the two passes."""
    if not _has_tensor_cores(dtype):
        return Tiling(64, 32, stages=2), Tiling(32, 64, stages=2)  # Larger tiles would not fit in the registers.
    if lanes > FEW_LANES:
        return Tiling(64, 128, stages=4), Tiling(64, 128, stages=3)
    depth = 128 if width % 256 else 256
    return Tiling(64, depth, width // depth), Tiling(depth, 64, triton.cdiv(frames, depth))


def _has_tensor_cores(dtype: torch.dtype) -> bool:
    """That Triton uses. Its interpreter takes any tiling."""
    return dtype.itemsize == 2 and (not torch.cuda.is_available() or torch.cuda.get_device_capability() >= (8, 0))


def attend_to_audio(query: Tensor, audio: Tensor, windows: Tensor, scale: float, copy: Bytes | None = None) -> Tensor:
    once = len(query) > FEW_LANES and _one_pass(*query.shape[1:], query.dtype)
    attend: Callable[..., Tensor] = partial(once, copy=copy) if once else attend_in_two_passes
    if len(query) > FEWEST_IN_ALL.value and query.itemsize == 2 and has_copy_engine():
        return attend_in_bundles(attend, query, audio, windows, scale)
    return attend(query, audio, windows, scale)


def fits_one_pass(heads: int, width: int, dtype: torch.dtype) -> bool:
    hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    return hopper and dtype.itemsize == 2 and not width % 256 and heads * width <= 24 * 1280


@cache
def _one_pass(heads: int, width: int, dtype: torch.dtype) -> Callable[..., Tensor] | None:
    """Gluon changes with each release of Triton, so the kernel that is written in it is tried before it is trusted."""
    if not fits_one_pass(heads, width, dtype):
        return None
    query, audio = (
        torch.randn(count, rows, width, dtype=dtype, device="cuda") for count, rows in ((16, heads), (1, 1500))
    )
    copy = Bytes.like(audio)
    round_audio(audio[0], copy.pairs[0], copy.levels[0])
    trial = (query, audio, query.new_zeros(16, dtype=torch.int64), 0.125)
    try:
        from engines.ops.kernels.audio_once import attend

        for read in (None, copy) if dtype == torch.float16 else (None,):
            torch.testing.assert_close(attend(*trial, read), attend_in_two_passes(*trial), atol=0.05, rtol=0.02)
    except Exception as error:
        logging.getLogger("ray.serve").warning(
            "Triton %s: cross-attention takes two passes. %s", triton.__version__, error
        )
        return None
    return attend


def attend_in_two_passes(query: Tensor, audio: Tensor, windows: Tensor, scale: float) -> Tensor:
    def launch(kernel: Any, tiling: Tiling, tiles: int, *arguments: Any) -> None:
        kernel[(tiling.parts, tiles, lanes)](
            *(*arguments, frames, width, heads, tiling.frames, tiling.channels),
            *(max(16, triton.next_power_of_2(heads)), tiling.parts),
            num_stages=tiling.stages,
            **chained(),
        )

    (lanes, heads, width), frames = query.shape, audio.shape[1]
    (scoring, mixing), row = _tilings(lanes, frames, width, query.dtype), triton.next_power_of_2(frames)
    scores = query.new_empty(lanes, heads, scoring.parts, frames, dtype=torch.float32)
    weights, mixed = query.new_empty(lanes, heads, row), query.new_empty(lanes, heads, mixing.parts, width)
    launch(_score_frames, scoring, triton.cdiv(frames, scoring.frames), query, audio, windows, scores, scale)
    _softmax[(lanes * heads,)](scores, weights, scoring.parts, frames, row, num_warps=8, **chained())
    launch(_mix_frames, mixing, width // mixing.channels, weights, audio, windows, mixed, row)
    if mixing.parts == 1:
        return mixed[:, :, 0]
    result, channels = torch.empty_like(query), scoring.channels
    _add_parts[(lanes * heads, width // channels)](
        mixed, result, mixing.parts, width, channels, num_warps=1, **chained()
    )
    return result
