"""What Features and Encoder have in common: compute in batches, then call the next deployment."""

import asyncio
from math import ceil
from typing import Generic

from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.hops import Hop
from engines.handoff import Outbox
from engines.options import Job
from engines.settings import Batching
from engines.stages import BatchStage, Item, Output, unwrap
from engines.transcript import Decoded


class Relay(Generic[Item]):
    def __init__(self, stage: BatchStage[Item], batching: Batching, slots: int, following: DeploymentHandle) -> None:
        self._stage = stage
        self._outbox = Outbox(stage.example, slots, batching.gpu)
        stage.place = self._outbox.place
        self._following = Hop(following)
        self._idle = asyncio.Event()
        self._idle.set()
        # Serve sends the item that overfills a weighed batch to the back of the queue, so windows are only counted.
        weigh = (lambda items: ceil(sum(map(stage.rows_for, items)))) if stage.packs else None

        @serve.batch(
            max_batch_size=batching.batch_size, batch_wait_timeout_s=batching.batch_wait_ms / 1000, batch_size_fn=weigh
        )
        async def compute(items: list[Item]) -> list[Output | Exception]:
            return await self._batched(items)

        self._compute = compute

    async def _batched(self, items: list[Item]) -> list[Output | Exception]:
        self._idle.clear()
        try:
            return await self._stage(items)
        finally:
            self._idle.set()

    async def __call__(self, item: Item, job: Job) -> Decoded:
        # Before Ray 2.61, serve.batch closes a batch while the last one runs, which makes batches of one.
        await self._idle.wait()
        output = await unwrap(await self._compute(item))
        decoded: Decoded = await self._outbox.send(
            output.tensor, lambda parcel: self._following.remote(parcel.nbytes, parcel, job, self._stage.busy_for)
        )
        decoded.times.add(output.times)
        return decoded
