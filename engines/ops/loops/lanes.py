"""The small products of a decoder step. `reference` defines them."""

import numpy as np

from engines.ops.loops import compiled


@compiled
def project_heads(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """weights: (heads, outputs, inputs). A head's stay in the core's cache for all lanes."""
    heads, outputs, inputs = weights.shape
    result = np.empty((len(x), heads, outputs), np.float32)
    for head, lane, output in np.ndindex(heads, len(x), outputs):
        total = np.float32(0)
        for at in range(inputs):
            total += x[lane, head, at] * weights[head, output, at]
        result[lane, head, output] = total
    return result


@compiled
def mix_heads(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The same, for weights of (heads, inputs, outputs)."""
    heads, inputs, outputs = weights.shape
    result = np.zeros((len(x), heads, outputs), np.float32)
    for head, lane, row in np.ndindex(heads, len(x), inputs):
        share = x[lane, head, row]
        for at in range(outputs):
            result[lane, head, at] += share * weights[head, row, at]
    return result


@compiled
def attend_to_past(
    qkv: np.ndarray, cache: np.ndarray, slots: np.ndarray, origins: np.ndarray, positions: np.ndarray
) -> np.ndarray:
    lanes, _, heads, dim = qkv.shape
    for lane, side, head, at in np.ndindex(lanes, 2, heads, dim):
        cache[slots[lane], positions[lane], side, head, at] = qkv[lane, 1 + side, head, at]
    result, weights = np.zeros((lanes, heads, dim), np.float32), np.empty(cache.shape[1], np.float32)
    for lane, head in np.ndindex(lanes, heads):
        holders, peak, mass = origins[slots[lane], : positions[lane] + 1], np.float32(-1e30), np.float32(0)
        for past, slot in enumerate(holders):
            score = np.float32(0)
            for at in range(dim):
                score += qkv[lane, 0, head, at] * cache[slot, past, 0, head, at]
            weights[past], peak = score, max(peak, score)
        for past in range(len(holders)):
            weights[past] = np.exp((weights[past] - peak) / np.sqrt(np.float32(dim)))
            mass += weights[past]
        for past, slot in enumerate(holders):
            share = weights[past] / mass
            for at in range(dim):
                result[lane, head, at] += share * cache[slot, past, 1, head, at]
    return result
