"""From an uploaded file to windows of speech."""

from collections.abc import Iterable, Iterator

import numpy as np

RATE = 16_000
"""Samples a second, everywhere past the audio decoder."""
BLOCK = 2**17
"""Samples that are mixed and scored together. One size, so that results do not depend on the file's format."""


def in_blocks_of(size: int, arrays: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The same samples in blocks of one size, but for the last."""
    parts: list[np.ndarray] = []
    missing = size
    for array in arrays:
        while len(array) >= missing:
            yield np.concatenate([*parts, array[:missing]]) if parts else array[:missing]
            array, parts, missing = array[missing:], [], size
        if len(array):
            parts.append(array)
            missing -= len(array)
    if parts:
        yield np.concatenate(parts)
