"""A residual addition and the norm that follows it."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from engines.ops.kernels.launch import await_inputs, chained


@triton.jit
def _add_norm(
    stream: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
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
    tl.store(normed + at, x * gain + offset, inside)


def add_norm(
    stream: Tensor, update: Tensor, norm: nn.LayerNorm, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    stream, update = stream.contiguous(), update.contiguous()
    total, normed = torch.empty_like(stream), torch.empty_like(stream, dtype=dtype)
    width = stream.shape[-1]
    _add_norm[(stream.numel() // width,)](
        stream,
        update,
        norm.weight,
        norm.bias,
        total,
        normed,
        norm.eps,
        width,
        triton.next_power_of_2(width),
        **chained(),
    )
    return total, normed
