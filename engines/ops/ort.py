"""Small ONNX graphs as CPU kernels."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from engines.backends import onnxruntime

_HEADER = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'


class Kernel:
    """A graph in ONNX's text syntax. It runs on the calling thread, without the GIL.

    A matrix that is given as a constant is packed once, and not at each call.
    """

    def __init__(self, graph: str, **constants: Any) -> None:
        onnx = import_module("onnx")
        model = onnx.parser.parse_model(_HEADER + graph)
        for declared in [each for each in model.graph.input if each.name in constants]:
            model.graph.input.remove(declared)
        for name, value in constants.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        self._session = onnxruntime().InferenceSession(model.SerializeToString(), _options(), ["CPUExecutionProvider"])
        self._session._model_bytes = None  # A second copy of the weights, kept only for a change of provider.

    def __call__(self, **inputs: np.ndarray) -> np.ndarray:
        return self.outputs(**inputs)[0]

    def outputs(self, **inputs: np.ndarray) -> list[np.ndarray]:
        return self._session.run(None, inputs)


@cache
def _options() -> Any:
    """There are hundreds of kernels, so none has threads or working memory of its own."""
    ort = onnxruntime()
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))
    options = ort.SessionOptions()
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.intra_op_num_threads, options.enable_mem_pattern = 1, False
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options
