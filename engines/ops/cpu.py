"""The operations that are quicker on a CPU as loops than in torch. All others are `reference`'s.

A loop also takes each lane on its own. torch rounds differently for each number of lanes, and int8 magnifies that.
"""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from engines.ops import reference


def __getattr__(name: str) -> Any:
    return getattr(reference, name)


@cache
def _loops() -> ModuleType:
    """Numba is slow to import, and only Whisper's decoder needs these."""
    return import_module("engines.ops.loops.lanes")


def project_heads(x: Tensor, weights: Tensor) -> Tensor:
    if weights.is_contiguous():
        return torch.from_numpy(_loops().project_heads(x.contiguous().numpy(), weights.numpy()))
    return torch.from_numpy(_loops().mix_heads(x.contiguous().numpy(), weights.mT.contiguous().numpy()))


def attend_to_past(qkv: Tensor, cache: Tensor, slots: Tensor, origins: Tensor, positions: Tensor) -> Tensor:
    arrays = (each.numpy() for each in (qkv.contiguous(), cache, slots, origins, positions))
    return torch.from_numpy(_loops().attend_to_past(*arrays))
