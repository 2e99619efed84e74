"""A stretch of a recording that is transcribed in one piece."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from engines.audio import RATE
from engines.audio.speech import FRAME, level_gain

FRAME_SECONDS = FRAME / RATE
OVERLAP = 64
"""Frames on each side of a cut through unbroken speech that both windows hold."""
LEAST_EVIDENCE = 11
_CLEAR_EVIDENCE = 20
"""Summed over a window. Chimes and notes of music reach 5 to 15, and one short word 15 to 60."""
_LEAD_IN = 8
_DEAD_AIR = 1e-4
"""No microphone is as quiet as this, at a usual level."""


def runs(mask: np.ndarray) -> np.ndarray:
    """The first and past the last index of each run of True."""
    return np.flatnonzero(np.diff(np.r_[False, mask, False])).reshape(-1, 2)


@dataclass(frozen=True)
class Window:
    offset: int
    """Where the samples begin in the recording."""
    samples: np.ndarray
    evidence: np.ndarray
    """Each frame's evidence of speech: 0 for none, 1 for some and 3 for plain speech."""
    overlaps_previous: bool = False
    overlaps_next: bool = False

    @property
    def speech(self) -> np.ndarray:
        return self.evidence > 0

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
        return int(self.evidence.sum()) < _CLEAR_EVIDENCE

    def levelled(self) -> np.ndarray:
        if (self.gains == 1).all():
            return self.samples
        return self.samples * self.gains.repeat(FRAME)[: len(self.samples)]

    @cached_property
    def gains(self) -> np.ndarray:
        """For each frame, what gives a usual level and raises any speaker whom a far louder one would drown out."""
        starts = np.arange(0, len(self.samples), FRAME)
        peaks = np.maximum(np.maximum.reduceat(self.samples, starts), -np.minimum.reduceat(self.samples, starts))
        loudest, gain = peaks.max(), level_gain(peaks.max())
        boosts = np.ones(len(peaks), np.float32)
        for start, stop in runs(self.speech):
            if stop - start >= 10 and 0 < (peak := peaks[start:stop].max()) < loudest / 16:
                boosts[max(0, start - 4) : stop + 4] = loudest / 4 / peak
        return np.minimum(boosts, loudest / np.maximum(peaks, 1e-9)) * gain

    @cached_property
    def _speech_times(self) -> list[float]:
        """A list, because NumPy gives up the GIL to search, and every word is looked up."""
        return (self.start + np.flatnonzero(self.speech) * FRAME_SECONDS).tolist()

    def speech_between(self, start: float, end: float) -> list[float]:
        """The start times of the speech frames between two times in the recording."""
        times = self._speech_times
        return times[bisect_right(times, start - FRAME_SECONDS) : bisect_left(times, end)]

    def seconds_of_speech(self, start: float, end: float) -> float:
        return len(self.speech_between(start, end)) * FRAME_SECONDS

    def pause_near(self, time: float, reach: float) -> float | None:
        """The middle of the longest pause that comes within `reach` seconds of `time`."""
        pauses = self.start + runs(~self.speech) * FRAME_SECONDS
        near = [(end - start, (start + end) / 2) for start, end in pauses if start - reach < time < end + reach]
        return float(max(near)[1]) if near else None

    def between(self, start: float, end: float) -> "Window":
        first, stop = (max(0, round((time - self.start) / FRAME_SECONDS)) for time in (start, end))
        return Window(
            self.offset + first * FRAME, self.samples[first * FRAME : stop * FRAME], self.evidence[first:stop]
        )

    def with_lead_in(self) -> "Window":
        """A lone word that starts on the first sample is often misheard, so it gets silence before it."""
        if self.seconds > 2 or not self.speech[:_LEAD_IN].any():
            return self
        samples, evidence = np.pad(self.samples, (_LEAD_IN * FRAME, 0)), np.pad(self.evidence, (_LEAD_IN, 0))
        return replace(self, offset=self.offset - _LEAD_IN * FRAME, samples=samples, evidence=evidence)

    def without_dead_air(self) -> "Window":
        """Without digital silence at either end."""
        faint = _DEAD_AIR / (self.gains.min() or 1)
        leads, trails = (np.abs(end).max() < faint for end in (self.samples[:FRAME], self.samples[-FRAME:]))
        if not (leads or trails) or not len(live := np.flatnonzero(np.abs(self.samples) >= faint)):
            return self
        first = int(live[0]) * bool(leads)
        samples = self.samples[first : live[-1] + 1 if trails else None]
        evidence = self.evidence[first // FRAME :][: -(-len(samples) // FRAME)]
        return replace(self, offset=self.offset + first, samples=samples, evidence=evidence)
