"""Builds and runs TensorRT engines, with the calls that TensorRT 10.14, 11 and TensorRT-RTX share."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from engines.backends import tensorrt
from engines.errors import ConfigError
from engines.runtimes.onnx import INPUT, Profile

_DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "BOOL": torch.bool,
}


def library() -> str:
    trt = tensorrt()
    return f"{trt.__name__} {trt.__version__}"


@cache
def _logger() -> Any:
    """TensorRT keeps the first logger that it is given, for the life of the process."""
    trt = tensorrt()
    return trt.Logger(trt.Logger.WARNING)


def build(graph: Path, profile: Profile, engine: Path, timings_in: Path, timings_out: Path) -> None:
    """Writes the engine, and beside it a JSON file with its shapes and outputs as TensorRT has them."""
    trt = tensorrt()
    builder = trt.Builder(_logger())
    # From TensorRT 11 every network is strongly typed, so the graph's own types set the precision.
    strongly_typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if strongly_typed is None else 1 << int(strongly_typed))
    parser = trt.OnnxParser(network, _logger())
    if not parser.parse_from_file(str(graph)):
        problems = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise ConfigError(f"TensorRT could not read the encoder's graph: {problems}")

    config = builder.create_builder_config()
    shapes = builder.create_optimization_profile()
    shapes.set_shape(INPUT, profile.smallest, profile.largest, profile.largest)
    config.add_optimization_profile(shapes)
    config.progress_monitor = monitor = _progress_monitor()
    # TensorRT-RTX chooses its kernels when an engine is loaded, and so times none here.
    times_kernels = "rtx" not in trt.__name__
    if times_kernels:
        timings = config.create_timing_cache(timings_in.read_bytes() if timings_in.exists() else b"")
        if timings is None or not config.set_timing_cache(timings, False):
            config.set_timing_cache(timings := config.create_timing_cache(b""), False)

    plan = builder.build_serialized_network(network, config)
    del monitor
    if plan is None:
        raise ConfigError("TensorRT could not build the encoder. Its messages are above.")
    engine.write_bytes(plan)
    outputs = map(network.get_output, range(network.num_outputs))
    description = {
        "input": list(network.get_input(0).shape),
        "profile": [list(shape) for shape in shapes.get_shape(INPUT)],
        "outputs": {output.name: output.dtype.name for output in outputs},
    }
    engine.with_suffix(".json").write_text(json.dumps(description))
    if times_kernels:
        timings_out.write_bytes(config.get_timing_cache().serialize())


def _progress_monitor() -> Any:
    base = tensorrt().IProgressMonitor
    bars: dict[str, tqdm] = {}

    class Monitor(base):  # type: ignore[misc, valid-type]
        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            bars[phase_name] = tqdm(desc=phase_name, total=num_steps, leave=False, disable=None)

        def step_complete(self, phase_name: str, step: int) -> bool:
            if (bar := bars.get(phase_name)) is not None:
                bar.update(step + 1 - bar.n)
            return True

        def phase_finish(self, phase_name: str) -> None:
            if (bar := bars.pop(phase_name, None)) is not None:
                bar.close()

    return Monitor()


class Engine:
    def __init__(self, path: Path) -> None:
        trt = tensorrt()
        self._runtime = trt.Runtime(_logger())
        self._engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
        if self._engine is None:
            raise ConfigError(f"TensorRT could not load {path}. Its messages are above.")
        names = map(self._engine.get_tensor_name, range(self._engine.num_io_tensors))
        self._outputs = {
            name: _DTYPES[self._engine.get_tensor_dtype(name).name]
            for name in names
            if self._engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT
        }
        self._context: Any = None

    def __call__(self, features: Tensor) -> dict[str, Tensor]:
        """Reads and writes torch's own tensors, on torch's current stream."""
        context = self._context = self._context or self._engine.create_execution_context()
        if context is None:
            raise ConfigError("TensorRT could not run the encoder on this GPU. Its messages are above.")
        features = features.contiguous()
        if not context.set_input_shape(INPUT, tuple(features.shape)):
            raise ValueError(f"Features of shape {tuple(features.shape)} are outside the engine's profile")
        outputs = {
            name: features.new_empty(tuple(context.get_tensor_shape(name)), dtype=dtype)
            for name, dtype in self._outputs.items()
        }
        for name, tensor in {INPUT: features, **outputs}.items():
            if not context.set_tensor_address(name, tensor.data_ptr()):
                raise RuntimeError(f"TensorRT refused the address of {name}")
        if not context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise RuntimeError("TensorRT failed to run the encoder")
        return outputs
