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
        self._watches: dict[ReplicaID, asyncio.Task[None]] = {}

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request:
            pending_request.routing_context.should_backoff = True
        if len(candidate_replicas) == 1:
            return [candidate_replicas]
        costs, unheard = {}, []
        for replica in candidate_replicas:
            if (calls := self.replica_queue_len_cache.get(replica.replica_id)) is None:
                unheard.append(replica)
            elif calls < replica.max_ongoing_requests:
                costs[replica] = calls + self._margin * self._distance(replica)
        best, nearest = min(costs, key=costs.__getitem__, default=None), min(unheard, key=self._distance, default=None)
        if not best or (nearest and self._distance(nearest) < self._distance(best)):
            return [[nearest] if nearest else [], candidate_replicas]
        # Given one that it knows to have room, Serve takes that, and asks the others in the background.
        return [[best, *unheard], candidate_replicas]

    def _distance(self, replica: RunningReplica) -> int:
        return 2 if replica.node_id != self._node else int(replica.routing_stats.get("gpu") != self._gpu)

    def on_send_request(self, replica_id: ReplicaID) -> None:
        """Called in the task that waits for the replica to accept."""
        super().on_send_request(replica_id)
        self._track(replica_id, asyncio.current_task())

    async def _choose_replica_for_request(
        self, pending_request: PendingRequest, *, is_retry: bool = False
    ) -> RunningReplica:
        """A task that was turned away, or found its replica dead, no longer depends on it."""
        for calls in self._calls.values() if is_retry else ():
            calls.discard(asyncio.current_task())
        return await super()._choose_replica_for_request(pending_request, is_retry=is_retry)

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        self._track(replica_id, result)

    def _track(self, replica_id: ReplicaID, call: Any) -> None:
        if (calls := self._calls.get(replica_id)) is not None:
            calls.add(call)
            call.add_done_callback(lambda _: calls.discard(call))

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        before = dict(self.curr_replicas)
        super().update_replicas(replicas)
        for replica_id in self.curr_replicas:
            self._calls.setdefault(replica_id, set())
        for gone in self._calls.keys() - self.curr_replicas.keys() - self._watches.keys():
            self._watches[gone] = asyncio.create_task(self._watch(gone, before.get(gone)))

    async def _watch(self, gone: ReplicaID, replica: RunningReplica | None) -> None:
        """A replica that drains ends its calls. A frozen one, or one whose node lost power, closes no connection."""
        with suppress(RayError, TimeoutError):
            while replica and self._calls[gone] and gone not in self.curr_replicas:
                await asyncio.wait_for(replica.get_queue_len(deadline_s=_SILENT_SECONDS), _SILENT_SECONDS)
                await asyncio.sleep(1)
        del self._watches[gone]
        if gone not in self.curr_replicas:
            for call in list(self._calls.pop(gone)):
                call.cancel()
