"""What Features and Encoder have in common: compute in batches, then call the next deployment."""

import asyncio
from collections.abc import Awaitable
from math import ceil
from typing import Any

import numpy as np
from ray import serve
from torch import Tensor

from deployments import metrics
from deployments.hops import Hop
from engines.handoff import Outbox, Parcel
from engines.options import Job
from engines.queues import Backlog
from engines.settings import Batching, Settings
from engines.stages import BatchStage, Output, unwrap
from engines.transcript import Decoded

_CROWD, _CROWD_WAIT = 4, 0.015
"""With so many windows under way, a GPU's encoder gives a batch this long to fill. One window costs it a fifth more
than one of four, and that time is the decoder's."""


class Relay[Item: np.ndarray | Tensor]:
    def __init__(
        self, name: str, settings: Settings, stage: BatchStage[Item], backlog: Backlog, following: Hop
    ) -> None:
        batching: Batching = getattr(settings, name)
        self._stage, self._backlog, self._following, self._signature = stage, backlog, following, settings.signature
        self._outbox = outbox = Outbox(stage.example, settings.windows_of(batching), batching.gpu)
        stage.place = outbox.place
        metrics.watch_cache(settings.model, name, "handoff", lambda: outbox.used, outbox.slots)
        self._wait = batching.batch_wait_ms / 1000
        self._crowd_wait = (
            max(self._wait, _CROWD_WAIT) if (name, settings.device) == ("encoder", "cuda") else self._wait
        )
        self._idle = asyncio.Event()
        self._idle.set()
        # Serve sends the item that overfills a weighed batch to the back of the queue, so windows are only counted.
        weigh = (lambda items: ceil(sum(map(stage.rows_for, items)))) if stage.packs else None

        @serve.batch(max_batch_size=batching.batch_size, batch_wait_timeout_s=self._wait, batch_size_fn=weigh)
        async def compute(items: list[Item]) -> list[Output | Exception]:
            return await self._batched(items)

        self._compute: Any = compute

    async def _batched(self, items: list[Item]) -> list[Output | Exception]:
        self._idle.clear()
        try:
            return await self._stage(items)
        finally:
            self._idle.set()

    async def __call__(self, item: Item, job: Job) -> Decoded:
        def call(parcel: Parcel) -> Awaitable[Decoded | None]:
            busy_for = self._stage.busy_for(self._backlog.size, job.options.patient)
            return self._following.call(parcel.nbytes, self._signature, parcel, job, busy_for)

        with self._backlog.holding(self._stage.rows_for(item)):
            # Before Ray 2.61, serve.batch closes a batch while the last one runs, which makes batches of one.
            await self._idle.wait()
            self._compute.set_batch_wait_timeout_s(self._crowd_wait if self._outbox.used >= _CROWD else self._wait)
            output = await unwrap(await self._compute(item))
        decoded = await self._outbox.send(output.tensor, call)
        decoded.times.add(output.times)
        return decoded
