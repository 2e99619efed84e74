"""Speech detection with Silero VAD."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from engines.audio.silero import Silero, State

FRAME = 512
"""Samples for each probability."""
CONTEXT = 64
"""Samples before a frame that the network also sees."""
_QUIET_PEAK = 0.1
_MOST_GAIN = 1000
LEVEL_FRAMES = 48
_TOGETHER = 4


def level_gain(peak: np.ndarray) -> np.ndarray:
    """The gain that brings quiet audio, or floats on an integer scale, into the range that models expect."""
    peak = np.maximum(peak, _QUIET_PEAK / _MOST_GAIN)
    return (np.clip(peak, _QUIET_PEAK, 1) / peak).astype(np.float32)


class Scored(NamedTuple):
    """A block, with the speech probability of each of its frames."""

    samples: np.ndarray
    probabilities: np.ndarray
    state: State = None
    """What the detector takes on to the next block."""


class _Encoded(NamedTuple):
    samples: np.ndarray
    frames: np.ndarray


def detect(blocks: Iterable[np.ndarray]) -> Iterator[Scored]:
    """While someone talks, each block starts afresh. So the next few are scored together, which is quicker."""
    state, encoded = None, map(_encoded, blocks)
    while some := list(islice(encoded, _TOGETHER if state is None else 1)):
        for number, guess in enumerate(_score(some, state)):
            yield (scored := _score([some[number]], state)[0] if number and state is not None else guess)
            state = scored.state


def all_speech(blocks: Iterable[np.ndarray]) -> Iterator[Scored]:
    """What `detect` comes to at a threshold of 0, without running it."""
    return (Scored(samples, np.ones(-(-len(samples) // FRAME))) for samples in blocks)


def continued(blocks: Iterable[Scored], state: State) -> Iterator[Scored]:
    """Blocks that were scored on their own, as they would have been after a block that left `state`."""
    agreed = state is None
    for block in blocks:
        if agreed:
            yield block
        else:
            yield (again := _score([_encoded(block.samples)], state)[0])
            state, agreed = again.state, again.state is None and block.state is None


@cache
def network() -> Silero:
    return Silero()


def _score(blocks: list[_Encoded], state: State) -> list[Scored]:
    """Each from that same state."""
    results = network().score([block.frames for block in blocks], [state] * len(blocks))
    return [
        Scored(block.samples, probabilities, None if is_talking(probabilities) else after)
        for block, (probabilities, after) in zip(blocks, results, strict=True)
    ]


def _encoded(samples: np.ndarray) -> _Encoded:
    """One block at a time, which stays in the core's cache."""
    padded = np.zeros(CONTEXT + len(samples) + -len(samples) % FRAME, np.float32)
    padded[CONTEXT:][: len(samples)] = samples
    padded[:CONTEXT] = padded[2 * CONTEXT : CONTEXT : -1]
    frames = sliding_window_view(padded, CONTEXT + FRAME)[::FRAME]
    # The level is set locally, so that a quiet speaker is heard beside a loud one.
    peaks = np.pad(np.abs(frames).max(1), LEVEL_FRAMES)
    gains = level_gain(sliding_window_view(peaks, 2 * LEVEL_FRAMES + 1).max(1))
    return _Encoded(samples, network().encode(frames * gains[:, None]))


def is_talking(probabilities: np.ndarray) -> bool:
    """At the end of a block. In a steady voice the network's state drifts until it misses speech.

    But a fresh state takes music for speech. So it starts afresh only while someone is talking.
    """
    return bool((probabilities[-64:] > 0.5).mean() > 0.25)
