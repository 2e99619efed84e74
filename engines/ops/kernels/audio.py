"""The decoder's cross-attention, on any GPU: one pass over the audio for the scores, and one to mix it."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engines.ops.kernels.launch import await_inputs, chained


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
    SOME_HEADS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    lane, channel = tl.program_id(2), tl.arange(0, SOME_CHANNELS)
    head = tl.program_id(0) * SOME_HEADS + tl.arange(0, SOME_HEADS)[None, :]
    frame = tl.program_id(1) * SOME_FRAMES + tl.arange(0, SOME_FRAMES)[:, None]
    window = tl.load(windows + lane)
    if window < 0:
        return
    x_at = audio + (window * FRAMES + frame) * WIDTH + channel[None, :]
    q_at = query + (lane * HEADS + head) * WIDTH + channel[:, None]
    total = tl.zeros((SOME_FRAMES, SOME_HEADS), tl.float32)
    for first in range(0, WIDTH, SOME_CHANNELS):
        x, q = tl.load(x_at + first, frame < FRAMES, other=0), tl.load(q_at + first, head < HEADS, other=0)
        total = tl.dot(x, q, total, input_precision="ieee")
    tl.store(scores + (lane * HEADS + head) * FRAMES + frame, total * scale, (frame < FRAMES) & (head < HEADS))


@triton.jit
def _softmax(
    scores: tl.tensor, weights: tl.tensor, FRAMES: tl.constexpr, ROW: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    await_inputs(CHAINED)
    row, frame = tl.program_id(0), tl.arange(0, ROW)
    score = tl.load(scores + row * FRAMES + frame, frame < FRAMES, other=-float("inf"))
    shares = tl.exp(score - tl.max(score))
    tl.store(weights + row * ROW + frame, shares / tl.sum(shares))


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
    SOME_HEADS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    # Last lane first: its audio is what `_score_frames` left in the L2 cache.
    lane, offset = tl.num_programs(2) - 1 - tl.program_id(2), tl.arange(0, SOME_FRAMES)
    head = tl.program_id(0) * SOME_HEADS + tl.arange(0, SOME_HEADS)[None, :]
    channel = tl.program_id(1) * SOME_CHANNELS + tl.arange(0, SOME_CHANNELS)[:, None]
    window, row = tl.load(windows + lane), lane * HEADS + head
    if window < 0:
        return
    mix = tl.zeros((SOME_CHANNELS, SOME_HEADS), tl.float32)
    for first in range(0, FRAMES, SOME_FRAMES):
        frame = first + offset
        x = tl.load(audio + (window * FRAMES + frame[None, :]) * WIDTH + channel, frame[None, :] < FRAMES, other=0)
        shares = tl.load(weights + row * ROW + frame[:, None], head < HEADS, other=0)
        mix = tl.dot(x, shares, mix, input_precision="ieee")
    tl.store(result + row * WIDTH + channel, mix, head < HEADS)


class Tiling(NamedTuple):
    frames: int
    channels: int
    heads: int
    warps: int
    stages: int


def _tilings(lanes: int) -> tuple[Tiling, Tiling]:
    """For the two passes. Few lanes need more programs to fill the GPU, each with more of its reads under way."""
    scoring = Tiling(64, 128, 32, 4, 4)
    return scoring, Tiling(128, 64, 8, 4, 5) if lanes <= 4 else Tiling(64, 128, 32, 4, 3)


def attend_to_audio(query: Tensor, audio: Tensor, windows: Tensor, scale: float) -> Tensor:
    attend = _for_many_lanes(*query.shape[1:], query.dtype) if len(query) > 8 else attend_in_two_passes
    return attend(query, audio, windows, scale)


def fits_one_pass(heads: int, width: int, dtype: torch.dtype) -> bool:
    hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    return hopper and dtype.itemsize == 2 and not width % 256 and heads * width <= 24 * 1280


@cache
def _for_many_lanes(heads: int, width: int, dtype: torch.dtype) -> Callable[..., Tensor]:
    """Gluon changes with each release of Triton, so the kernel that is written in it is tried before it is trusted."""
    if not fits_one_pass(heads, width, dtype):
        return attend_in_two_passes
    query, audio = (torch.randn(16, rows, width, dtype=dtype, device="cuda") for rows in (heads, 1500))
    trial = (query, audio, torch.arange(16, device="cuda"), 0.125)
    try:
        from engines.ops.kernels.audio_once import attend

        torch.testing.assert_close(attend(*trial), attend_in_two_passes(*trial), atol=0.05, rtol=0.02)
    except Exception as error:
        logging.getLogger("ray.serve").warning(
            "Triton %s: cross-attention takes two passes. %s", triton.__version__, error
        )
        return attend_in_two_passes
    return attend


def attend_in_two_passes(query: Tensor, audio: Tensor, windows: Tensor, scale: float) -> Tensor:
    def launch(kernel: Any, tiling: Tiling, parts: int, *arguments: Any) -> None:
        kernel[(triton.cdiv(heads, tiling.heads), parts, lanes)](
            *(*arguments, frames, width, heads, *tiling[:3]),
            num_warps=tiling.warps,
            num_stages=tiling.stages if query.element_size() == 2 else 2,
            **chained(),
        )

    (lanes, heads, width), frames = query.shape, audio.shape[1]
    (scoring, mixing), row = _tilings(lanes), triton.next_power_of_2(frames)
    scores = query.new_empty(lanes, heads, frames, dtype=torch.float32)
    weights, result = query.new_empty(lanes, heads, row), torch.empty_like(query)
    launch(_score_frames, scoring, triton.cdiv(frames, scoring.frames), query, audio, windows, scores, scale)
    _softmax[(lanes * heads,)](scores, weights, frames, row, **chained())
    launch(_mix_frames, mixing, width // mixing.channels, weights, audio, windows, result, row)
    return result
