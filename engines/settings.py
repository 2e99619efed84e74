"""The service's settings. Anything left out, or set to `auto`, is chosen for the machine."""

from collections.abc import Mapping
from contextlib import suppress
from math import ceil
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from engines.errors import ConfigError
from engines.machine import Gpu
from engines.options import MAX_BEAM_SIZE

_ACCURATE_IN = {
    "int8": ("openai/whisper-base", "openai/whisper-large-v3-turbo", "nvidia/parakeet-tdt-0.6b-v3"),
    "fp8": ("openai/whisper-large-v3-turbo",),
}
"""The models that have passed `benchmarks.accuracy` in an 8-bit precision, and so get it by default."""

_TARGET_BATCHES = {"features": 2, "encoder": 3, "decoder": 1}
"""The backlog, in batches, past which a stage needs another replica."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Scaling(Section):
    gpu: float = Field(0, ge=0, le=1)
    min_replicas: int = Field(1, ge=0)
    max_replicas: int = Field(1, ge=1)
    target_ongoing_requests: float = Field(gt=0)
    upscale_delay_s: float = Field(10, ge=0)
    downscale_delay_s: float = Field(300, ge=0)

    @model_validator(mode="after")
    def _bounds_are_ordered(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError(f"min_replicas ({self.min_replicas}) is over max_replicas ({self.max_replicas})")
        return self


class Pinned(Scaling):
    resources: dict[str, float] = {}
    """Ray's custom resources, which keep a replica to the nodes that have them."""


class Batching(Scaling):
    batch_size: int = Field(ge=1)
    batch_wait_ms: float = Field(0, ge=0)


class InFlightBatching(Scaling):
    batch_size: int = Field(ge=MAX_BEAM_SIZE)


class Limits(Section):
    upload_mb: float = Field(2048, gt=0)
    audio_hours: float = Field(8, gt=0)
    windows_per_request: int = Field(ge=1)
    requests: int = Field(ge=1)
    streams: int = Field(ge=0)
    queued_mb: float = Field(3072, gt=0)
    wait_seconds: float = Field(900, gt=0)


class Settings(Section):
    model: str
    device: Literal["cpu", "cuda"]
    precision: Literal["fp32", "fp16", "bf16", "fp8", "int8"]
    encoder_backend: Literal["torch", "tensorrt"] = "torch"
    decoder_backend: Literal["torch", "tensorrt_llm"] = "torch"
    tensor_parallel: int = Field(1, ge=1)
    gpus_per_node: int | None = Field(None, ge=1)
    engine_cache: Path = Path("~/.cache/rayscribe")
    ingress: Pinned
    features: Batching
    encoder: Batching
    decoder: InFlightBatching
    limits: Limits
    benchmark_tokens: tuple[int, int] | None = None
    """For random weights only: force each window's length into this range, and never retry."""
    logical_gpus: bool = False
    """For testing placement only: reserve the `gpu` fractions although the device is the CPU."""

    @model_validator(mode="after")
    def _stages_have_their_device(self) -> Self:
        if self.precision == "int8" and self.device != "cpu":
            raise ValueError("precision int8 needs device cpu. On a GPU use fp16 or fp8")
        for name in ("encoder", "decoder"):
            if self.device == "cuda" and not getattr(self, name).gpu:
                raise ValueError(f"{name}.gpu must be above 0 when device is cuda")
            backend = getattr(self, f"{name}_backend")
            if backend != "torch" and (self.device != "cuda" or self.precision != "fp16"):
                raise ValueError(f"{name}_backend {backend} needs an NVIDIA GPU, device cuda and precision fp16")
        return self

    @property
    def uses_ranks(self) -> bool:
        """TensorRT-LLM starts MPI even for one rank, so it too runs under mpiexec."""
        return self.tensor_parallel > 1 or self.decoder_backend == "tensorrt_llm"

    def gpus_of(self, stage: Scaling) -> float:
        """What one replica reserves. Each rank of a split decoder has a GPU to itself."""
        if self.device == "cpu" and not self.logical_gpus:
            return 0
        return self.tensor_parallel if stage is self.decoder and self.tensor_parallel > 1 else stage.gpu

    @property
    def windows_in_flight(self) -> int:
        """Windows that keep one decoder replica busy: a full decoder, and batches to refill it."""
        return self.decoder.batch_size + 4 * self.encoder.batch_size

    def windows_of(self, stage: Scaling) -> int:
        """The windows that one replica may have under way: enough for its share of the later stages, up to four."""
        later = max(self.decoder.max_replicas, self.encoder.max_replicas if stage is self.features else 1)
        fed = 1 if stage is self.decoder else min(4, ceil(later / max(1, stage.min_replicas)))
        return fed * self.windows_in_flight

    @property
    def signature(self) -> str:
        """Stages can work together only if this is the same."""
        return f"{self.model} in {self.precision}"

    @classmethod
    def resolve(cls, given: Mapping[str, Any], *, gpu: Gpu | None, cpus: int, share: float = 1) -> Self:
        """Validate `given`, which may use dotted keys, over the defaults for a model with this share of the GPU."""
        on_gpu = given.get("device") == "cuda" or (gpu and given.get("device") != "cpu")
        defaults = _gpu_defaults(gpu or Gpu(), cpus, share, given) if on_gpu else _cpu_defaults(given)
        for stage, batches in _TARGET_BATCHES.items():
            defaults[stage]["target_ongoing_requests"] = 1
            with suppress(TypeError, ValueError):  # Validation names a bad value.
                size = int(merged(defaults, given)[stage]["batch_size"])
                defaults[stage]["target_ongoing_requests"] = max(1, batches * size)
        try:
            return cls.model_validate(merged(defaults, given))
        except ValidationError as error:
            raise ConfigError("; ".join(map(_explain, error.errors()))) from None


def _cpu_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {
        "model": "openai/whisper-base",
        "device": "cpu",
        "precision": "fp32",
        "ingress": {"target_ongoing_requests": 64},
        "features": {"batch_size": 8},
        "encoder": {"batch_size": 4},
        "decoder": {"batch_size": 16},
        "limits": {"windows_per_request": 16, "requests": 128, "streams": 8},
    }
    if merged(defaults, given)["model"] in _ACCURATE_IN["int8"]:
        defaults["precision"] = "int8"
    return defaults


def _gpu_defaults(gpu: Gpu, cpus: int, share: float, given: Mapping[str, Any]) -> dict[str, Any]:
    # HTTP, audio decoding and speech detection run on CPUs, and one process of each cannot feed a GPU.
    ingresses, readers = max(1, min(cpus // 5, 3)), max(1, min(cpus // 4, 4))
    # A small GPU has no room for a CUDA context for each Features replica, and is too slow to need one.
    large = gpu.gigabytes * share > 32
    defaults: dict[str, Any] = {
        "model": "openai/whisper-large-v3-turbo",
        "device": "cuda",
        "precision": "fp16",
        "ingress": {"target_ongoing_requests": 256, "min_replicas": ingresses, "max_replicas": ingresses},
        "features": {
            "gpu": 0.02 if large else 0,
            "batch_size": 16,
            "min_replicas": max(1, int(readers * share)),
            "max_replicas": readers,
        },
        "encoder": {"gpu": 0.3, "batch_size": 16 if large else 8},
        "decoder": {"gpu": 0.6, "batch_size": 384 if large else 64},
        "limits": {"windows_per_request": 128, "requests": 1024, "streams": 128},
    }
    for stage in ("features", "encoder", "decoder"):
        defaults[stage]["gpu"] = int(round(defaults[stage]["gpu"] * share * 1e4, 2)) / 1e4  # Ray's unit.
    asked = merged(defaults, given)
    on_torch = asked.get("encoder_backend", "torch") == asked.get("decoder_backend", "torch") == "torch"
    if gpu.gains_by_fp8 and on_torch and asked["model"] in _ACCURATE_IN["fp8"]:
        defaults["precision"] = "fp8"
    for stage in ("ingress", "features"):
        with suppress(TypeError, ValueError):  # Validation names a bad value.
            defaults[stage]["min_replicas"] = min(defaults[stage]["min_replicas"], int(asked[stage]["max_replicas"]))
    return defaults


def merged(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` over `defaults`, with dotted keys nested and `auto` left out."""
    result = dict(defaults)
    for key, value in given.items():
        key, _, inner = str(key).partition(".")
        if inner:
            value = {inner: value}
        if isinstance(value, Mapping):
            result[key] = merged(result[key] if isinstance(result.get(key), Mapping) else {}, value)
        elif value != "auto" or key not in result.keys() | _SETTING_NAMES:
            result[key] = value
    return result


_SETTING_NAMES = {name for section in (Settings, Batching, Limits) for name in section.model_fields}


def _explain(error: Mapping[str, Any]) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        return f"unknown setting '{key}'"
    if error["type"] == "value_error":
        return f"{key or 'settings'}: {error['ctx']['error']}"
    return f"{key}: {error['msg']}, not {error['input']!r}"
