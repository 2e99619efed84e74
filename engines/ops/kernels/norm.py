"""A residual addition and the norm that follows it."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from engines.ops.kernels.int8 import empty_rounded, store_rounded
from engines.ops.kernels.launch import await_inputs, chained
from engines.ops.reference import Rounded


@triton.jit
def _add_norm(
    stream: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    steps: tl.tensor | None,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    gain, offset = tl.load(weight + column, inside), tl.load(bias + column, inside)
    await_inputs(CHAINED)
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    x = tl.load(stream + at, inside, other=0) + tl.load(update + at, inside, other=0)
    tl.store(total + at, x, inside)
    x = x.to(tl.float32)
    x = tl.where(inside, x - tl.sum(x) / WIDTH, 0)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    if steps is None:
        tl.store(normed + at, x * gain + offset, inside)
    else:
        store_rounded(tl.where(inside, x * gain + offset, 0), normed + at, steps + tl.program_id(0), inside)


def add_norm(
    stream: Tensor, update: Tensor, norm: nn.LayerNorm, rounds: bool = False
) -> tuple[Tensor, Tensor | Rounded]:
    stream, update = stream.contiguous(), update.contiguous()
    total, normed = torch.empty_like(stream), empty_rounded(stream) if rounds else torch.empty_like(stream)
    width = stream.shape[-1]
    _add_norm[(stream.numel() // width,)](
        stream,
        update,
        norm.weight,
        norm.bias,
        total,
        *(normed if rounds else (normed, None)),
        norm.eps,
        width,
        triton.next_power_of_2(width),
        num_warps=2 if rounds else 4,
        **chained(),
    )
    return total, normed
