"""Speech detection on live streams. A call costs far more than a frame does, so the streams share their calls."""

import asyncio
from collections.abc import AsyncIterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from engines.audio import BLOCK
from engines.audio.silero import State
from engines.audio.speech import CONTEXT, FRAME, LEVEL_FRAMES, is_talking, level_gain, network
from engines.futures import settle

_BLOCK_FRAMES = BLOCK // FRAME
_REST = 0.02
"""Seconds between two calls, in which the next one's frames gather."""

type Scores = tuple[np.ndarray, State]


class Detector:
    def __init__(self) -> None:
        self._network = network()
        self._waiting: list[tuple[np.ndarray, State, asyncio.Future[Scores]]] = []
        self._worker: asyncio.Task[None] | None = None

    async def __call__(self, frames: np.ndarray, state: State) -> Scores:
        future: asyncio.Future[Scores] = asyncio.get_running_loop().create_future()
        self._waiting.append((frames, state, future))
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await future

    async def _work(self) -> None:
        while self._waiting:
            (frames, states, futures), self._waiting = zip(*self._waiting, strict=True), []
            try:
                results = await asyncio.to_thread(self._score, frames, states)
            except Exception as error:
                settle([(future, error) for future in futures])
            else:
                settle(list(zip(futures, results, strict=True)))
            await asyncio.sleep(_REST)

    def _score(self, frames: Sequence[np.ndarray], states: Sequence[State]) -> list[Scores]:
        encoded = self._network.encode(np.concatenate(frames))
        return self._network.score(np.split(encoded, np.cumsum(list(map(len, frames[:-1])), dtype=int)), states)


class Listener:
    """One stream's frames and their probabilities of speech, which do not depend on how the stream was cut up."""

    def __init__(self, detector: Detector) -> None:
        self._detector = detector
        self._samples = np.zeros(CONTEXT, np.float32)
        self._peaks = np.zeros(LEVEL_FRAMES, np.float32)
        self._block: list[float] = []
        self._state: State = None

    async def __call__(self, samples: np.ndarray) -> AsyncIterator[tuple[np.ndarray, float]]:
        self._samples = np.concatenate([self._samples, samples])
        while count := min((len(self._samples) - CONTEXT) // FRAME, _BLOCK_FRAMES - len(self._block)):
            frames = sliding_window_view(self._samples, CONTEXT + FRAME)[: count * FRAME : FRAME].copy()
            self._samples = self._samples[count * FRAME :]
            peaks = np.concatenate([self._peaks, np.abs(frames).max(1)])
            self._peaks, gains = peaks[count:], level_gain(sliding_window_view(peaks, LEVEL_FRAMES + 1).max(1))
            probabilities, self._state = await self._detector(frames * gains[:, None], self._state)
            self._block += probabilities.tolist()
            for frame in zip(frames[:, CONTEXT:], self._block[-count:], strict=True):
                yield frame
            if len(self._block) == _BLOCK_FRAMES:
                self._state, self._block = None if is_talking(np.array(self._block)) else self._state, []

    def take_rest(self) -> np.ndarray:
        """The samples that do not fill a frame."""
        rest, self._samples = self._samples[CONTEXT:], self._samples[-CONTEXT:]
        return rest
