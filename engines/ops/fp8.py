"""Linear layers in FP8, with scales that are fixed by the weights and so never depend on a request."""

from math import floor, log2

import torch
from torch import Tensor, nn

from engines.ops import ops_for
from engines.ops.linear import GeluLinear

FP8 = torch.float8_e4m3fn


def gain_for(bound: Tensor) -> float:
    """The largest power of two by which values within `bound` still fit."""
    return 2.0 ** floor(log2(torch.finfo(FP8).max / max(float(bound.max()), 2**-6)))


class Fp8Linear(nn.Module):
    """An FP8 tensor holds its values times a gain. With `output_gain`, the output is such a tensor."""

    def __init__(self, source: nn.Linear, input_gain: float, output_gain: float | None = None) -> None:
        super().__init__()
        weight_gain = gain_for(source.weight.abs())
        self._weight, self._bias = (source.weight.float() * weight_gain).to(FP8), source.bias
        self._scale = torch.tensor(1 / (input_gain * weight_gain), device=self._weight.device)
        self._input_gain, self._output_gain, self._with_gelu = input_gain, output_gain, isinstance(source, GeluLinear)

    def forward(self, x: Tensor) -> Tensor:
        ops = ops_for(x)
        rows = (x if x.dtype == FP8 else ops.to_fp8(x, self._input_gain)).flatten(0, -2)
        result = ops.fp8_linear(rows, self._weight, self._scale, self._bias, self._with_gelu, self._output_gain)
        return result.unflatten(0, x.shape[:-1])
