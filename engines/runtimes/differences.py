"""How far a tensor is from its fp32 reference."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Difference:
    name: str
    relative_error: float
    """The norm of the error over that of the reference."""
    largest_error: float
    largest_value: float
    nans: int
    overflows: int
    """Values that are infinite, or whose reference is past what the result's type can hold."""

    def within(self, tolerance: float) -> bool:
        return self.relative_error <= tolerance and not self.overflows


def difference(name: str, result: Tensor, reference: Tensor) -> Difference:
    most = torch.finfo(result.dtype).max
    result = result.to(reference)
    error = result - reference
    return Difference(
        name=name,
        relative_error=float(error.norm() / reference.norm().clamp(min=1e-30)),
        largest_error=float(error.abs().max()),
        largest_value=float(reference.abs().max()),
        nans=int(result.isnan().sum()),
        overflows=int((result.isinf() | (reference.abs() > most)).sum()),
    )
