"""A conformer's attention and convolution, on rows that hold several clips."""

import triton
import triton.language as tl
from torch import Tensor

_TILE = {"BLOCK": 32, "num_warps": 2, "num_stages": 2}
"""The quickest of nine on an H200."""


@triton.jit
def _attend(
    qkv: tl.tensor,
    content_bias: tl.tensor,
    distance_bias: tl.tensor,
    distance_keys: tl.tensor,
    clips: tl.tensor,
    mixed: tl.tensor,
    scale: float,
    FRAMES: tl.constexpr,
    REACH: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first, head, row = tl.program_id(0) * BLOCK, tl.program_id(1), tl.program_id(2)
    lane, column = tl.arange(0, BLOCK), head * DIM + tl.arange(0, DIM)
    clips += row * FRAMES
    qkv += row.to(tl.int64) * FRAMES * 3 * HEADS * DIM + column[None, :]
    queries = first + lane
    own = tl.load(clips + queries, queries < FRAMES, other=0)
    query = tl.load(qkv + queries[:, None] * 3 * HEADS * DIM, (own > 0)[:, None], other=0)
    for_content = query + tl.load(content_bias + column)[None, :]
    for_distance = query + tl.load(distance_bias + column)[None, :]

    # Only the keys of the clips that these queries belong to are visited.
    frame = tl.arange(0, ROW)
    numbers = tl.load(clips + frame, frame < FRAMES, other=0)
    wanted = (numbers >= tl.min(tl.where(own > 0, own, ROW))) & (numbers <= tl.max(own))
    begin, end = tl.min(tl.where(wanted, frame, ROW)), tl.max(tl.where(wanted, frame + 1, 0))

    skew = lane[None, :] - lane[:, None] + BLOCK - 1
    peak, weight = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    total = tl.zeros([BLOCK, DIM], tl.float32)
    for start in range(begin, end, BLOCK):
        keys = start + lane
        inside = keys < end
        at = qkv + keys[:, None] * 3 * HEADS * DIM
        # All the distances in this tile are scored, and then each pair picks its own.
        band = start - first + REACH - BLOCK + tl.arange(0, 2 * BLOCK)
        band = tl.minimum(tl.maximum(band, 0), 2 * REACH - 2)
        distances = tl.load(distance_keys + band[:, None] * HEADS * DIM + column[None, :])
        scores = tl.gather(tl.dot(for_distance, tl.trans(distances), input_precision="ieee"), skew, 1)
        key = tl.load(at + HEADS * DIM, inside[:, None], other=0)
        scores += tl.dot(for_content, tl.trans(key), input_precision="ieee")
        same = tl.load(clips + keys, inside, other=-1)[None, :] == own[:, None]
        scores = tl.where(same, scores * scale, float("-inf"))

        higher = tl.maximum(peak, tl.max(scores, 1))
        shares, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        value = tl.load(at + 2 * HEADS * DIM, inside[:, None], other=0)
        total = tl.dot(shares.to(value.dtype), value, total * fade[:, None], input_precision="ieee")
        peak, weight = higher, weight * fade + tl.sum(shares, 1)

    mixed += (row.to(tl.int64) * FRAMES + queries[:, None]) * HEADS * DIM + column[None, :]
    tl.store(mixed, total / tl.maximum(weight, 1e-9)[:, None], (queries < FRAMES)[:, None])


def attend_by_distance(
    qkv: Tensor, content_bias: Tensor, distance_bias: Tensor, distance_keys: Tensor, clips: Tensor
) -> Tensor:
    rows, frames, _, heads, dim = qkv.shape
    mixed, tile = qkv.new_empty(rows, frames, heads * dim), _TILE if qkv.element_size() == 2 else {"BLOCK": 16}
    _attend[(triton.cdiv(frames, tile["BLOCK"]), heads, rows)](
        qkv.contiguous(),
        content_bias,
        distance_bias,
        distance_keys,
        clips.contiguous(),
        mixed,
        dim**-0.5,
        frames,
        len(distance_keys) // 2 + 1,
        heads,
        dim,
        triton.next_power_of_2(frames + 1),
        **tile,
    )
    return mixed


@triton.jit
def _convolve(
    x: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    clips: tl.tensor,
    result: tl.tensor,
    FRAMES: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    frame = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    origin = tl.program_id(2).to(tl.int64) * FRAMES
    total = tl.zeros([BLOCK, COLUMNS], tl.float32) + tl.load(bias + column, column < WIDTH)
    for tap in tl.static_range(TAPS):
        source = frame + tap - TAPS // 2
        present = tl.load(clips + origin + source, (source >= 0) & (source < FRAMES), other=0) > 0
        values = tl.load(x + (origin + source) * WIDTH + column, present & (column < WIDTH), other=0)
        total += values.to(tl.float32) * tl.load(taps + tap * WIDTH + column, column < WIDTH).to(tl.float32)
    tl.store(result + (origin + frame) * WIDTH + column, total * tl.sigmoid(total), (frame < FRAMES) & (column < WIDTH))


def convolve_clips(x: Tensor, taps: Tensor, bias: Tensor, clips: Tensor) -> Tensor:
    (rows, frames, width), result = x.shape, x.new_empty(x.shape)
    _convolve[(triton.cdiv(width, 256), triton.cdiv(frames, 16), rows)](
        x.contiguous(), taps, bias, clips.contiguous(), result, frames, width, len(taps), 16, 256
    )
    return result
