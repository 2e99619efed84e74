"""The clip on which backends check themselves: a public-domain LibriVox reading, from CMU PocketSphinx's test data."""

from importlib.resources import files

import numpy as np

from engines.audio.container import Upload
from engines.audio.decode import decode


def samples(data: bytes | None = None) -> np.ndarray:
    """The built-in clip, or the file in `data`."""
    data = files(__name__).joinpath("speech.flac").read_bytes() if data is None else data
    return np.concatenate([np.zeros(0, np.float32), *decode(Upload(np.frombuffer(data, np.uint8)))])
