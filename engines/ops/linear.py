"""Linear layers with their weights laid out for the device."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch's `linear`, but through oneDNN on a CPU. The default, MKL, is three times slower on AMD's."""
    if _suits_onednn(x):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return linear(x, weight, bias)


def _suits_onednn(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and torch.backends.mkldnn.is_available()


class PackedLinear(nn.Module):
    def __init__(self, source: nn.Linear, rows: int) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(source.weight, rows)
        self._bias = source.bias

    def forward(self, x: Tensor) -> Tensor:
        return project(x, self._weight, self._bias)


def pack_linears(network: nn.Module, rows: int) -> None:
    """Swap each nn.Linear for the fastest equal, for inputs of about so many rows."""
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear and _suits_onednn(child.weight):
                setattr(parent, name, PackedLinear(child, rows))
