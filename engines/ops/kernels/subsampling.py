"""The strided convolutions at the front of a FastConformer."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _stem(
    bands: tl.tensor,
    weights: tl.tensor,
    frame: tl.tensor,
    band: tl.tensor,
    FRAMES: tl.constexpr,
    BANDS: tl.constexpr,
) -> tl.tensor:
    """The first convolution at one frame, as a product of nine neighbours and a 1, for the bias, with its weights."""
    tap = tl.arange(0, 16)[None, :]
    frame, band = 2 * frame + tap // 3 - 1, 2 * band + tap % 3 - 1
    inside = (tap < 9) & (frame >= 0) & (frame < FRAMES) & (band >= 0) & (band < BANDS)
    patch = tl.load(bands + frame * BANDS + band, inside, other=0)
    return tl.dot(tl.where(tap == 9, 1, patch).to(weights.dtype), weights, input_precision="ieee")


@triton.jit
def _halve(
    x: tl.tensor,
    present: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    stem: tl.tensor,
    result: tl.tensor,
    FRAMES: tl.constexpr,
    BANDS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STEM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    frame, row = tl.program_id(1), tl.program_id(2).to(tl.int64)
    band, channel = tl.arange(0, ROWS)[:, None], tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real = channel < CHANNELS
    if STEM:
        tap = tl.arange(0, 16)[:, None]
        weights = tl.load(stem + tap * CHANNELS + channel, (tap < 10) & real, other=0)
    total = tl.zeros([ROWS, COLUMNS], tl.float32) + tl.load(bias + channel, real)
    for index in tl.static_range(9):
        at, across = tl.full([ROWS, 1], 2 * frame + index // 3 - 1, tl.int32), 2 * band + index % 3 - 1
        inside = (across >= 0) & (across < BANDS) & (at >= 0) & (at < FRAMES)
        inside = tl.load(present + row * FRAMES + at, inside, other=0) > 0
        if STEM:
            values = tl.where(
                inside, _stem(x + row * 4 * FRAMES * BANDS, weights, at, across, 2 * FRAMES, 2 * BANDS), 0
            )
        else:
            values = tl.load(x + ((row * FRAMES + at) * BANDS + across) * CHANNELS + channel, inside & real, other=0)
        total += tl.maximum(values.to(tl.float32), 0) * tl.load(taps + index * CHANNELS + channel, real).to(tl.float32)
    result += ((row * (FRAMES // 2) + frame) * (BANDS // 2) + band) * CHANNELS + channel
    tl.store(result, total, (band < BANDS // 2) & real)


def halve(x: Tensor, present: Tensor, taps: Tensor, bias: Tensor, stem: Tensor | None = None) -> Tensor:
    """The stem's output is the encoder's largest tensor by far, so it is worked out as needed and never stored."""
    (rows, frames), bands = present.shape, x.shape[2] // (1 if stem is None else 2)
    result = x.new_empty(rows, frames // 2, bands // 2, len(bias))
    _halve[(triton.cdiv(len(bias), 128), frames // 2, rows)](
        x.contiguous(),
        present.contiguous(),
        taps,
        bias,
        stem,
        result,
        frames,
        bands,
        len(bias),
        stem is not None,
        max(16, triton.next_power_of_2(bands // 2)),
        128,
    )
    return result
