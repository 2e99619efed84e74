"""Turns decoded frames into mono samples at RATE."""

from collections.abc import Iterable, Iterator

import av
import numpy as np

from engines.audio import RATE

type Format = tuple[str, str, int]

_CHUNK = 2**16
"""Samples resampled at a time: enough to spread the cost of a call, and few enough to stay in the cache."""


def format_of(frame: av.AudioFrame) -> Format:
    return frame.format.name, frame.layout.name, frame.rate


def resampled(frames: Iterable[av.AudioFrame]) -> Iterator[np.ndarray]:
    """Frames of one format, as float32 arrays of (samples, channels)."""
    fifo, resampler = av.AudioFifo(), av.AudioResampler("flt", rate=RATE, threads=1)

    def convert(chunk: av.AudioFrame | None) -> list[np.ndarray]:
        return [frame.to_ndarray().reshape(frame.samples, -1) for frame in resampler.resample(chunk)]

    for frame in frames:
        frame.pts = None
        fifo.write(frame)
        if fifo.samples >= _CHUNK:
            yield from convert(fifo.read())
    if fifo.samples:
        yield from convert(fifo.read())
    yield from convert(None)


def mono(block: np.ndarray) -> np.ndarray:
    """Mix the channels at the level of the loudest, turning over any that would cancel it."""
    channels = [_cleaned(np.ascontiguousarray(channel)) for channel in block.T]
    if len(channels) == 1:
        return channels[0]
    levels = np.sqrt([_product(channel, channel) + 1e-20 for channel in channels])
    loudest = levels.argmax()
    mix = np.zeros(len(block), np.float32)
    for channel, level in zip(channels, levels, strict=True):
        cancels = _product(channel, channels[loudest]) < -0.3 * level * levels[loudest]
        mix += channel * np.float32((-1 if cancels else 1) * levels[loudest] / levels.sum())
    return mix


def _cleaned(samples: np.ndarray) -> np.ndarray:
    """With only numbers, and without a constant offset that is large enough to hide the sound's level."""
    if not np.isfinite(samples).all():
        samples = np.nan_to_num(samples, posinf=0, neginf=0)
    offset = samples.mean()
    return samples - offset if 2 * offset**2 > _product(samples, samples) / len(samples) else samples


def _product(first: np.ndarray, second: np.ndarray) -> float:
    """Not by BLAS, whose rounding can depend on the number of cores."""
    return float(np.einsum("t,t", first, second))
