"""Linear layers with their weights laid out for the device."""

from collections.abc import Callable
from importlib import import_module
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear


class GeluLinear(nn.Linear):
    """One module, so that it can be swapped for a kernel that does both."""

    def forward(self, x: Tensor) -> Tensor:
        return gelu(super().forward(x))


def embedding(rows: int, width: int) -> nn.Embedding:
    """Without random values. Drawing them on the meta device imports torch's compiler, which takes a second."""
    return nn.Embedding.from_pretrained(torch.empty(rows, width))


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None, with_gelu: bool = False) -> Tensor:
    """torch's `linear`, but through oneDNN on a CPU. The default, MKL, is three times slower on AMD's."""
    if _suits_onednn(x):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "gelu" if with_gelu else "none", [], "none")
    return gelu(linear(x, weight, bias)) if with_gelu else linear(x, weight, bias)


def _suits_onednn(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and torch.backends.mkldnn.is_available()


class PackedLinear(nn.Module):
    def __init__(self, source: nn.Linear, rows: int) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(source.weight, rows)
        self._bias, self._with_gelu = source.bias, isinstance(source, GeluLinear)

    def forward(self, x: Tensor) -> Tensor:
        return project(x, self._weight, self._bias, self._with_gelu)


class GpuLinear(nn.Module):
    def __init__(self, source: nn.Linear, with_gelu: bool) -> None:
        super().__init__()
        self.weight, self.bias, self._with_gelu = source.weight, source.bias, with_gelu
        self._linear = import_module("engines.ops.kernels").linear

    def forward(self, x: Tensor) -> Tensor:
        return self._linear(x, self.weight, self.bias, self._with_gelu)


def is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    return type(module) in (nn.Linear, GeluLinear)


def swap_modules(network: nn.Module, swap: Callable[[nn.Module], nn.Module]) -> None:
    for name, child in network.named_children():
        swap_modules(child, swap)
        setattr(network, name, swap(child))


def pack_linears(network: nn.Module, rows: int) -> None:
    """Swap each nn.Linear for the fastest equal, for inputs of about so many rows."""

    def packed(module: nn.Module) -> nn.Module:
        if not is_plain_linear(module):
            return module
        if module.weight.is_cuda:
            return GpuLinear(module, isinstance(module, GeluLinear))
        return PackedLinear(module, rows) if _suits_onednn(module.weight) else module

    swap_modules(network, packed)
