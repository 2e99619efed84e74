"""Cuts a stream of samples into windows of speech, at pauses."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from engines.audio import RATE
from engines.audio.speech import FRAME, level_gain
from engines.options import Chunking

FRAME_SECONDS = FRAME / RATE
SHORTEST_PAUSE = 3
"""Frames. A cut in anything shorter may fall inside a word."""
OVERLAP = 64
"""Frames on each side of a cut through unbroken speech that both windows hold."""
_LEAD_IN = 8
_LEAST_EVIDENCE = 11
_CLEAR_EVIDENCE = 20
"""Summed over a window. Chimes and notes of music reach 5 to 15, and one short word 15 to 60."""


@dataclass(frozen=True)
class Window:
    offset: int
    """Where the samples begin in the recording."""
    samples: np.ndarray
    speech: np.ndarray
    """Each frame's evidence of speech: 0 for none, 1 for some and 3 for plain speech."""
    overlaps_previous: bool = False
    overlaps_next: bool = False

    @property
    def start(self) -> float:
        return self.offset / RATE

    @property
    def seconds(self) -> float:
        return len(self.samples) / RATE

    @property
    def end(self) -> float:
        return self.start + self.seconds

    @property
    def owned_until(self) -> float:
        """Speech after this time is left to the next window."""
        return self.end - self.overlaps_next * OVERLAP * FRAME_SECONDS

    @property
    def doubtful(self) -> bool:
        """Whether the speech is so slight that it may be a chime or a knock."""
        return int(self.speech.sum()) < _CLEAR_EVIDENCE

    def levelled(self) -> np.ndarray:
        """The samples at a usual level, with any speaker raised whom a far louder one would drown out."""
        peaks = np.maximum.reduceat(np.abs(self.samples), np.arange(0, len(self.samples), FRAME))
        loudest, gain = peaks.max(), level_gain(peaks.max())
        runs = np.flatnonzero(np.diff(np.r_[False, self.speech > 0, False])).reshape(-1, 2)
        boosts = np.ones(len(peaks), np.float32)
        for start, stop in runs:
            if stop - start >= 10 and 0 < (peak := peaks[start:stop].max()) < loudest / 16:
                boosts[max(0, start - 4) : stop + 4] = loudest / 4 / peak
        if boosts.max() == 1:
            return self.samples * gain
        boosts = np.minimum(boosts, loudest / np.maximum(peaks, 1e-9))
        return self.samples * (boosts * gain).repeat(FRAME)[: len(self.samples)]

    def speech_between(self, start: float, end: float) -> np.ndarray:
        """The start times of the speech frames between two times in the recording."""
        times = self.start + np.flatnonzero(self.speech) * FRAME_SECONDS
        return times[times.searchsorted(start - FRAME_SECONDS, "right") : times.searchsorted(end)]

    def between(self, start: float, end: float) -> "Window":
        first, stop = (max(0, round((time - self.start) / FRAME_SECONDS)) for time in (start, end))
        return Window(self.offset + first * FRAME, self.samples[first * FRAME : stop * FRAME], self.speech[first:stop])

    def with_lead_in(self) -> "Window":
        """A lone word that starts on the first sample is often misheard, so it gets silence before it."""
        if self.seconds > 2 or not self.speech[:_LEAD_IN].any():
            return self
        samples, speech = np.pad(self.samples, (_LEAD_IN * FRAME, 0)), np.pad(self.speech, (_LEAD_IN, 0))
        return replace(self, offset=self.offset - _LEAD_IN * FRAME, samples=samples, speech=speech)


class Cutter:
    """All speech but lone blips lands in a window. Holds little more than one window at a time."""

    def __init__(self, window_samples: int, chunking: Chunking) -> None:
        self._most_samples = window_samples
        self._threshold = chunking.threshold
        self._padding = min(round(chunking.padding / FRAME_SECONDS), window_samples // FRAME // 4)
        self._silence = max(round(chunking.silence / FRAME_SECONDS), SHORTEST_PAUSE)
        self._offset = 0
        self._samples = np.zeros(0, np.float32)
        self._speech = np.zeros(0, np.int8)
        self._speaking = self._overlapping = False

    @property
    def seconds_read(self) -> float:
        return (self._offset + len(self._samples)) / RATE

    def __call__(self, blocks: Iterable[tuple[np.ndarray, np.ndarray]]) -> Iterator[Window]:
        for window in self._windows(blocks):
            if window.overlaps_previous or window.speech.sum() >= _LEAST_EVIDENCE:
                yield window

    def _windows(self, blocks: Iterable[tuple[np.ndarray, np.ndarray]]) -> Iterator[Window]:
        for samples, probabilities in blocks:
            self._samples = np.concatenate([self._samples, samples])
            self._speech = np.concatenate([self._speech, self._classify(probabilities)])
            while self._skip_to_speech() and len(self._samples) > self._most_samples:
                yield self._cut()
        while self._skip_to_speech():
            yield self._cut()

    def _classify(self, probabilities: np.ndarray) -> np.ndarray:
        """Speech starts at the threshold and lasts until well under it."""
        starts = np.r_[self._speaking, probabilities >= self._threshold]
        decisive = starts | np.r_[True, probabilities < 0.7 * self._threshold]
        speech = starts[np.maximum.accumulate(np.arange(len(starts)) * decisive)]
        self._speaking = speech[-1]
        return (speech[1:] * np.where(probabilities > 0.9, 3, 1)).astype(np.int8)

    def _skip_to_speech(self) -> bool:
        found = bool(self._speech.any())
        if not self._overlapping:
            first = int((self._speech > 0).argmax()) if found else len(self._samples) // FRAME
            self._drop(max(0, first - self._padding))
        return found

    def _cut(self) -> Window:
        is_last = len(self._samples) <= self._most_samples
        speech = self._speech[: None if is_last else self._most_samples // FRAME] > 0
        edges = np.flatnonzero(np.diff(np.r_[speech, True]))
        pauses = edges[0 if speech[0] else 1 :].reshape(-1, 2) + 1
        starts, lengths = pauses[:, 0], pauses[:, 1] - pauses[:, 0]

        ending = (lengths >= self._silence) | (is_last & (starts + lengths == len(speech)))
        late = (lengths >= SHORTEST_PAUSE) & (starts + lengths > len(speech) // 2)
        if ending.any():
            pause = ending.argmax()
        elif is_last:
            return self._take(len(speech))
        elif late.any():
            # A long pause is likelier to end a sentence, and a late one makes for fewer windows.
            pause = (late * np.minimum(lengths, 16) * (starts + lengths).astype(float) ** 3).argmax()
        else:
            return self._take(len(speech), overlapping=True)
        at_the_end = is_last and starts[pause] + lengths[pause] == len(speech)
        return self._take(int(starts[pause] + min(self._padding, lengths[pause] // (1 if at_the_end else 2))))

    def _take(self, frames: int, overlapping: bool = False) -> Window:
        samples = self._samples[: frames * FRAME].copy()
        window = Window(self._offset, samples, self._speech[:frames], self._overlapping, overlapping)
        self._overlapping = overlapping
        self._drop(frames - 2 * OVERLAP * overlapping)
        return window

    def _drop(self, frames: int) -> None:
        self._offset += min(frames * FRAME, len(self._samples))
        self._samples, self._speech = self._samples[frames * FRAME :], self._speech[frames:]
