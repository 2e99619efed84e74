"""The decoder's self-attention."""

import triton
import triton.language as tl
from torch import Tensor

from engines.ops.kernels.launch import await_inputs, chained


@triton.jit
def _attend_to_past(
    qkv: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    origins: tl.tensor,
    positions: tl.tensor,
    result: tl.tensor,
    SCALE: tl.constexpr,
    CONTEXT: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A prompt's lanes are adjacent and in order. They read their keys from `qkv`, not yet from the cache."""
    WIDTH: tl.constexpr = HEADS * DIM
    lane = tl.program_id(1)
    channel = tl.program_id(0) * DIM + tl.arange(0, DIM)
    slot, position = tl.load(slots + lane), tl.load(positions + lane).to(tl.int32)
    own = qkv + lane * 3 * WIDTH + channel
    peak, mass, mix = -float("inf"), 0.0, tl.zeros((DIM,), tl.float32)
    for first in range(0, position + 1, BLOCK):
        past = first + tl.arange(0, BLOCK)
        visible, sibling = past <= position, lane - position + past
        is_new = tl.load(slots + sibling, visible & (sibling >= 0), other=-1) == slot
        cell = tl.load(origins + slot * CONTEXT + past, visible, other=0) * CONTEXT + past
        rows = tl.where(is_new, qkv + (sibling * 3 + 1) * WIDTH, cache + cell * 2 * WIDTH)
        at = rows[:, None] + channel[None, :]
        await_inputs(CHAINED)
        q = tl.load(own).to(tl.float32) * SCALE
        keys, values = tl.load(at, visible[:, None], other=0), tl.load(at + WIDTH, visible[:, None], other=0)
        scores = tl.where(visible, tl.sum(keys * q[None, :], 1), -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores))
        weights, decay = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        mix = mix * decay + tl.sum(values * weights[:, None], 0)
        mass = mass * decay + tl.sum(weights)
        peak = new_peak
    tl.store(result + lane * WIDTH + channel, mix / mass)
    kept = cache + (slot * CONTEXT + position) * 2 * WIDTH + channel
    tl.store(kept, tl.load(own + WIDTH))
    tl.store(kept + WIDTH, tl.load(own + 2 * WIDTH))


def attend_to_past(qkv: Tensor, cache: Tensor, slots: Tensor, origins: Tensor, positions: Tensor) -> Tensor:
    lanes, _, heads, dim = qkv.shape
    result = qkv.new_empty(lanes, heads, dim)
    block, warps = (16, 1) if lanes > 32 else (128, 8)
    _attend_to_past[(heads, lanes)](
        *(qkv, cache, slots, origins, positions, result),
        *(dim**-0.5, cache.shape[1], heads, dim, block),
        num_warps=warps,
        **chained(),
    )
    return result
