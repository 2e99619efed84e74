"""Rounding rows to int8, and matrix products of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from engines.ops.kernels.launch import has_copy_engine
from engines.ops.reference import Rounded

_TILE = tl.constexpr(128)
_HALF = tl.constexpr(64)


@triton.jit
def store_rounded(row: tl.tensor, values: tl.tensor, step: tl.tensor, inside: tl.tensor) -> None:
    """`row` is zero where it is not `inside`."""
    size = tl.maximum(tl.max(tl.abs(row)), 1e-20) / 127
    tl.store(step, size)
    # Adding 1.5 * 2**23 leaves the nearest integer in the low bits, which is quicker than converting.
    tl.store(values, tl.fma(row, 1 / size, 12582912.0).to(tl.int32, bitcast=True).to(tl.int8), inside)


@triton.jit
def _to_int8(x: tl.tensor, values: tl.tensor, steps: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = row * WIDTH + column, column < WIDTH
    store_rounded(tl.load(x + at, inside, other=0).to(tl.float32), values + at, steps + row, inside)


def empty_rounded(like: Tensor) -> Rounded:
    return Rounded(torch.empty_like(like, dtype=torch.int8), like.new_empty(like.shape[:-1], dtype=torch.float32))


def to_int8(x: Tensor) -> Rounded:
    result, width = empty_rounded(x := x.contiguous()), x.shape[-1]
    _to_int8[(x.numel() // width,)](x, *result, width, triton.next_power_of_2(width), num_warps=2)
    return result


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    """By the GPU's own tanh. That is far closer to the true function than FP8 can tell."""
    inner, half = x * (0.7978845608 + 0.0356774081 * x * x), 0.5 * x
    return half + half * tl.inline_asm_elementwise(
        "tanh.approx.f32 $0, $1;", "=r,r", [inner], tl.float32, is_pure=True, pack=1
    )


@triton.jit(do_not_specialize=["rows"])
def _product(
    x: tl.tensor,
    weight: tl.tensor,
    result: tl.tensor,
    x_steps: tl.tensor,
    weight_steps: tl.tensor,
    bias: tl.tensor,
    gain: float | None,
    rows: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GELU: tl.constexpr,
    DESCRIBED: tl.constexpr,
) -> None:
    """Two programs share a Hopper multiprocessor: one multiplies as the other scales. To fit, they store halves."""
    if not DESCRIBED:  # With no copy engine, Triton fetches ahead only if it knows the strides.
        x = tl.make_tensor_descriptor(x, [rows, INPUTS], [INPUTS, 1], [_TILE, _TILE])
        weight = tl.make_tensor_descriptor(weight, [OUTPUTS, INPUTS], [INPUTS, 1], [_TILE, _TILE])
        result = tl.make_tensor_descriptor(result, [rows, OUTPUTS], [OUTPUTS, 1], [_TILE, _HALF])
    across = (OUTPUTS + _TILE - 1) // _TILE
    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, _TILE) * across, tl.num_programs(0), flatten=True):
        row, output = tile // across * _TILE, tile % across * _TILE
        total = tl.zeros((_TILE, _TILE), tl.int32)
        for first in range(0, INPUTS, _TILE):
            total = tl.dot(x.load([row, first]), weight.load([output, first]).T, total, out_dtype=tl.int32)
        steps = tl.load(x_steps + tl.minimum(row + tl.arange(0, _TILE), rows - 1))[:, None]
        halves = total.reshape(_TILE, 2, _HALF).permute(0, 2, 1).split()
        for half in tl.static_range(2):
            column = (output + half * _HALF + tl.arange(0, _HALF))[None, :]
            y = halves[half].to(tl.float32) * steps * tl.load(weight_steps + column, column < OUTPUTS)
            y += tl.load(bias + column, column < OUTPUTS)
            y = _gelu(y) if GELU else y
            result.store([row, output + half * _HALF], (y if gain is None else y * gain).to(result.dtype))


def int8_linear(x: Rounded, weight: Rounded, bias: Tensor, with_gelu: bool, output_gain: float | None) -> Tensor:
    rows, gpu = x.values.flatten(0, -2), torch.cuda.get_device_properties()
    result = bias.new_empty(len(rows), len(bias), dtype=torch.float8_e4m3fn if output_gain else bias.dtype)
    describe = TensorDescriptor.from_tensor if has_copy_engine() else lambda matrix, _: matrix
    _product[(2 * gpu.multi_processor_count,)](
        *(describe(each, [_TILE.value, _TILE.value]) for each in (rows, weight.values)),
        describe(result, [_TILE.value, _HALF.value]),
        *(x.steps, weight.steps, bias, output_gain, len(rows), *weight.values.shape, with_gelu, has_copy_engine()),
        num_warps=4 if gpu.major == 9 else 8,  # Other generations hold the operands in registers too.
        num_stages=3,
    )
    return result.unflatten(0, x.steps.shape)
