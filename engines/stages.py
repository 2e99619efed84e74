"""The two stages that work on whole batches: feature extraction and the encoder."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from engines.device import Stream, dtype_of, mark, open_device
from engines.family import Family
from engines.health import Health
from engines.layouts import Layout, Packed
from engines.ops.threads import side_by_side
from engines.runtimes.encoders import serving_encoder
from engines.settings import Settings
from engines.timing import StageTimes


@dataclass(frozen=True)
class Output:
    """One item's share of a batch."""

    tensor: Tensor
    times: StageTimes
    computed: asyncio.Future[None]


class BatchStage[Item: np.ndarray | Tensor]:
    """Runs `compute` on batches. A bad item gets its own error instead of failing its batch mates.

    On a GPU a call returns once its batch is next in line, so the following batch is gathered while this one runs.
    All work is launched from one thread, because cuDNN keeps its plans by thread.
    """

    def __init__(
        self,
        name: str,
        compute: Callable[[Sequence[Item]], Sequence[Tensor]],
        layout: Layout,
        device: torch.device,
        blank: Item,
        batch_size: int,
    ) -> None:
        """`blank` is a full window, and `batch_size` counts those."""
        self._name, self._layout, self._full = name, layout, blank.shape[0]
        self.packs = isinstance(layout, Packed)
        self._compute, self._blank = compute, blank
        self.health = Health(name)
        self._stream = Stream(device)
        self._launcher, self._watcher = ThreadPoolExecutor(1, name), ThreadPoolExecutor(1, name)
        self._under_way: deque[float] = deque()
        self._latest: Future[None] = self._watcher.submit(lambda: None)
        self._idle_since = self._seconds_a_row = 0.0
        self.device, self.batch_size = device, batch_size
        self.place: Callable[[Sequence[Tensor]], Sequence[Tensor]] = list
        """Moves the results to where they are kept, on the stage's stream."""
        # cuFFT plans anew for each batch size, so on a GPU every size is warmed up.
        for size in range(batch_size if device.type == "cuda" else 1, 0, -1):
            self.example = self._launcher.submit(self._run, [blank] * size).result()[0][0]
        self._latest.result()

    def rows_for(self, item: Item) -> float:
        return self._layout.rows_for(item.shape[0] / self._full)

    def busy_for(self, backlog: float, patient: bool) -> float:
        """About how many seconds the next results will take, if they are worth waiting for. `backlog` is in rows.

        On a CPU that is seconds, which would hold up a stream. And unless the queue is long, the decoder would then be
        left with much to do, and most cores with nothing.
        """
        if self.device.type == "cuda":
            return sum(self._under_way.copy()) * self._seconds_a_row
        return self.batch_size * self._seconds_a_row if patient and backlog >= 2 * self.batch_size else 0

    async def __call__(self, items: Sequence[Item]) -> list[Output | Exception]:
        try:
            tensors, times, done = await asyncio.wrap_future(self._launcher.submit(self._run, items))
        except Exception as error:
            await asyncio.wrap_future(self._launcher.submit(self._probe))
            if len(items) == 1 or self.health.failure:
                return [error] * len(items)
            return [(await self([item]))[0] for item in items]
        computed = asyncio.wrap_future(done)
        return [Output(tensor, times, computed) for tensor in tensors]

    def _probe(self) -> None:
        """If a blank fails too, the fault is not an item's."""
        try:
            self._run([self._blank])[2].result()
        except Exception as error:
            self.health.failure = error

    def _run(self, items: Sequence[Item]) -> tuple[Sequence[Tensor], StageTimes, Future[None]]:
        start, times, previous = time.perf_counter(), StageTimes(), self._latest
        self._under_way.append(sum(map(self.rows_for, items)))
        self.health.busy_since = start
        try:
            with self._stream.use():
                tensors, wait = self.place(self._compute(items)), mark(self.device)
        except Exception:
            self._under_way.pop()
            self.health.busy_since = None
            raise

        def watch() -> None:
            """Keeps the items alive until the device has read them."""
            try:
                wait()
            except Exception as error:
                self.health.failure = error
                raise
            since, self._idle_since = max(start, self._idle_since), time.perf_counter()
            times.record(self._name, self._idle_since - since, len(items))
            self._seconds_a_row = (self._idle_since - since) / self._under_way.popleft()
            if self.health.busy_since == start:
                self.health.busy_since = None

        self._latest = self._watcher.submit(watch)
        previous.result()
        return tensors, times, self._latest


def _apart_in_int8[Item: np.ndarray | Tensor](
    compute: Callable[[Sequence[Item]], Sequence[Tensor]], settings: Settings
) -> Callable[[Sequence[Item]], Sequence[Tensor]]:
    """Rounding magnifies the last bit, which batch mates can change. And int8's kernels have one thread each."""
    if settings.precision != "int8":
        return compute
    return lambda items: side_by_side(lambda item: compute([item])[0], items)


def feature_stage(family: Family, settings: Settings) -> BatchStage[np.ndarray]:
    device = open_device(settings.device if settings.features.gpu else "cpu")
    extract = _apart_in_int8(family.feature_extractor(device, dtype_of(settings)), settings)
    noise = np.random.default_rng(0).standard_normal(family.window_samples, np.float32) / 100
    return BatchStage("features", extract, family.layout, device, noise, settings.features.batch_size)


def encoder_stage(family: Family, settings: Settings) -> BatchStage[Tensor]:
    def encode(features: Sequence[Tensor]) -> Sequence[Tensor]:
        return layout.encode(
            encoder, [item.to(device, non_blocking=True) if item.is_cpu else item for item in features]
        )

    device, layout, encoder = open_device(settings.device), family.layout, serving_encoder(family, settings)
    blank = torch.ones(layout.shape, dtype=dtype_of(settings))
    return BatchStage("encoder", _apart_in_int8(encode, settings), layout, device, blank, settings.encoder.batch_size)


async def unwrap(result: Output | Exception) -> Output:
    """The output, once its tensor can be read from any stream."""
    if isinstance(result, Exception):
        raise result
    if not result.computed.done():
        await asyncio.shield(result.computed)
    result.computed.result()
    return result
