"""From an uploaded file to windows of speech."""

from collections.abc import Iterable, Iterator

import numpy as np

RATE = 16_000
"""Samples a second, everywhere past the audio decoder."""


def in_blocks_of(size: int, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The same samples in blocks of one size, but for the last."""
    rest = np.zeros(0, np.float32)
    for block in blocks:
        rest = np.concatenate([rest, block])
        while len(rest) >= size:
            yield rest[:size]
            rest = rest[size:]
    if len(rest):
        yield rest
