"""The operations that have a Triton kernel. `reference` defines each in plain torch."""

from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from engines.ops import cpu, reference


def ops_for(tensor: Tensor) -> ModuleType:
    if tensor.is_cuda:
        return import_module("engines.ops.kernels")
    return cpu if tensor.dtype == torch.float32 else reference
