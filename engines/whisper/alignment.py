"""When each token was spoken, from the cross-attention of the heads that follow the audio."""

from importlib import import_module

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, pad

from engines.ops import ops_for


def attention_maps(queries: Tensor, key_weights: Tensor, audio: Tensor, sizes: Tensor) -> Tensor:
    """(windows, tokens, frames): how much more each token attended to a frame than its window's other tokens did.

    queries: (windows, tokens, heads, head_dim), saved while decoding, so that no second pass is needed.
    sizes: (windows, 2), how many of each window's tokens and frames are not padding.
    """
    windows, rows, heads, head_dim = queries.shape
    # cuBLAS takes 5 ms to make a kernel for each new size of so thin a product, so sizes are powers of two.
    count = windows * rows
    padded = pad(queries.flatten(0, 1), (0, 0, 0, 0, 0, (1 << (count - 1).bit_length()) - count))
    folded = ops_for(padded).project_heads(padded * head_dim**-0.5, key_weights.mT)[:count]
    scores = (folded.unflatten(0, (windows, rows)).transpose(1, 2).flatten(1, 2) @ audio.mT).unflatten(1, (heads, rows))
    tokens, frames = sizes[..., None, None, None].unbind(1)
    no_token = torch.arange(rows, device=sizes.device)[:, None] >= tokens
    no_frame = torch.arange(audio.shape[1], device=sizes.device) >= frames
    weights = scores.masked_fill_(no_frame, -torch.inf).softmax(3, dtype=torch.float32).masked_fill_(no_token, 0)
    weights.sub_(weights.sum(2, keepdim=True) / tokens).masked_fill_(no_token, 0)
    weights /= (weights.square().sum(2, keepdim=True) / tokens).sqrt() + 1e-12
    return avg_pool1d(weights.sum(1), 3, stride=1, padding=1)


def first_frames(maps: Tensor, sizes: Tensor) -> Tensor:
    """(windows, tokens): the frame at which each token starts."""
    if maps.is_cuda:
        return import_module("engines.ops.kernels.paths").best_paths(maps, sizes)
    starts = np.zeros(maps.shape[:2], np.int32)
    for row, attention, (tokens, frames) in zip(starts, maps.numpy(), sizes.tolist(), strict=True):
        row[:tokens] = best_path(attention[:tokens, :frames])
    return torch.from_numpy(starts)


def best_path(attention: np.ndarray) -> list[int]:
    """The frame at which the monotonic path with the most attention enters each row (dynamic time warping).

    A path runs along a token's row and then steps to the next row, at the same frame or the next.
    Running sums turn each row of the recurrence into one prefix maximum.
    """
    through = attention.astype(np.float64).cumsum(1)
    entry = attention - through
    entry[0, 1:] = -np.inf
    totals = np.empty_like(through)
    for token in range(len(attention)):
        if token:
            above = totals[token - 1]
            entry[token, 0] += above[0]
            entry[token, 1:] += np.maximum(above[1:], above[:-1])
        totals[token] = through[token] + np.maximum.accumulate(entry[token])

    starts, frame = [], attention.shape[1] - 1
    for token in reversed(range(len(attention))):
        frame = int(entry[token, : frame + 1].argmax())
        starts.append(frame)
        if frame and totals[token - 1, frame - 1] > totals[token - 1, frame]:
            frame -= 1
    return starts[::-1]
