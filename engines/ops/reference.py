"""Each operation in plain torch. A lane is one token of one sequence in a decoder step."""

from itertools import groupby

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, scaled_dot_product_attention

from engines.ops.linear import project


def add_norm(stream: Tensor, update: Tensor, norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
    """The residual stream with `update` added, and its normalised copy."""
    stream = stream + update
    return stream, layer_norm(stream, norm.normalized_shape, norm.weight, norm.bias, norm.eps)


def attend_to_past(query: Tensor, cache: Tensor, origins: Tensor, positions: Tensor) -> Tensor:
    """Self-attention of each lane over its positions so far.

    query: (lanes, heads, head_dim). cache: (slots, context, 2, heads, head_dim), keys then values.
    origins: (lanes, context), the slot that holds each position, so that beams share their past.
    """
    past = torch.arange(int(positions.max()) + 1, device=query.device)
    cells = origins[:, : len(past)] * cache.shape[1] + past
    visible = past <= positions[:, None]
    # Cells past a lane's position hold anything, even NaN, which a mask would not hide.
    cells = torch.where(visible, cells, cells[:, :1])
    gathered = cache.flatten(0, 1).index_select(0, cells.flatten()).unflatten(0, cells.shape)
    keys, values = gathered.permute(2, 0, 3, 1, 4)
    return scaled_dot_product_attention(query[:, :, None], keys, values, visible[:, None, None])[:, :, 0]


def attend_to_audio(query: Tensor, audio: Tensor, windows: Tensor, scale: float) -> Tensor:
    """Attention in which a window's encoder output is both the keys and the values of every head.

    query: (heads, lanes, width). audio: (slots, frames, width).
    windows: (lanes,), each lane's row of `audio`. A lane with -1 is idle, and its result is undefined.
    """
    result = torch.zeros_like(query)
    start = 0
    for window, run in groupby(windows.tolist()):
        lanes = slice(start, start := start + len(list(run)))
        if window >= 0:
            weights = project(query[:, lanes].flatten(0, 1) * scale, audio[window]).softmax(-1)
            result[:, lanes] = project(weights, audio[window].T).unflatten(0, (len(query), -1))
    return result
