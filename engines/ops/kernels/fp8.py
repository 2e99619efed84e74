"""Matrix products in FP8, by cuBLAS."""

from functools import cache

import torch
from torch import Tensor


def fp8_linear(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    rows, one = x.flatten(0, -2), _one(x.device)
    result = torch._scaled_mm(rows, weight.T, scale, one, bias, out_dtype=bias.dtype, use_fast_accum=True)
    return result.unflatten(0, x.shape[:-1])


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)
