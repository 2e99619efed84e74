"""Chooses the replica for a call, and gives up the calls to one that has stopped answering."""

import asyncio
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.serve.request_router import FIFOMixin, PendingRequest, ReplicaID, RequestRouter, RunningReplica

from deployments.placement import own_gpu

_SILENT_SECONDS = 30


class NearestFirst(FIFOMixin, RequestRouter):
    """All of a caller's calls prefer the same replicas, so they can be served in order.

    Serve would otherwise match them by request id, which the windows of one recording share.
    """

    def initialize_state(self, margin: int = 0, **_: Any) -> None:
        """A replica on another GPU must have `margin` fewer calls to be chosen, and on another node twice that."""
        self._margin, self._node, self._gpu = margin, ray.get_runtime_context().get_node_id(), own_gpu()
        self._calls: dict[ReplicaID, set[Any]] = {}
        self._watches: set[asyncio.Task[None]] = set()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request:
            pending_request.routing_context.should_backoff = True
        if len(candidate_replicas) == 1:
            return [candidate_replicas]
        costs, unknown = {}, []
        for replica in candidate_replicas:
            calls = self.replica_queue_len_cache.get(replica.replica_id)
            if calls is None or calls >= replica.max_ongoing_requests:
                unknown.append(replica)
            else:
                costs[replica] = calls + self._margin * self._distance(replica)
        # Given one that it knows to have room, Serve takes that, and asks the others in the background.
        first = [min(costs, key=costs.__getitem__), *unknown] if costs else [min(unknown, key=self._distance)]
        return [first, candidate_replicas]

    def _distance(self, replica: RunningReplica) -> int:
        return 2 if replica.node_id != self._node else int(replica.routing_stats.get("gpu") != self._gpu)

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        if (calls := self._calls.get(replica_id)) is not None:
            calls.add(result)
            result.add_done_callback(lambda _: calls.discard(result))

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        before = dict(self.curr_replicas)
        super().update_replicas(replicas)
        for gone in self._calls.keys() - self.curr_replicas.keys():
            self._watches.add(watch := asyncio.create_task(_watch(before.get(gone), self._calls.pop(gone))))
            watch.add_done_callback(self._watches.discard)
        for replica in replicas:
            self._calls.setdefault(replica.replica_id, set())


async def _watch(replica: RunningReplica | None, calls: set[Any]) -> None:
    """A replica that is draining ends its calls. A frozen one, or one whose node lost power, closes no connection."""
    with suppress(RayError, TimeoutError):
        while replica and calls:
            await asyncio.wait_for(replica.get_queue_len(deadline_s=_SILENT_SECONDS), _SILENT_SECONDS)
            await asyncio.sleep(1)
    for call in list(calls):
        call.cancel()
