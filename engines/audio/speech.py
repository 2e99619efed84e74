"""Speech detection with Silero VAD."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from engines.audio import in_blocks_of
from engines.audio.silero import Silero, State

FRAME = 512
"""Samples for each probability."""
_BLOCK = 256 * FRAME
"""Blocks are of one size, so that results do not depend on the file's format."""
_CONTEXT = 64
_QUIET_PEAK = 0.1
_MOST_GAIN = 1000
_LEVEL_FRAMES = 48


def level_gain(peak: np.ndarray) -> np.ndarray:
    """The gain that brings quiet audio, or floats on an integer scale, into the range that models expect."""
    peak = np.maximum(peak, _QUIET_PEAK / _MOST_GAIN)
    return (np.clip(peak, _QUIET_PEAK, 1) / peak).astype(np.float32)


class SpeechDetector:
    def __init__(self) -> None:
        self._network = Silero()

    def __call__(self, blocks: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The same samples, in blocks, each with the speech probability of its frames."""
        state: State = None
        context = np.zeros(_CONTEXT, np.float32)
        for samples in in_blocks_of(_BLOCK, blocks):
            padded = np.concatenate([context, samples, np.zeros(-len(samples) % FRAME, np.float32)])
            frames, context = sliding_window_view(padded, _CONTEXT + FRAME)[::FRAME], padded[-_CONTEXT:]
            # The level is set locally, so that a quiet speaker is heard beside a loud one.
            peaks = np.pad(np.abs(frames).max(1), _LEVEL_FRAMES)
            gains = level_gain(sliding_window_view(peaks, 2 * _LEVEL_FRAMES + 1).max(1))
            probabilities, state = self._network(frames * gains[:, None], state)
            # In a steady voice the network's state drifts until it misses speech. But a fresh state takes
            # music for speech. So it starts afresh only while someone is talking.
            if (probabilities[-64:] > 0.5).mean() > 0.25:
                state = None
            yield samples, probabilities


def all_speech(blocks: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """What SpeechDetector comes to at a threshold of 0, without running it."""
    return ((samples, np.ones(-(-len(samples) // FRAME))) for samples in in_blocks_of(_BLOCK, blocks))
