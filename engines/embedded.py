"""The three stages in one process, with no Ray: for the command line, tests and benchmarks."""

import asyncio
import gc
import os
from collections.abc import Mapping
from itertools import accumulate, takewhile
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from engines.families import open_family
from engines.lineup import Lineup
from engines.machine import local_gpu
from engines.options import Job
from engines.pipeline import Pipeline
from engines.queues import Backlog
from engines.settings import Settings
from engines.stages import BatchStage, Output, encoder_stage, feature_stage, unwrap
from engines.transcript import Decoded


def local_lineup(given: Mapping[str, Any]) -> Lineup:
    return Lineup.resolve(given, gpu=local_gpu() if torch.cuda.is_available() else None, cpus=os.cpu_count() or 1)


def local_settings(given: Mapping[str, Any]) -> Settings:
    return local_lineup(given).default


class Batcher[Item: np.ndarray | Tensor]:
    """Stands in for `serve.batch`: what arrives during one batch makes up the next."""

    def __init__(self, stage: BatchStage[Item]) -> None:
        self._stage, self._backlog = stage, Backlog()
        self._waiting: list[tuple[Item, asyncio.Future[Output | Exception]]] = []
        self._worker: asyncio.Task[None] | None = None

    async def __call__(self, item: Item) -> Output:
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((item, future))
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        with self._backlog.holding(self._stage.rows_for(item)):
            return await unwrap(await future)

    def busy_for(self, job: Job) -> float:
        return self._stage.busy_for(self._backlog.size, job.options.patient)

    async def _work(self) -> None:
        while waiting := [(item, future) for item, future in self._waiting if not future.done()]:
            rows = accumulate(self._stage.rows_for(item) for item, _ in waiting)
            count = sum(1 for _ in takewhile(lambda total: total <= self._stage.batch_size, rows))
            batch, self._waiting = waiting[:count], waiting[count:]
            results = await self._stage([item for item, _ in batch])
            for (_, future), result in zip(batch, results, strict=True):
                if not future.done():
                    future.set_result(result)


class Embedded(Pipeline):
    def __init__(self, settings: Settings) -> None:
        self.settings, family = settings, open_family(settings)
        self.abilities = family.abilities
        # First, so that the reader's workers start while the model loads.
        super().__init__(family, settings, self.run_stages)
        if settings.device == "cuda":
            torch.set_num_threads(1)  # The other cores are the reader's.
        self._features = Batcher(feature_stage(family, settings))
        self._encoder = Batcher(encoder_stage(family, settings))
        self._decoder = family.decoder()
        self._thresholds = gc.get_threshold()
        if settings.device == "cuda":  # As Serve does. Or collecting garbage takes a third of the time.
            gc.freeze()
            gc.set_threshold(20_000)

    async def run_stages(self, samples: np.ndarray, job: Job) -> Decoded:
        features = await self._features(samples)
        states = await self._encoder(features.tensor)
        decoded = await self._decoder(states.tensor, job, self._encoder.busy_for(job))
        decoded.times.add(features.times)
        decoded.times.add(states.times)
        return decoded

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._decoder.close()
        self._reader.close()
        gc.unfreeze()
        gc.set_threshold(*self._thresholds)
