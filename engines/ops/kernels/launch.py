"""Lets a kernel start while the one before it still runs, on GPUs that can (programmatic dependent launch).

A step of few lanes is hundreds of kernels that each take about as long to start as to run. Every program of a chained
kernel must call `await_inputs`. Until then it may read only what was written before the last kernel that is not
chained: weights, and a step's lanes, which the embeddings follow.
"""

import os
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# Triton 3.10 stops fusing multiplications and additions unless it is told to, and 3.9 warns of that.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")


@cache
def has_copy_engine() -> bool:
    """Which fetches whole tiles (TMA). The same GPUs can chain kernels."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)


def chained() -> dict[str, Any]:
    """The keywords with which to launch."""
    return {"CHAINED": True, "launch_pdl": True} if has_copy_engine() else {"CHAINED": False}


@triton.jit
def await_inputs(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        gdc_launch_dependents()
        gdc_wait()
