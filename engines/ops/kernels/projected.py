"""Cross-attention of one lane to keys and values. A program has its part of them before the query comes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engines.ops.kernels.launch import await_inputs, chained

_SOME_FRAMES, _WARPS, _SOME_CHANNELS = 128, 4, 16


@triton.jit
def _attend_to_part(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    mixes: tl.tensor,
    log_masses: tl.tensor,
    FRAMES: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SOME_FRAMES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    head, part, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, DIM)
    frame = part * SOME_FRAMES + tl.arange(0, SOME_FRAMES)
    at = (tl.minimum(frame, FRAMES - 1)[:, None] * HEADS + head) * DIM + channel[None, :]
    k, v = tl.load(keys + at, eviction_policy="evict_first"), tl.load(values + at, eviction_policy="evict_first")
    await_inputs(CHAINED)
    q = tl.load(query + head * DIM + channel[None, :]).to(tl.float32)
    scores = tl.where(frame < FRAMES, tl.sum(k * q, 1) * DIM**-0.5, -float("inf"))
    peak = tl.max(scores)
    weights = tl.exp(scores - peak)
    mass, row = tl.sum(weights), head * tl.num_programs(1) + part
    tl.store(mixes + row * DIM + channel, tl.sum(v * weights[:, None], 0) / mass)
    tl.store(log_masses + row, peak + tl.log(mass))


@triton.jit
def _join_parts(
    mixes: tl.tensor,
    log_masses: tl.tensor,
    result: tl.tensor,
    PARTS: tl.constexpr,
    ALL_PARTS: tl.constexpr,
    DIM: tl.constexpr,
    SOME_CHANNELS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    head, part = tl.program_id(0), tl.arange(0, ALL_PARTS)[:, None]
    channel, row = tl.program_id(1) * SOME_CHANNELS + tl.arange(0, SOME_CHANNELS), head * PARTS + part
    await_inputs(CHAINED)
    logs = tl.load(log_masses + row, part < PARTS, -float("inf"))
    mix, weights = tl.load(mixes + row * DIM + channel[None, :], part < PARTS, 0), tl.exp(logs - tl.max(logs))
    tl.store(result + head * DIM + channel, tl.sum(mix * weights, 0) / tl.sum(weights))


def attend_to_projected(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    frames, heads, dim = keys.shape
    parts, result = triton.cdiv(frames, _SOME_FRAMES), torch.empty_like(query)
    partial = [query.new_empty(heads, parts, size, dtype=torch.float32) for size in (dim, 1)]
    _attend_to_part[(heads, parts)](
        query, keys, values, *partial, frames, heads, dim, _SOME_FRAMES, num_warps=_WARPS, **chained()
    )
    _join_parts[(heads, dim // _SOME_CHANNELS)](
        *partial, result, parts, triton.next_power_of_2(parts), dim, _SOME_CHANNELS, num_warps=1, **chained()
    )
    return result
