"""Prints what `rayscribe compare` finds."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from engines import clip
from engines.embedded import local_settings
from engines.families import open_family
from engines.runtimes import encoders
from engines.runtimes.differences import Difference
from engines.runtimes.taps import select
from engines.settings import Settings


def list_tensors(settings: Settings) -> None:
    for name, shape in encoders.markable(open_family(settings)).items():
        print(f"{name:45} {shape}")


def run(
    settings: Settings,
    file: Path | None,
    backends: Sequence[Any],
    precisions: Sequence[str],
    patterns: Sequence[str],
    tolerance: float,
) -> bool:
    """Whether every backend is within the tolerance in every precision."""
    family, samples = open_family(settings), clip.samples(file.read_bytes() if file else None)
    names = select(list(encoders.markable(family)), patterns)
    verdicts = []
    # Eight bits have no ONNX graph, and move tensors by more than a tolerance that is meant for backends.
    precisions = precisions or [{"int8": "fp32", "fp8": "fp16"}.get(settings.precision, settings.precision)]
    on_torch = {"encoder_backend": "torch", "decoder_backend": "torch"}  # `runner` is told the backend.
    for backend, precision in product(backends or [settings.encoder_backend], precisions):
        variant = local_settings(settings.model_dump() | on_torch | {"precision": str(precision)})
        runner = encoders.runner(family, variant, backend, names)
        print(f"{backend} {precision} against torch fp32")
        verdicts.append(_report(encoders.compare(family, variant, runner, names, samples), tolerance))
    return all(verdicts)


def _report(differences: Sequence[Difference], tolerance: float) -> bool:
    width = max(len(each.name) for each in differences)
    print(f"{'tensor':{width}}  relative error  largest error  largest value")
    for each in differences:
        figures = f"{each.relative_error:14.2e}  {each.largest_error:13.2e}  {each.largest_value:13.4g}"
        faults = f"  {each.nans} NaN" * bool(each.nans) + f"  {each.overflows} overflow" * bool(each.overflows)
        print(f"{each.name:{width}}  {figures}{faults}")
    first = next((each.name for each in differences if not each.within(tolerance)), None)
    print(f"First past {tolerance:g}: {first}\n" if first else f"All within {tolerance:g}.\n")
    return first is None
