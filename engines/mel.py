"""The mel filter bank that Whisper and Parakeet share."""

import numpy as np

from engines.audio import RATE


def mel_filters(bands: int, fft_size: int) -> np.ndarray:
    """Triangles of equal area on Slaney's mel scale: linear to 1 kHz (15 mels), logarithmic above."""
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / log_step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * log_step))
    bins = np.fft.rfftfreq(fft_size, 1 / RATE)
    triangles = [edges[band : band + 3] for band in range(bands)]
    return np.stack([np.interp(bins, hz, [0, 2 / (hz[2] - hz[0]), 0]) for hz in triangles])
