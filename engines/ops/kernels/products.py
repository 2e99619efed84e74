"""Matrix products. Those of a few rows are bound by reading the weights, which cuBLAS is slow to start on."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engines.ops import reference
from engines.ops.kernels.launch import await_inputs, chained

FEW_ROWS = 2
_WEIGHTS_A_PROGRAM = 4096
_INPUTS_A_LOAD = 256


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return 0.5 * x * (1 + tl.erf(x * 0.7071067812))


@triton.jit
def _few_rows(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor | None,
    result: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    GELU: tl.constexpr,
    SOME_OUTPUTS: tl.constexpr,
    SOME_INPUTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program is one warp, so its sums wait for no other. It has its weights in registers before its inputs come."""
    head, heads = tl.program_id(1), tl.num_programs(1)
    output, column = tl.program_id(0) * SOME_OUTPUTS + tl.arange(0, SOME_OUTPUTS), tl.arange(0, SOME_INPUTS)[None, :]
    tiles = ()  # type: tuple
    for first in tl.static_range(0, INPUTS, SOME_INPUTS):
        at = (first + column) * OUTPUTS + output[:, None] if TRANSPOSED else output[:, None] * INPUTS + first + column
        inside = (output[:, None] < OUTPUTS) & (first + column < INPUTS)
        # The weights pass through the L2 cache without pushing out the audio, which every layer reads.
        tiles += (tl.load(weights + head * OUTPUTS * INPUTS + at, inside, other=0, eviction_policy="evict_first"),)
    offset = 0.0 if bias is None else tl.load(bias + output, output < OUTPUTS)
    await_inputs(CHAINED)
    for lane in tl.static_range(ROWS):
        row, total = lane * heads + head, tl.zeros((SOME_OUTPUTS, SOME_INPUTS), tl.float32)
        for first in tl.static_range(0, INPUTS, SOME_INPUTS):
            values = tl.load(x + row * INPUTS + first + column, first + column < INPUTS, other=0)
            total += tiles[first // SOME_INPUTS].to(tl.float32) * values.to(tl.float32)
        y = tl.sum(total, 1) + offset
        tl.store(result + row * OUTPUTS + output, gelu(y) if GELU else y, output < OUTPUTS)


def _project_few(x: Tensor, weights: Tensor, bias: Tensor | None = None, with_gelu: bool = False) -> Tensor:
    heads, outputs, inputs = weights.shape
    result, all_inputs = x.new_empty(len(x), heads, outputs), triton.next_power_of_2(inputs)
    some = max(1, _WEIGHTS_A_PROGRAM // all_inputs)
    _few_rows[(triton.cdiv(outputs, some), heads)](
        *(x.contiguous(), weights, bias, result, len(x)),
        *(outputs, inputs, weights.stride(2) != 1, with_gelu, some, min(all_inputs, _INPUTS_A_LOAD)),
        num_warps=1,
        **chained(),
    )
    return result


def project_heads(x: Tensor, weights: Tensor) -> Tensor:
    return _project_few(x, weights) if len(x) <= FEW_ROWS else reference.project_heads(x, weights)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, with_gelu: bool) -> Tensor:
    rows = x.flatten(0, -2)
    if len(rows) <= FEW_ROWS:
        result = _project_few(rows, weight[None], bias, with_gelu)
    elif with_gelu and bias is not None and x.dtype != torch.float32:
        # cuBLAS's own GELU is within 0.0005 of the exact one, which is the rounding of a 16-bit 1.
        result = torch._addmm_activation(bias, rows, weight.T, use_gelu=True)
    else:
        result = reference.project(rows, weight, bias, with_gelu)
    return result.view(*x.shape[:-1], -1)
