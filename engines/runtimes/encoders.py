"""A family's encoder on each backend."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from engines import clip
from engines.backends import require
from engines.cache import EngineCache, platform
from engines.device import dtype_of, open_device
from engines.errors import ConfigError
from engines.family import Family
from engines.layouts import Encode
from engines.machine import FP8_CAPABILITY
from engines.ops.fp8 import FP8
from engines.ops.int8 import round_to_int8
from engines.ops.linear import pack_linears
from engines.runtimes import tensorrt
from engines.runtimes.differences import Difference, difference
from engines.runtimes.graphed import graphed, in_parts
from engines.runtimes.onnx import OnnxGraph, Profile, export
from engines.runtimes.taps import OUTPUT, Tapped, tensor_shapes
from engines.settings import Settings

Backend = Literal["torch", "onnx", "tensorrt"]
type Runner = Callable[[Tensor], dict[str, Tensor]]

START_UP_TOLERANCE = 0.05
"""The relative error of the encoder's output past which TensorRT refuses to serve."""
_CPU = torch.device("cpu")


def torch_encoder(family: Family, settings: Settings) -> nn.Module:
    module = family.encoder(open_device(settings.device), dtype_of(settings))
    if settings.precision == "fp8":
        if settings.device == "cuda" and torch.cuda.get_device_capability() < FP8_CAPABILITY:
            raise ConfigError(f"precision: the {torch.cuda.get_device_name()} has no fp8. Use fp16.")
        family.round_to_fp8(module)
    if settings.precision == "int8":
        round_to_int8(module)
    return module


def serving_encoder(family: Family, settings: Settings) -> Encode:
    if settings.encoder_backend == "torch":
        module = torch_encoder(family, settings)
        pack_linears(module, rows=1024)
        if settings.device == "cuda":
            return graphed(module, settings.encoder.batch_size, family.layout.shape)
        return module
    run = runner(family, settings, settings.encoder_backend, [OUTPUT])
    check(family, settings, run)
    return partial(in_parts, lambda features: run(features)[OUTPUT], settings.encoder.batch_size)


def check(family: Family, settings: Settings, run: Runner) -> None:
    (found,) = compare(family, settings, run, [OUTPUT], clip.samples())
    if not found.within(START_UP_TOLERANCE):
        raise ConfigError(
            f"encoder_backend: {settings.encoder_backend} differs from fp32 torch on the built-in clip by "
            f"{found.relative_error:.3g}, and the limit is {START_UP_TOLERANCE}. `rayscribe compare` shows where."
        )


def compare(
    family: Family, settings: Settings, run: Runner, names: Sequence[str], samples: np.ndarray
) -> list[Difference]:
    """Each named tensor from `run` against fp32 torch, on the first window of `samples`.

    FP8 tensors are left out, since they hold their values times a gain.
    """
    device = open_device(settings.device)
    with torch.no_grad():
        extract = family.feature_extractor(device, torch.float32)
        features = family.layout.batch(extract([samples[: family.window_samples]]))
        results = run(features.to(dtype_of(settings)))
        expected = Tapped(family.encoder(device, torch.float32), names)(features)
    truths = dict(zip(names, expected, strict=True))
    differences = [difference(name, results[name], truths[name]) for name in names if results[name].dtype != FP8]
    torch.cuda.empty_cache()
    return differences


def markable(family: Family) -> dict[str, tuple[int, ...]]:
    meta = torch.device("meta")
    return tensor_shapes(family.encoder(meta, torch.float32), torch.empty(1, *family.layout.shape, device=meta))


def runner(family: Family, settings: Settings, backend: Backend, names: Sequence[str]) -> Runner:
    if backend == "tensorrt":
        return tensorrt.Engine(tensorrt_engine(family, settings, names))
    if backend == "onnx":
        with TemporaryDirectory() as folder:
            return OnnxGraph(_exported(family, settings, names, Path(folder)))
    module = Tapped(torch_encoder(family, settings), names)
    return lambda features: dict(zip(names, module(features), strict=True))


def tensorrt_engine(family: Family, settings: Settings, names: Sequence[str] = (OUTPUT,)) -> Path:
    """From the cache, or built into it."""
    cache, built_on, profile = (
        EngineCache(settings.engine_cache),
        platform(tensorrt.library()),
        _profile(family, settings),
    )

    def build(folder: Path) -> None:
        with TemporaryDirectory() as scratch, cache.timings(built_on) as timings:
            tensorrt.build(
                _exported(family, settings, names, Path(scratch)), profile, folder / "encoder.engine", *timings
            )

    key = {"weights": family.weights_digest, "precision": settings.precision, "outputs": list(names)}
    return cache.get("encoder", key | asdict(profile) | built_on, build) / "encoder.engine"


def _profile(family: Family, settings: Settings) -> Profile:
    """All that is ever served, so that no request causes a build."""
    return Profile((1, *family.layout.shape), (settings.encoder.batch_size, *family.layout.shape))


def _exported(family: Family, settings: Settings, names: Sequence[str], folder: Path) -> Path:
    require("onnxscript", "Exporting the encoder")
    if settings.precision not in ("fp16", "fp32"):
        raise ConfigError(f"precision: the ONNX graph is fp16 or fp32, not {settings.precision}")
    path = folder / "encoder.onnx"
    export(family.encoder(_CPU, dtype_of(settings)), _profile(family, settings), names, path)
    return path
