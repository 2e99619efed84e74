"""The two stages that work on whole batches: feature extraction and the encoder."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from engines.device import Stream, dtype_of, open_device, wait_for
from engines.family import Family
from engines.runtimes.encoders import serving_encoder
from engines.settings import Settings
from engines.timing import StageTimes

Item = TypeVar("Item")


@dataclass(frozen=True)
class Output:
    """One item's share of a batch. The tensor is ready to be read from any stream."""

    tensor: Tensor
    times: StageTimes


class BatchStage(Generic[Item]):
    """Runs `compute` on batches. A bad item gets its own error instead of failing its batch mates.

    All work is done on one thread, because cuDNN keeps its plans by thread.
    """

    def __init__(
        self, name: str, compute: Callable[[Sequence[Item]], Tensor], device: torch.device, blank: Item, batch_size: int
    ) -> None:
        self._name = name
        self._compute = compute
        self._stream = Stream(device)
        self._thread = ThreadPoolExecutor(1, name)
        self.device, self.batch_size = device, batch_size
        # cuDNN and cuFFT plan anew for each batch size, so on a GPU every size is warmed up.
        for size in range(batch_size if device.type == "cuda" else 1, 0, -1):
            outputs = self._thread.submit(self._run, [blank] * size).result()
        self.example = outputs[0].tensor

    async def __call__(self, items: Sequence[Item]) -> list[Output | Exception]:
        try:
            return list(await asyncio.wrap_future(self._thread.submit(self._run, items)))
        except Exception as error:
            return [error] if len(items) == 1 else [(await self([item]))[0] for item in items]

    def _run(self, items: Sequence[Item]) -> list[Output]:
        start = time.perf_counter()
        with self._stream.use():
            batch = self._compute(items)
            wait_for(self.device)
        times = StageTimes()
        times.record(self._name, time.perf_counter() - start, len(items))
        return [Output(tensor, times) for tensor in batch]


def feature_stage(family: Family, settings: Settings) -> BatchStage[np.ndarray]:
    device = open_device(settings.device if settings.features.gpu else "cpu")
    extract, dtype = family.feature_extractor(device), dtype_of(settings)
    silence = np.zeros(family.window_samples, np.float32)
    return BatchStage("features", lambda clips: extract(clips).to(dtype), device, silence, settings.features.batch_size)


def encoder_stage(family: Family, settings: Settings) -> BatchStage[Tensor]:
    device, dtype = open_device(settings.device), dtype_of(settings)
    encoder = serving_encoder(family, settings)

    def encode(features: Sequence[Tensor]) -> Tensor:
        return encoder(torch.stack([item.to(device, non_blocking=True) for item in features]))

    blank = torch.zeros(family.feature_shape, dtype=dtype)
    return BatchStage("encoder", encode, device, blank, settings.encoder.batch_size)


def unwrap(result: Output | Exception) -> Output:
    if isinstance(result, Exception):
        raise result
    return result
