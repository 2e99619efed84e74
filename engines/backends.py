"""Optional libraries. A missing one is an error that says how to install it, and never a fallback."""

import os
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from engines.errors import ConfigError
from engines.settings import Settings

_MODULES = {
    "onnxscript": (("onnxscript",), "onnx"),
    "tensorrt": (("tensorrt", "tensorrt_rtx", "tensorrt_rtx_bindings"), "tensorrt"),
    "tensorrt_llm": (("tensorrt_llm",), "tensorrt-llm"),
    "mpi4py": (("mpi4py",), "parallel"),
}


def require(library: str, needed_by: str) -> str:
    """The name under which the library is installed. Imports nothing, so it is quick."""
    names, extra = _MODULES[library]
    if not (name := next(filter(find_spec, names), None)):
        raise ConfigError(
            f"{needed_by} needs {library}, which is not installed. In the project's folder: pip install '.[{extra}]'"
        )
    return name


def require_all(settings: Settings) -> None:
    if settings.encoder_backend == "tensorrt":
        require("tensorrt", "encoder_backend: tensorrt")
        require("onnxscript", "encoder_backend: tensorrt")
    if settings.decoder_backend == "tensorrt_llm":
        require("tensorrt_llm", "decoder_backend: tensorrt_llm")
    if settings.uses_ranks:
        require("mpi4py", f"tensor_parallel: {settings.tensor_parallel}")


def tensorrt() -> ModuleType:
    """TensorRT, or else TensorRT-RTX."""
    return import_module(require("tensorrt", "encoder_backend: tensorrt"))


def onnxruntime() -> ModuleType:
    """ONNX Runtime, which would otherwise report to Microsoft from the moment it is imported."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return import_module("onnxruntime")
