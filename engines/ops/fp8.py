"""The parts of fp8 precision. A scale comes from the weights, a frame or a window, never from a batch."""

from math import floor, log2

import torch
from torch import Tensor, nn

from engines.ops import ops_for
from engines.ops.linear import GeluLinear
from engines.ops.reference import Bytes, Rounded, to_int8

FP8 = torch.float8_e4m3fn


def gain_for(bound: Tensor) -> float:
    """The largest power of two by which values within `bound` still fit FP8."""
    return 2.0 ** floor(log2(torch.finfo(FP8).max / max(float(bound.max()), 2**-6)))


class RoundedLinear(nn.Module):
    """In int8. With `output_gain`, the output is FP8 and holds its values times that."""

    def __init__(self, source: nn.Linear, output_gain: float | None = None) -> None:
        super().__init__()
        self._weight, self._bias = to_int8(source.weight), source.bias
        self._output_gain, self._with_gelu = output_gain, isinstance(source, GeluLinear)

    def forward(self, x: Tensor | Rounded) -> Tensor:
        ops = ops_for(self._bias)
        rounded = x if isinstance(x, Rounded) else ops.to_int8(x)
        return ops.int8_linear(rounded, self._weight, self._bias, self._with_gelu, self._output_gain)


class Fp8Linear(nn.Module):
    """Its input is FP8, and holds its values times `input_gain`."""

    def __init__(self, source: nn.Linear, input_gain: float) -> None:
        super().__init__()
        weight_gain = gain_for(source.weight.abs())
        self._weight, self._bias = (source.weight.float() * weight_gain).to(FP8), source.bias
        self._scale = torch.tensor(1 / (input_gain * weight_gain), device=self._weight.device)

    def forward(self, x: Tensor) -> Tensor:
        return ops_for(x).fp8_linear(x, self._weight, self._scale, self._bias)


class RoundedAudio:
    """Rounds the decoder's windows as they come. So a step gets the same values whichever copy its kernel reads."""

    def __init__(self, audio: Tensor) -> None:
        self._audio, self._ops, self.bytes = audio, ops_for(audio), Bytes.like(audio)

    def admit(self, window: int, states: Tensor) -> None:
        self._ops.round_audio(states, self.bytes.pairs[window], self.bytes.levels[window])

    def attend(self, query: Tensor, windows: Tensor, scale: float) -> Tensor:
        return self._ops.attend_to_audio(query, self._audio, windows, scale, self.bytes)
