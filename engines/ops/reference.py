"""Each operation in plain torch. A lane is one token of one sequence in a decoder step."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, layer_norm, scaled_dot_product_attention, silu

from engines.ops.linear import project


class Lanes(NamedTuple):
    """A step's input: one token a lane."""

    tokens: Tensor
    slots: Tensor
    positions: Tensor
    windows: Tensor
    """Each lane's row of the audio, or -1 for an idle lane."""
    origins: Tensor
    """(slots, context): the slot that holds each position of a slot's sequence, so that beams share their past."""


class Rounded(NamedTuple):
    """Rows in int8, each with its own step."""

    values: Tensor
    steps: Tensor

    def restored(self) -> Tensor:
        return self.values * self.steps[..., None]


class Bytes(NamedTuple):
    """Windows of encoder output. A value is its byte less 128, times its channel's step, plus the channel's middle."""

    pairs: Tensor
    """(slots, frames / 2, width) in int16. The low bytes are a window's first half, and the high ones its second."""
    levels: Tensor
    """(slots, 2, width): the steps and the middles."""

    @classmethod
    def like(cls, audio: Tensor) -> "Bytes":
        slots, frames, width = audio.shape
        return cls(audio.new_empty(slots, frames // 2, width, dtype=torch.int16), audio.new_empty(slots, 2, width))


def open_lanes(
    slots: Tensor, positions: Tensor, idle: int, lengths: Tensor, tokens: Tensor, windows: Tensor, origins: Tensor
) -> Lanes:
    """From tables with a row for each slot. A sequence that has a length has ended, and its lanes go to `idle`."""
    ended = lengths[slots] > 0
    slots, positions = slots.masked_fill(ended, idle), positions.masked_fill(ended, 0)
    origins[slots, positions] = slots
    return Lanes(tokens[slots, positions], slots, positions, windows[slots], origins)


def add_norm(
    stream: Tensor, update: Tensor, norm: nn.LayerNorm, rounds: bool = False
) -> tuple[Tensor, Tensor | Rounded]:
    """The residual stream with `update` added, and its normalised copy."""
    stream = stream + update
    normed = layer_norm(stream, norm.normalized_shape, norm.weight, norm.bias, norm.eps)
    return stream, to_int8(normed) if rounds else normed


def project_heads(x: Tensor, weights: Tensor) -> Tensor:
    """A linear layer for each head. x: (lanes, heads, inputs). weights: (heads, outputs, inputs)."""
    result = x.new_empty(len(x), *weights.shape[:2])
    torch.bmm(x.transpose(0, 1), weights.mT, out=result.transpose(0, 1))
    return result


def attend_to_past(qkv: Tensor, cache: Tensor, slots: Tensor, origins: Tensor, positions: Tensor) -> Tensor:
    """Self-attention of each lane over its positions so far, after its own key and value are put in its slot.

    qkv: (lanes, 3, heads, head_dim). cache: (slots, context, 2, heads, head_dim), keys then values.
    """
    query, cache[slots, positions] = qkv[:, 0], qkv[:, 1:]
    past = torch.arange(int(positions.max()) + 1, device=query.device)
    cells = origins[slots, : len(past)] * cache.shape[1] + past
    visible = past <= positions[:, None]
    # Cells past a lane's position hold anything, even NaN, which a mask would not hide.
    cells = torch.where(visible, cells, cells[:, :1])
    gathered = cache.flatten(0, 1).index_select(0, cells.flatten()).unflatten(0, cells.shape)
    keys, values = gathered.permute(2, 0, 3, 1, 4)
    return scaled_dot_product_attention(query[:, :, None], keys, values, visible[:, None, None])[:, :, 0]


def round_audio(states: Tensor, pairs: Tensor, levels: Tensor) -> None:
    """Rounds a window in place, each channel to even levels across its own range, and fills its `Bytes`."""
    least, most = states.float().aminmax(dim=0)
    levels[0], levels[1] = ((most - least) / 254).clamp_(min=2**-14), (most + least) / 2
    step, middle = levels.float()
    level = ((states - middle) / step).round_().clamp_(-128, 127)
    states.copy_(level * step + middle)
    first, second = (level.int() + 128).chunk(2)
    pairs.copy_(first | second << 8)


def attend_to_audio(query: Tensor, audio: Tensor, windows: Tensor, scale: float, copy: Bytes | None = None) -> Tensor:
    """Attention in which a window's encoder output is both the keys and the values of every head.

    query: (lanes, heads, width). audio: (slots, frames, width).
    windows: (lanes,), each lane's row of `audio`. A lane with -1 is idle, and its result is undefined.
    copy: the same audio, for a kernel that is quicker with half as much to read.
    """
    result = torch.zeros_like(query)
    for window, lanes in lanes_by_window(windows):
        weights = project(query[lanes].flatten(0, 1) * scale, audio[window]).softmax(-1)
        result[lanes] = project(weights, audio[window].T).unflatten(0, (-1, query.shape[1]))
    return result


def attend_to_projected(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """One lane's attention. query: (1, heads, head_dim). keys, values: (frames, heads, head_dim)."""
    query, keys, values = (each.transpose(0, 1) for each in (query, keys, values))
    return scaled_dot_product_attention(query, keys, values).transpose(0, 1)


def lanes_by_window(windows: Tensor) -> Iterator[tuple[int, slice]]:
    """Each run of lanes that share a window, leaving out the idle."""
    start = 0
    for window, run in groupby(windows.tolist()):
        lanes = slice(start, start := start + len(list(run)))
        if window >= 0:
            yield window, lanes


def to_int8(x: Tensor) -> Rounded:
    steps = x.abs().amax(-1).float().clamp_(min=1e-20) / 127
    return Rounded((x / steps[..., None]).round_().to(torch.int8), steps)


def int8_linear(x: Rounded, weight: Rounded, bias: Tensor, with_gelu: bool, output_gain: float | None) -> Tensor:
    """The result is FP8 if it has a gain, else as the bias."""
    result = project(x.restored(), weight.restored(), bias.float(), with_gelu)
    return (result * output_gain).to(torch.float8_e4m3fn) if output_gain else result.to(bias.dtype)


def fp8_linear(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """x and weight are FP8, and `scale` undoes their gains."""
    return project(x.float(), weight.float() * scale, bias.float()).to(bias.dtype)


def attend_by_distance(
    qkv: Tensor, content_bias: Tensor, distance_bias: Tensor, distance_keys: Tensor, clips: Tensor
) -> Tensor:
    """Attention within each clip, with a term for how far a key is from the query. Padding's results mean nothing.

    qkv: (rows, frames, 3, heads, head_dim). clips: (rows, frames), as `layouts.clip_numbers` gives them.
    distance_keys: (distances, heads, head_dim), from the farthest key before a query to the farthest after.
    """
    query, key, value = qkv.permute(2, 0, 3, 1, 4)
    frames, reach = query.shape[2], len(distance_keys) // 2 + 1
    every = (query + distance_bias[:, None]) @ distance_keys[reach - frames : reach + frames - 1].permute(1, 2, 0)
    frame = torch.arange(frames, device=qkv.device)
    by_distance = every.gather(3, (frame - frame[:, None] + frames - 1).expand(*query.shape[:2], -1, -1))
    scores = ((query + content_bias[:, None]) @ key.mT + by_distance) * query.shape[3] ** -0.5
    apart = clips[:, None, :, None] != clips[:, None, None, :]
    return (scores.masked_fill(apart, -torch.inf).softmax(3) @ value).transpose(1, 2).flatten(2)


def convolve_clips(x: Tensor, taps: Tensor, bias: Tensor, clips: Tensor) -> Tensor:
    """A convolution of each channel over time, with padding as zeros, then SiLU. taps: (taps, width)."""
    image = (x * (clips > 0)[..., None]).mT[:, :, None]
    return silu(conv2d(image, taps.T[:, None, None], bias, padding=(0, len(taps) // 2), groups=len(bias)))[:, :, 0].mT


def halve(x: Tensor, present: Tensor, taps: Tensor, bias: Tensor, stem: Tensor | None = None) -> Tensor:
    """A ReLU, then a convolution of each channel with a stride of 2 both ways, with padding as zeros.

    x: (rows, frames, bands, channels). present: (rows, frames), 1 or 0. taps: (9, channels).
    With a `stem`, of nine taps and a bias, x is (rows, 2 * frames, 2 * bands) and first goes through that convolution.
    """

    def convolve(image: Tensor, taps: Tensor, bias: Tensor) -> Tensor:
        weight = taps.T.reshape(-1, 1, 3, 3).contiguous(memory_format=torch.channels_last)
        return conv2d(image, weight, bias, stride=2, padding=1, groups=image.shape[1])

    image = x.permute(0, 3, 1, 2) if stem is None else convolve(x[:, None], stem[:9], stem[9])
    return convolve(image.relu().mul_(present[:, None, :, None]), taps, bias).permute(0, 2, 3, 1)
