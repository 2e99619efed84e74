"""The decoder's cross-attention, on any GPU: one pass over the audio for the scores, and one to mix it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engines.ops.kernels import audio_once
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
def _mix_frames(
    scores: tl.tensor,
    audio: tl.tensor,
    windows: tl.tensor,
    result: tl.tensor,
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
    lane, offset = tl.num_programs(2) - 1 - tl.program_id(2), tl.arange(0, SOME_FRAMES)[:, None]
    head = tl.program_id(0) * SOME_HEADS + tl.arange(0, SOME_HEADS)[None, :]
    channel = tl.program_id(1) * SOME_CHANNELS + tl.arange(0, SOME_CHANNELS)
    window, row = tl.load(windows + lane), lane * HEADS + tl.minimum(head, HEADS - 1)
    if window < 0:
        return
    peak = tl.full((1, SOME_HEADS), -float("inf"), tl.float32)
    mass, mix = tl.zeros((SOME_FRAMES, SOME_HEADS), tl.float32), tl.zeros((SOME_CHANNELS, SOME_HEADS), tl.float32)
    for first in range(0, FRAMES, SOME_FRAMES):
        frame = first + offset
        x = tl.load(audio + (window * FRAMES + frame) * WIDTH + channel[None, :], frame < FRAMES, other=0)
        score = tl.load(scores + row * FRAMES + frame, frame < FRAMES, other=-float("inf"))
        new_peak = tl.maximum(peak, tl.max(score, 0, keep_dims=True))
        weights, decay, peak = tl.exp(score - new_peak), tl.exp(peak - new_peak), new_peak
        mix = tl.dot(x.T, weights.to(x.dtype), mix * decay, input_precision="ieee")
        mass = mass * decay + weights
    tl.store(result + row * WIDTH + channel[:, None], mix / tl.sum(mass, 0, keep_dims=True), head < HEADS)


class Tiling(NamedTuple):
    frames: int
    channels: int
    heads: int
    warps: int
    stages: int


def _tilings(lanes: int) -> tuple[Tiling, Tiling]:
    """For the two passes. Few lanes need more programs to fill the GPU, each with more of its reads under way."""
    if lanes <= 2:
        return Tiling(32, 128, 8, 4, 6), Tiling(256, 32, 8, 4, 3)
    return Tiling(64, 64, 32, 4, 4), Tiling(64, 128, 32, 4, 3)


def attend_to_audio(query: Tensor, audio: Tensor, windows: Tensor, scale: float) -> Tensor:
    attend = audio_once.attend if len(query) > 16 and audio_once.fits(query) else attend_in_two_passes
    return attend(query, audio, windows, scale)


def attend_in_two_passes(query: Tensor, audio: Tensor, windows: Tensor, scale: float) -> Tensor:
    (lanes, heads, width), frames = query.shape, audio.shape[1]
    scores, result = query.new_empty(lanes, heads, frames, dtype=torch.float32), torch.empty_like(query)
    scoring, mixing = _tilings(lanes)
    for kernel, tiling, programs, tensors in (
        (_score_frames, scoring, triton.cdiv(frames, scoring.frames), (query, audio, windows, scores, scale)),
        (_mix_frames, mixing, width // mixing.channels, (scores, audio, windows, result)),
    ):
        kernel[(triton.cdiv(heads, tiling.heads), programs, lanes)](
            *(*tensors, frames, width, heads, *tiling[:3]),
            num_warps=tiling.warps,
            num_stages=tiling.stages if query.element_size() == 2 else 2,
            **chained(),
        )
    return result
