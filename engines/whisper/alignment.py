"""When each token was spoken, from the cross-attention of the heads that follow the audio."""

from collections.abc import Sequence
from importlib import import_module

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d


def attention_map(queries: Tensor, key_weights: Tensor, audio: Tensor) -> Tensor:
    """(tokens, frames): how much more each token attended to a frame than the other tokens did.

    queries: (tokens, heads, head_dim), saved while decoding, so that no second pass is needed.
    """
    scores = queries.transpose(0, 1) @ key_weights * queries.shape[-1] ** -0.5 @ audio.T
    weights = scores.float().softmax(-1)
    weights = weights - weights.mean(1, keepdim=True)
    weights = weights / (weights.square().mean(1, keepdim=True).sqrt() + 1e-12)
    return avg_pool1d(weights.sum(0), 3, stride=1, padding=1)


def first_frames(maps: Sequence[Tensor], row: int) -> Tensor:
    """For each attention map, a row that begins with the frame at which each of its tokens starts."""
    if maps[0].is_cuda:
        return import_module("engines.ops.kernels.paths").best_paths(maps, row)
    return torch.from_numpy(np.stack([np.pad(best_path(each.numpy()), (0, row - len(each))) for each in maps]))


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
