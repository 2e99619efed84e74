"""The operations that have a Triton kernel. `reference` defines each in plain torch and serves the CPU."""

from importlib import import_module
from types import ModuleType

from torch import Tensor

from engines.ops import reference


def ops_for(tensor: Tensor) -> ModuleType:
    return import_module("engines.ops.kernels") if tensor.is_cuda else reference
