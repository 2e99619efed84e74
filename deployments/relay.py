"""What Features and Encoder have in common: compute in batches, then call the next deployment."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Generic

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
        stage.split = self._outbox.place
        self._following = Hop(following)
        self._idle = asyncio.Event()
        self._idle.set()
        batched: Any = self._batched
        batched.set_max_batch_size(batching.batch_size)
        batched.set_batch_wait_timeout_s(batching.batch_wait_ms / 1000)
        self._compute: Callable[[Item], Awaitable[Output | Exception]] = batched

    @serve.batch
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
