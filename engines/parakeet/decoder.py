"""Greedy decoding with in-flight batching. Clips join and leave between runs of a few steps, each one CUDA graph."""

import heapq
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from engines.audio import RATE
from engines.decoding.clips import Clip
from engines.device import Download, GraphPool, Stopwatch, Stream, upload
from engines.layouts import spans
from engines.parakeet.checkpoint import Checkpoint
from engines.parakeet.encoder import MOST_STATES, STRIDE
from engines.parakeet.features import HOP
from engines.parakeet.transducer import Slots, Transducer
from engines.timing import StageTimes
from engines.transcript import Decoded, Token
from engines.words import phrases, timed_words

_STATE_SECONDS = STRIDE * HOP / RATE
_STEPS_A_RUN = {"cuda": 16, "cpu": 2}
_GRAPH_SIZES = (8, 64, 192)


class GreedyDecoder:
    def __init__(self, network: Transducer, checkpoint: Checkpoint, slots: int) -> None:
        self._device, self._spellings = network.embedding.weight.device, checkpoint.spellings
        self._spelt = np.array([bool(spelling) for spelling in self._spellings])
        self._slots = Slots(network, checkpoint.shape, slots)
        self._waiting: deque[Clip] = deque()
        self._running: dict[int, Clip] = {}
        self._free = list(range(slots))
        # For each slot. Tokens are kept in arrays, since Python could not look at each step of each clip in time.
        self._lengths, self._counts, self._batches = np.zeros((3, slots), np.int64)
        self._seconds = np.zeros((slots, 2))
        self._tokens = np.empty((slots, MOST_STATES * checkpoint.shape.max_symbols_per_step, 4), np.float32)

        self._stopwatch = Stopwatch(self._device)
        self._run = self._graphed(slots) if self._device.type == "cuda" else self._steps
        self._stream = Stream(self._device, urgent=True)

    def add(self, clip: Clip) -> None:
        self._waiting.append(clip)

    def abort(self, clip: Clip) -> None:
        if slots := [slot for slot, running in self._running.items() if running is clip]:
            self._release(slots[0])
        else:
            self._waiting.remove(clip)

    def step(self) -> list[tuple[Clip, Decoded | Exception]]:
        if not (self._running or self._waiting):
            return []
        start = time.perf_counter()
        with self._stream.use():
            self._admit()
            used = max(self._running) + 1
            (found,) = Download(self._run(used)).wait()
        self._seconds += (time.perf_counter() - start) * np.array(self._stopwatch.shares())
        np.maximum(self._batches, len(self._running), out=self._batches)

        ids, _, firsts, nexts = found = found[..., :used].transpose(1, 0, 2)
        spoken = (firsts < self._lengths[:used]) & self._spelt[ids.astype(np.int64)]
        steps, slots = spoken.nonzero()
        self._tokens[slots, self._counts[slots] + spoken.cumsum(0)[steps, slots] - 1] = found[:, steps, slots].T
        self._counts[:used] += spoken.sum(0)
        ended = np.flatnonzero((nexts[-1] >= self._lengths[:used]) & (self._lengths[:used] > 0)).tolist()
        return [(self._running[slot], self._finish(slot)) for slot in ended]

    def _admit(self) -> None:
        slots = [heapq.heappop(self._free) for _ in range(min(len(self._free), len(self._waiting)))]
        if not slots:
            return
        self._running.update((slot, self._waiting.popleft()) for slot in slots)
        states = [self._running[slot].states for slot in slots]
        self._lengths[slots] = [each.shape[0] for each in states]
        self._counts[slots] = self._batches[slots] = self._seconds[slots] = 0
        places = upload(spans(np.array(slots) * MOST_STATES, self._lengths[slots]), self._device)
        joined = torch.cat([each.to(self._device) if each.is_cpu else each for each in states])
        self._slots.admit(upload(slots, self._device), places, joined)

    def _steps(self, used: int) -> Tensor:
        """The first step is timed, to tell the joiner's share from the prediction network's."""
        rows = []
        for step in range(_STEPS_A_RUN[self._device.type]):
            lap = self._stopwatch.lap if step == 0 else lambda _: None
            lap(0)
            tokens, found = self._slots.join(used)
            lap(1)
            self._slots.predict(tokens)
            lap(2)
            rows.append(found)
        return torch.stack(rows)

    def _graphed(self, slots: int) -> Callable[[int], Tensor]:
        def run(used: int) -> Tensor:
            index = bisect_left(sizes, used)
            return graphs[index](blanks[index])

        pool, sizes = GraphPool(), [*(size for size in _GRAPH_SIZES if size < slots), slots]
        blanks = [torch.empty(size, 0, device=self._device) for size in sizes]
        graphs = [pool.capture(lambda blank: self._steps(len(blank)), blank) for blank in blanks]
        return run

    def _finish(self, slot: int) -> Decoded:
        rows = self._tokens[slot, : self._counts[slot]].T
        ids, logprobs = rows[0].astype(np.int64).tolist(), rows[1].tolist()
        tokens = list(map(Token._make, zip(ids, map(self._spellings.__getitem__, ids), logprobs, strict=True)))
        times, (joiner, prediction), batch = StageTimes(), self._seconds[slot].tolist(), int(self._batches[slot])
        times.record("decoder", prediction, batch)
        times.record("joiner", joiner, batch)
        self._release(slot)
        if not tokens:
            return Decoded([], times)
        if not tokens[0].utf8.startswith(b" "):
            tokens[0] = tokens[0]._replace(utf8=b" " + tokens[0].utf8)
        starts, ends = (rows[2:].astype(float) * _STATE_SECONDS).tolist()
        return Decoded(phrases(timed_words(tokens, starts, ends), language=""), times)

    def _release(self, slot: int) -> None:
        del self._running[slot]
        self._lengths[slot] = 0
        heapq.heappush(self._free, slot)
