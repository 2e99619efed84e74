"""Moving small tensors to and from a device without making the host wait."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engines.errors import ConfigError
from engines.settings import Settings

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def dtype_of(settings: Settings) -> torch.dtype:
    """The type of the tensors. An 8-bit precision is for matrix products only, and the rest is the device's usual."""
    return _DTYPES.get(settings.precision, torch.float16 if settings.device == "cuda" else torch.float32)


def open_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise ConfigError("device: cuda was asked for, but torch sees no GPU. Set device to cpu or auto.")
    return torch.device(name)


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    return staged(values, device, dtype).to(device, non_blocking=True)


def staged(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """On the host, where the device can fetch it."""
    host = torch.from_numpy(np.asarray(values)).to(dtype)
    return host.pin_memory() if device.type == "cuda" else host


def mark(device: torch.device) -> Callable[[], None]:
    """A function that waits for the work queued so far. It sleeps instead of spinning."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event(blocking=True)
    event.record()
    return event.synchronize


class Download:
    """A copy to the host of the tensors as they are at this point in the stream."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self._wait = mark(tensors[0].device)

    def wait(self) -> list[np.ndarray]:
        self._wait()
        return [copy.numpy() for copy in self._copies]


class GraphPool:
    """CUDA graphs that share their memory, so a result is valid until the next of them runs."""

    def __init__(self) -> None:
        # cuBLAS has a workspace for each stream, and the graphs of two pools may run at once.
        self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture[Result](self, function: Callable[[Tensor], Result], example: Tensor) -> Callable[[Tensor], Result]:
        def replay(_weights_owner: object, tensor: Tensor) -> Result:
            """A graph holds only addresses, so the function must live as long as it does."""
            example.copy_(tensor, non_blocking=True)
            graph.replay()
            return output

        function(example)  # Compiles kernels, which a capture may not do.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
            output = function(example)
        return partial(replay, function)


class Stream:
    """A stage's own queue of GPU work, so that stages in one process overlap."""

    def __init__(self, device: torch.device, urgent: bool = False) -> None:
        self._stream = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(priority=-int(urgent))
            self._stream.wait_stream(torch.cuda.current_stream())

    @contextmanager
    def use(self) -> Iterator[None]:
        with torch.no_grad(), torch.cuda.stream(self._stream):
            yield


class Stopwatch:
    """Times two stretches of work where the work runs, be it inside a CUDA graph."""

    def __init__(self, device: torch.device) -> None:
        self._times = [0.0] * 3
        self._events = [torch.cuda.Event(enable_timing=True, external=True) for _ in range(3 * (device.type == "cuda"))]

    def lap(self, number: int) -> None:
        """0 comes before the first stretch, 1 between the two, and 2 after the second."""
        if self._events:
            self._events[number].record()
        else:
            self._times[number] = time.perf_counter()

    def shares(self) -> tuple[float, float]:
        """Each stretch's share of their time, once they have run."""
        start, middle, end = [self._events[0].elapsed_time(event) for event in self._events] or self._times
        return (middle - start) / (end - start), (end - middle) / (end - start)
