"""Rounding to FP8, and matrix products in it."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from engines.ops.kernels.products import gelu

_BLOCK = 4096


@triton.jit
def _to_fp8(x: tl.tensor, result: tl.tensor, gain: float, size: int, GELU: tl.constexpr, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < size).to(tl.float32)
    tl.store(result + at, (gelu(values) if GELU else values) * gain, at < size)


def to_fp8(x: Tensor, gain: float, with_gelu: bool = False) -> Tensor:
    x = x.contiguous()
    result = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    _to_fp8[(triton.cdiv(x.numel(), _BLOCK),)](x, result, gain, x.numel(), with_gelu, _BLOCK)
    return result


def fp8_linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, with_gelu: bool, output_gain: float | None
) -> Tensor:
    result = torch._scaled_mm(x, weight.T, scale, _one(x.device), bias, out_dtype=bias.dtype, use_fast_accum=True)
    return to_fp8(result, output_gain, with_gelu) if output_gain else result


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)
