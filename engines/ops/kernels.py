"""The operations of `reference`, as Triton kernels. None of them makes the host wait."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn


@triton.jit
def _add_norm(
    stream: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    x = tl.load(stream + at, inside, other=0) + tl.load(update + at, inside, other=0)
    tl.store(total + at, x, inside)
    x = x.to(tl.float32)
    x = tl.where(inside, x - tl.sum(x) / WIDTH, 0)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    tl.store(normed + at, x * tl.load(weight + column, inside) + tl.load(bias + column, inside), inside)


def add_norm(stream: Tensor, update: Tensor, norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
    stream, update = stream.contiguous(), update.contiguous()
    total, normed = torch.empty_like(stream), torch.empty_like(stream)
    width = stream.shape[-1]
    _add_norm[(stream.numel() // width,)](
        stream, update, norm.weight, norm.bias, total, normed, norm.eps, width, triton.next_power_of_2(width)
    )
    return total, normed


@triton.jit
def _attend_to_past(
    query: tl.tensor,
    cache: tl.tensor,
    origins: tl.tensor,
    positions: tl.tensor,
    result: tl.tensor,
    query_stride: int,
    SCALE: tl.constexpr,
    CONTEXT: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    lane = tl.program_id(1)
    channel = tl.program_id(0) * DIM + tl.arange(0, DIM)
    q = tl.load(query + lane * query_stride + channel).to(tl.float32) * SCALE
    length = tl.load(positions + lane) + 1
    peak, mass, mix = -float("inf"), 0.0, tl.zeros((DIM,), tl.float32)
    first = 0
    while first < length:
        past = first + tl.arange(0, BLOCK)
        visible = past < length
        cell = tl.load(origins + lane * CONTEXT + past, visible, other=0) * CONTEXT + past
        at = cache + cell[:, None] * (2 * HEADS * DIM) + channel[None, :]
        keys = tl.load(at, visible[:, None], other=0)
        values = tl.load(at + HEADS * DIM, visible[:, None], other=0)
        scores = tl.where(visible, tl.sum(keys * q[None, :], 1), -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores))
        weights, decay = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        mix = mix * decay + tl.sum(values * weights[:, None], 0)
        mass = mass * decay + tl.sum(weights)
        peak = new_peak
        first += BLOCK
    tl.store(result + lane * HEADS * DIM + channel, mix / mass)


def attend_to_past(query: Tensor, cache: Tensor, origins: Tensor, positions: Tensor) -> Tensor:
    lanes, heads, dim = query.shape
    result = query.new_empty(query.shape)
    _attend_to_past[(heads, lanes)](
        *(query, cache, origins, positions, result, query.stride(0)),
        *(dim**-0.5, cache.shape[1], heads, dim),
        BLOCK=32,
        num_warps=1 if lanes > 32 else 4,
    )
    return result


@triton.jit(do_not_specialize=["lanes"])
def _weigh_frames(
    query: tl.tensor,
    audio: tl.tensor,
    windows: tl.tensor,
    weights: tl.tensor,
    log_masses: tl.tensor,
    lanes: int,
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
    q_at = query + (head[:, None] * lanes + lane) * WIDTH + channel[None, :]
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


@triton.jit(do_not_specialize=["lanes"])
def _mix_frames(
    weights: tl.tensor,
    log_masses: tl.tensor,
    audio: tl.tensor,
    windows: tl.tensor,
    result: tl.tensor,
    lanes: int,
    FRAMES: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The weighted sum over all frames, for one slice of the channels."""
    # Last lane first: its audio is what `_weigh_frames` left in the L2 cache.
    lane = lanes - 1 - tl.program_id(1)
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
    at = result + (head[:, None] * lanes + lane) * WIDTH + channel[None, :]
    tl.store(at, mix / mass[:, None], head[:, None] < HEADS)


def attend_to_audio(query: Tensor, audio: Tensor, windows: Tensor, scale: float) -> Tensor:
    heads, lanes, width = query.shape
    frames = audio.shape[1]
    # Few lanes need smaller pieces to fill the GPU.
    tile, step, channels = (128, 64, 64) if lanes > 4 else (64, 64, 32)
    tiles = triton.cdiv(frames, tile)
    shape = (frames, width, heads, max(16, triton.next_power_of_2(heads)), tile)
    weights = query.new_empty(lanes, tiles, heads, tile)
    log_masses = query.new_empty(lanes, tiles, heads, dtype=torch.float32)
    result = torch.empty_like(query)
    _weigh_frames[(tiles, lanes)](query, audio, windows, weights, log_masses, lanes, scale, *shape, step)
    _mix_frames[(width // channels, lanes)](weights, log_masses, audio, windows, result, lanes, *shape, channels)
    return result
