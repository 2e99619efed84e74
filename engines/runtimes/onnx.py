"""The ONNX graph of an encoder, exported from its torch module, and ONNX Runtime to run it."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from engines.backends import onnxruntime
from engines.runtimes.taps import Tapped

INPUT = "features"


@dataclass(frozen=True)
class Profile:
    """Every input shape between these two, dimension by dimension."""

    smallest: tuple[int, ...]
    largest: tuple[int, ...]


def export(module: nn.Module, profile: Profile, outputs: Sequence[str], path: Path) -> None:
    """`module` is on the CPU. Its precision becomes the graph's types."""
    varying = [axis for axis, size in enumerate(profile.largest) if size != profile.smallest[axis]]
    example = torch.zeros(profile.largest, dtype=next(module.parameters()).dtype)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Tapped(module, outputs).eval(),
            (example,),
            path,
            input_names=[INPUT],
            output_names=list(outputs),
            dynamic_shapes=(dict.fromkeys(varying, torch.export.Dim.DYNAMIC),),
            opset_version=18,
            dynamo=True,
            verbose=False,
        )


class OnnxGraph:
    def __init__(self, path: Path) -> None:
        self._session = onnxruntime().InferenceSession(path, providers=["CPUExecutionProvider"])
        self._names = [output.name for output in self._session.get_outputs()]

    def __call__(self, features: Tensor) -> dict[str, Tensor]:
        arrays = self._session.run(self._names, {INPUT: features.cpu().numpy()})
        return dict(zip(self._names, map(torch.from_numpy, arrays), strict=True))
