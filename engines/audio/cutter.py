"""Cuts a stream of samples into windows of speech, at pauses."""

from collections.abc import Iterable, Iterator
from copy import copy
from itertools import accumulate

import numpy as np

from engines.audio import RATE
from engines.audio.speech import FRAME
from engines.audio.window import FRAME_SECONDS, LEAST_EVIDENCE, OVERLAP, Window, runs
from engines.options import Chunking

SHORTEST_PAUSE = 3
"""Frames. A cut in anything shorter may fall inside a word."""
RELEASE = 0.7
"""Speech lasts until its probability is under this much of the threshold."""


class Cutter:
    """All speech but lone blips lands in a window. Holds little more than one window at a time."""

    def __init__(self, window_samples: int, chunking: Chunking) -> None:
        self._most_samples = window_samples
        self._threshold = chunking.threshold
        self._padding = min(round(chunking.padding / FRAME_SECONDS), window_samples // FRAME // 4)
        self._silence = max(round(chunking.silence / FRAME_SECONDS), SHORTEST_PAUSE)
        self._offset = self._length = 0
        self._blocks: list[np.ndarray] = []
        self._evidence = np.zeros(0, np.int8)
        self._speaking = self._overlapping = False

    @property
    def seconds_read(self) -> float:
        return (self._offset + self._length) / RATE

    def __call__(self, blocks: Iterable[tuple[np.ndarray, np.ndarray]]) -> Iterator[list[Window]]:
        """The windows that each block completes, which is often none. So no step takes long."""
        for samples, probabilities in blocks:
            yield self.add(samples, probabilities)
        yield list(self._windows(keep=0))

    def add(self, samples: np.ndarray, probabilities: np.ndarray) -> list[Window]:
        self._blocks, self._length = [*self._blocks, samples], self._length + len(samples)
        self._evidence = np.concatenate([self._evidence, self._classify(probabilities)])
        return list(self._windows(keep=self._most_samples))

    def rest(self) -> list[Window]:
        """The windows that would follow if the stream ended here."""
        return list(copy(self)._windows(keep=0))

    def _windows(self, keep: int) -> Iterator[Window]:
        while self._skip_to_speech() and self._length > keep:
            window = self._cut()
            if window.overlaps_previous or window.evidence.sum() >= LEAST_EVIDENCE:
                yield window

    def _classify(self, probabilities: np.ndarray) -> np.ndarray:
        starts = np.r_[self._speaking, probabilities >= self._threshold]
        decisive = starts | np.r_[True, probabilities < RELEASE * self._threshold]
        speech = starts[np.maximum.accumulate(np.arange(len(starts)) * decisive)]
        self._speaking = speech[-1]
        return (speech[1:] * np.where(probabilities > 0.9, 3, 1)).astype(np.int8)

    def _skip_to_speech(self) -> bool:
        found = bool(self._evidence.any())
        if not self._overlapping:
            first = int((self._evidence > 0).argmax()) if found else self._length // FRAME
            self._drop(max(0, first - self._padding))
        return found

    def _cut(self) -> Window:
        is_last = self._length <= self._most_samples
        speech = self._evidence[: None if is_last else self._most_samples // FRAME] > 0
        pauses = [(int(start), int(stop)) for start, stop in runs(~speech) if start]
        for start, stop in pauses:
            if is_last and stop == len(speech):
                return self._take(min(start + self._padding, stop))
            if stop - start >= self._silence:
                return self._take_into(start, stop)
        if is_last:
            return self._take(len(speech))
        late = [(start, stop) for start, stop in pauses if stop - start >= SHORTEST_PAUSE and stop > len(speech) // 2]
        return self._take_into(*max(late, key=_merit)) if late else self._take(len(speech), overlapping=True)

    def _take_into(self, pause_start: int, pause_stop: int) -> Window:
        return self._take(min(pause_start + self._padding, (pause_start + pause_stop) // 2))

    def _take(self, frames: int, overlapping: bool = False) -> Window:
        samples = np.concatenate([block[:at] for block, at in self._marked(frames)])
        window = Window(self._offset, samples, self._evidence[:frames], self._overlapping, overlapping)
        self._overlapping = overlapping
        self._drop(frames - 2 * OVERLAP * overlapping)
        return window

    def _drop(self, frames: int) -> None:
        dropped = min(frames * FRAME, self._length)
        self._offset, self._length, self._evidence = (
            self._offset + dropped,
            self._length - dropped,
            self._evidence[frames:],
        )
        self._blocks = [block[at:] for block, at in self._marked(frames) if at < len(block)]

    def _marked(self, frames: int) -> Iterator[tuple[np.ndarray, int]]:
        """Each block, and where in it so many frames end. Samples are copied only once, into their window."""
        starts = accumulate(map(len, self._blocks), initial=0)
        return ((block, max(0, frames * FRAME - start)) for block, start in zip(self._blocks, starts, strict=False))


def _merit(pause: tuple[int, int]) -> int:
    """A long pause is likelier to end a sentence, and a late one makes for fewer windows."""
    start, stop = pause
    return min(stop - start, 16) * stop**3
