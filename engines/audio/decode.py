"""Decodes any audio or video file, as a stream, to mono samples."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import groupby, zip_longest
from typing import NoReturn

import av
import numpy as np
from av.container import InputContainer
from av.format import Flags

from engines.audio import RATE, in_blocks_of
from engines.audio.container import Upload, open_container, speech_tracks
from engines.errors import InputError, TooLargeError

_TURN = threading.Lock()
_BLOCK_SECONDS = 16
_SHORTEST_GAP = 0.2
"""Seconds. A smaller jump in a file's timestamps is jitter."""


def decode(upload: Upload, max_seconds: float = np.inf) -> Iterator[np.ndarray]:
    """Blocks of float32 samples at RATE."""
    count = 0
    try:
        with ExitStack() as opened:
            container = opened.enter_context(open_container(upload))
            main, *others = speech_tracks(container)
            stated = (container.duration or np.inf) / av.time_base
            # Headers lie, so only the packets are believed. Counting them is far quicker than decoding.
            if stated > max_seconds and _packets_outlast(upload, main.index, max_seconds):
                _refuse_length(max_seconds)
            # Each track has a reader of its own, so that none is buffered however they are interleaved.
            tracks = [_frames(container, main.index)]
            tracks += [_frames(opened.enter_context(open_container(upload)), track.index) for track in others]
            for block in _taking_turns(_mixed(list(map(_blocks, tracks)))):
                if (count := count + len(block)) > max_seconds * RATE:
                    _refuse_length(max_seconds)
                yield block
    except av.FFmpegError as error:
        where = f" past {count / RATE:.0f} s" if count else ""
        cause = f"{error.strerror}. It may be of another kind, damaged, or a recording that was never finished"
        if isinstance(error, av.error.PatchWelcomeError):
            cause = "FFmpeg cannot decode its layout, such as Ogg streams of different formats joined together"
        raise InputError(f"The file could not be read as audio or video{where}: {cause}.", "file") from None


def _refuse_length(max_seconds: float) -> NoReturn:
    raise TooLargeError(f"The audio is over the limit of {max_seconds / 3600:g} hours (limits.audio_hours).", "file")


def _packets_outlast(upload: Upload, track: int, seconds: float) -> bool:
    with open_container(upload) as container:
        ticks = seconds / float(container.streams[track].time_base or 1)
        return any((ticks := ticks - (packet.duration or 0)) < 0 for packet in container.demux(track))


def _taking_turns(blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """PyAV gives up the GIL several times a packet. Threads that all do so mostly wait for each other."""
    while True:
        with _TURN:
            block = next(blocks, None)
        if block is None:
            return
        yield block


def _mixed(tracks: list[Iterator[np.ndarray]]) -> Iterator[np.ndarray]:
    if len(tracks) == 1:
        yield from tracks[0]
        return
    for blocks in zip_longest(*(in_blocks_of(_BLOCK_SECONDS * RATE, track) for track in tracks)):
        longest, *rest = sorted((block for block in blocks if block is not None), key=len, reverse=True)
        yield sum((np.pad(block, (0, len(longest) - len(block))) for block in rest), longest)


def _frames(container: InputContainer, track: int) -> Iterator[av.AudioFrame | float]:
    """Decoded frames, and the seconds of silence that keep them at the times a player would show."""
    clock = (container.start_time or 0) / av.time_base
    # In a broadcast stream the clock may restart, so there a jump is a gap only at the start or after damage.
    clock_restarts = Flags.ts_discont in Flags(container.format.flags)
    damage, started = None, False
    for packet in container.demux(track):
        try:
            frames = packet.decode()
        except av.FFmpegError as error:
            damage = error
            continue
        for frame in frames:
            assert isinstance(frame, av.AudioFrame)
            jump = 0.0 if frame.time is None else frame.time - clock
            is_restart = clock_restarts and started and not damage
            if jump > _SHORTEST_GAP and not is_restart:
                yield jump
            if jump > _SHORTEST_GAP or is_restart:
                clock += jump
            clock += frame.samples / frame.sample_rate
            damage, started = None, True
            yield frame
    if damage and not started:
        raise damage


def _blocks(frames: Iterator[av.AudioFrame | float]) -> Iterator[np.ndarray]:
    """Resample each run of frames of one format. Files that were joined can change format midway."""

    def format_of(frame: av.AudioFrame | float) -> tuple[str, str, int] | None:
        return None if isinstance(frame, float) else (frame.format.name, frame.layout.name, frame.rate)

    for _, run in groupby(frames, format_of):
        fifo, resampler = av.AudioFifo(), av.AudioResampler("flt", rate=RATE, threads=1)
        for frame in run:
            if isinstance(frame, float):
                for start in range(0, gap := round(frame * RATE), _BLOCK_SECONDS * RATE):
                    yield np.zeros(min(_BLOCK_SECONDS * RATE, gap - start), np.float32)
                continue
            frame.pts = None
            fifo.write(frame)
            if fifo.samples >= _BLOCK_SECONDS * frame.rate:
                yield from map(_mono, resampler.resample(fifo.read()))
        if fifo.samples:
            yield from map(_mono, resampler.resample(fifo.read()))
        yield from map(_mono, resampler.resample(None))


def _mono(frame: av.AudioFrame) -> np.ndarray:
    """Mix the channels at the level of the loudest, turning over any that would cancel it."""
    channels: np.ndarray = frame.to_ndarray().reshape(frame.samples, -1)
    if not np.isfinite(channels).all():
        channels = np.nan_to_num(channels, posinf=0, neginf=0)
    if channels.shape[1] == 1:
        return _centred(channels[:, 0])
    channels = np.stack([_centred(channel) for channel in channels.T], 1)
    products = np.einsum("ti,tj->ij", channels, channels, optimize=True) + 1e-20
    levels = np.sqrt(products.diagonal())
    loudest = levels.argmax()
    signs = np.where(products[loudest] < -0.3 * levels * levels[loudest], -1, 1)
    return channels @ (signs * levels[loudest] / levels.sum()).astype(np.float32)


def _centred(samples: np.ndarray) -> np.ndarray:
    """Without a constant offset that is large enough to hide the sound's level."""
    offset = samples.mean()
    return samples - offset if offset**2 > samples.var() else samples
