"""The decoder's cross-attention, on any GPU: one pass over the audio for the weights, and one to mix it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engines.ops.kernels import audio_once


@triton.jit
def _weigh_frames(
    query: tl.tensor,
    audio: tl.tensor,
    windows: tl.tensor,
    weights: tl.tensor,
    log_masses: tl.tensor,
    scale: float,
    FRAMES: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Softmax within one tile of frames, and the tile's log mass, by which `_mix_frames` rescales it."""
    tile, lane = tl.program_id(0), tl.program_id(1)
    window = tl.load(windows + lane)
    if window < 0:
        return
    head, frame, channel = tl.arange(0, ROWS), tile * TILE + tl.arange(0, TILE), tl.arange(0, STEP)
    q_at = query + (lane * HEADS + head[:, None]) * WIDTH + channel[None, :]
    x_at = audio + window * FRAMES * WIDTH + frame[None, :] * WIDTH + channel[:, None]
    scores = tl.zeros((ROWS, TILE), tl.float32)
    for first in range(0, WIDTH, STEP):
        q = tl.load(q_at + first, head[:, None] < HEADS, other=0)
        x = tl.load(x_at + first, frame[None, :] < FRAMES, other=0)
        scores = tl.dot(q, x, scores, input_precision="ieee")
    scores = tl.where(frame[None, :] < FRAMES, scores * scale, -float("inf"))
    peak = tl.max(scores, 1)
    shares = tl.exp(scores - peak[:, None])
    mass = tl.sum(shares, 1)
    row = (lane * tl.num_programs(0) + tile) * HEADS + head
    tl.store(weights + row[:, None] * TILE + tl.arange(0, TILE), shares / mass[:, None], head[:, None] < HEADS)
    tl.store(log_masses + row, peak + tl.log(mass), head < HEADS)


@triton.jit
def _mix_frames(
    weights: tl.tensor,
    log_masses: tl.tensor,
    audio: tl.tensor,
    windows: tl.tensor,
    result: tl.tensor,
    FRAMES: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The weighted sum over all frames, for one slice of the channels."""
    # Last lane first: its audio is what `_weigh_frames` left in the L2 cache.
    lane = tl.num_programs(1) - 1 - tl.program_id(1)
    window = tl.load(windows + lane)
    if window < 0:
        return
    TILES: tl.constexpr = (FRAMES + TILE - 1) // TILE
    head, offset = tl.arange(0, ROWS), tl.arange(0, TILE)
    channel = tl.program_id(0) * STEP + tl.arange(0, STEP)
    x_at = audio + window * FRAMES * WIDTH + offset[:, None] * WIDTH + channel[None, :]
    peak, mass = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    mix = tl.zeros((ROWS, STEP), tl.float32)
    for tile in range(TILES):
        row = (lane * TILES + tile) * HEADS + head
        log_mass = tl.load(log_masses + row, head < HEADS, other=0)
        shares = tl.load(weights + row[:, None] * TILE + offset[None, :], head[:, None] < HEADS, other=0)
        x = tl.load(x_at + tile * TILE * WIDTH, tile * TILE + offset[:, None] < FRAMES, other=0)
        new_peak = tl.maximum(peak, log_mass)
        gain, decay = tl.exp(log_mass - new_peak), tl.exp(peak - new_peak)
        mix = mix * decay[:, None] + tl.dot(shares, x, input_precision="ieee") * gain[:, None]
        mass = mass * decay + gain
        peak = new_peak
    at = result + (lane * HEADS + head[:, None]) * WIDTH + channel[None, :]
    tl.store(at, mix / mass[:, None], head[:, None] < HEADS)


def attend_to_audio(query: Tensor, audio: Tensor, windows: Tensor, scale: float) -> Tensor:
    attend = audio_once.attend if audio_once.fits(query) else attend_in_two_passes
    return attend(query, audio, windows, scale)


def attend_in_two_passes(query: Tensor, audio: Tensor, windows: Tensor, scale: float) -> Tensor:
    lanes, heads, width = query.shape
    frames = audio.shape[1]
    # Few lanes need smaller pieces to fill the GPU.
    tile, step, channels = (128, 64, 64) if lanes > 4 else (64, 64, 32)
    tiles = triton.cdiv(frames, tile)
    shape = (frames, width, heads, max(16, triton.next_power_of_2(heads)), tile)
    weights = query.new_empty(lanes, tiles, heads, tile)
    log_masses = query.new_empty(lanes, tiles, heads, dtype=torch.float32)
    result = torch.empty_like(query)
    _weigh_frames[(tiles, lanes)](query, audio, windows, weights, log_masses, scale, *shape, step)
    _mix_frames[(width // channels, lanes)](weights, log_masses, audio, windows, result, *shape, channels)
    return result
