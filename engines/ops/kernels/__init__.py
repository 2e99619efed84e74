"""The operations of `reference`, as Triton kernels. None of them makes the host wait."""

from engines.ops.kernels.audio import attend_to_audio
from engines.ops.kernels.conformer import attend_by_distance, convolve_clips
from engines.ops.kernels.fp8 import fp8_linear
from engines.ops.kernels.int8 import int8_linear, to_int8
from engines.ops.kernels.lanes import open_lanes
from engines.ops.kernels.levels import round_audio
from engines.ops.kernels.norm import add_norm
from engines.ops.kernels.past import attend_to_past
from engines.ops.kernels.products import linear, project_heads
from engines.ops.kernels.projected import attend_to_projected
from engines.ops.kernels.subsampling import halve

__all__ = [
    "add_norm",
    "attend_by_distance",
    "attend_to_audio",
    "attend_to_past",
    "attend_to_projected",
    "convolve_clips",
    "fp8_linear",
    "halve",
    "int8_linear",
    "linear",
    "open_lanes",
    "project_heads",
    "round_audio",
    "to_int8",
]
