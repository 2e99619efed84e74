"""Rounding to FP8, and matrix products in it."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

_BLOCK = 4096
_TILE = 128


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    """By the GPU's own tanh, in a fifth of the instructions. It is off by far less than FP8's rounding."""
    inner = x * (0.7978845608 + 0.0356774081 * x * x)
    return 0.5 * x + 0.5 * x * tl.inline_asm_elementwise(
        "tanh.approx.f32 $0, $1;", "=f,f", [inner], tl.float32, True, 1
    )


@triton.jit
def _to_fp8(x: tl.tensor, result: tl.tensor, gain: float, size: int, GELU: tl.constexpr, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < size).to(tl.float32)
    tl.store(result + at, (_gelu(values) if GELU else values) * gain, at < size)


@triton.jit(do_not_specialize=["rows"])
def _product_to_fp8(
    x: tl.tensor,
    weight: tl.tensor,
    result: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    gain: float,
    rows: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GELU: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Two programs share each multiprocessor, so one multiplies while the other rounds."""
    factor, across = tl.load(scale), OUTPUTS // TILE
    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, TILE) * across, tl.num_programs(0), flatten=True):
        row, output = tile // across * TILE, tile % across * TILE
        total = tl.zeros((TILE, TILE), tl.float32)
        for first in range(0, INPUTS, TILE):
            total = tl.dot(x.load([row, first]), weight.load([output, first]).T, total)
        y = total * factor + tl.load(bias + output + tl.arange(0, TILE))[None, :]
        result.store([row, output], ((_gelu(y) if GELU else y) * gain).to(result.dtype))


def to_fp8(x: Tensor, gain: float, with_gelu: bool = False) -> Tensor:
    x = x.contiguous()
    result = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    _to_fp8[(triton.cdiv(x.numel(), _BLOCK),)](x, result, gain, x.numel(), with_gelu, _BLOCK)
    return result


def fp8_linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, with_gelu: bool, output_gain: float | None
) -> Tensor:
    """cuBLAS has the quicker product, but writing it out in 16 bits only to round it costs more than that saves."""
    gpu = torch.cuda.get_device_properties(x.device)
    if output_gain and gpu.major == 9 and not len(weight) % _TILE:
        result = x.new_empty(len(x), len(weight))
        _product_to_fp8[(2 * gpu.multi_processor_count,)](
            *(TensorDescriptor.from_tensor(each, [_TILE, _TILE]) for each in (x, weight, result)),
            *(scale, bias, output_gain, len(x), *weight.shape, with_gelu, _TILE),
            num_warps=8,
            num_stages=3,
        )
        return result
    result = torch._scaled_mm(x, weight.T, scale, _one(x.device), bias, out_dtype=bias.dtype, use_fast_accum=True)
    return to_fp8(result, output_gain, with_gelu) if output_gain else result


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)
