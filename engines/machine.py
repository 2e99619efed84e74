"""What the defaults depend on."""

import subprocess
from dataclasses import dataclass
from functools import cache

FP8_CAPABILITY = (8, 9)
_SLOW_IN_INT8 = (10, 11)
"""Generations, such as the B200's, on which Triton does not give int8 products to the full-speed tensor cores."""


@dataclass(frozen=True)
class Gpu:
    """The defaults stand for a GPU on another node, of which nothing is known."""

    gigabytes: float = float("inf")
    gains_by_fp8: bool = False


@cache
def local_gpu() -> Gpu:
    """The least of this node's GPUs. torch is not asked, because Ray may hide them from the builder."""
    command = ["nvidia-smi", "--query-gpu=memory.total,compute_cap", "--format=csv,noheader,nounits"]
    try:
        rows = [line.split(",") for line in subprocess.check_output(command, text=True, timeout=30).splitlines()]
        capability = min(tuple(map(int, version.split("."))) for _, version in rows)
        gains_by_fp8 = capability >= FP8_CAPABILITY and capability[0] not in _SLOW_IN_INT8
        return Gpu(min(int(megabytes) for megabytes, _ in rows) / 1024, gains_by_fp8)
    except (OSError, subprocess.SubprocessError, ValueError):
        return Gpu()
