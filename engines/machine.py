"""What the defaults depend on."""

import subprocess
from dataclasses import dataclass
from functools import cache

FP8_CAPABILITY = (8, 9)


@dataclass(frozen=True)
class Gpu:
    """The defaults stand for a GPU on another node, of which nothing is known."""

    gigabytes: float = float("inf")
    has_fp8: bool = False


@cache
def local_gpu() -> Gpu:
    """The least of this node's GPUs. torch is not asked, because Ray may hide them from the builder."""
    command = ["nvidia-smi", "--query-gpu=memory.total,compute_cap", "--format=csv,noheader,nounits"]
    try:
        rows = [line.split(",") for line in subprocess.check_output(command, text=True, timeout=30).splitlines()]
        capability = min(tuple(map(int, version.split("."))) for _, version in rows)
        return Gpu(min(int(megabytes) for megabytes, _ in rows) / 1024, capability >= FP8_CAPABILITY)
    except (OSError, subprocess.SubprocessError, ValueError):
        return Gpu()
