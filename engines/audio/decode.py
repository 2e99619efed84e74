"""Decodes any audio or video file, as a stream, to mono samples."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import groupby, zip_longest
from typing import NoReturn, cast

import av
import numpy as np
from av.container import InputContainer
from av.format import Flags

from engines.audio import BLOCK, RATE, in_blocks_of
from engines.audio.container import Upload, open_container, packets, speech_tracks
from engines.audio.mixing import format_of, mono, resampled
from engines.errors import InputError, TooLargeError

SHORTEST_GAP = 0.2
"""Seconds. A smaller jump in a file's timestamps is jitter."""


def decode(upload: Upload, max_seconds: float = np.inf) -> Iterator[np.ndarray]:
    """Float32 samples at RATE, a BLOCK at a time."""
    count = 0
    try:
        with ExitStack() as opened:
            container = opened.enter_context(open_container(upload))
            main, *others = speech_tracks(container)
            stated = (container.duration or np.inf) / av.time_base
            # Headers lie, so only the packets are believed. Counting them is far quicker than decoding.
            if stated > max_seconds and _packets_outlast(upload, main.index, max_seconds):
                refuse_length(max_seconds)
            # Each track has a reader of its own, so that none is buffered however they are interleaved.
            tracks = [_frames(container, main.index)]
            tracks += [_frames(opened.enter_context(open_container(upload)), track.index) for track in others]
            for block in _mixed([in_blocks_of(BLOCK, _samples(track)) for track in tracks]):
                if (count := count + len(block)) > max_seconds * RATE:
                    refuse_length(max_seconds)
                yield block
    except av.FFmpegError as error:
        where = f" past {count / RATE:.0f} s" if count else ""
        cause = f"{error.strerror}. It may be of another kind, damaged, or a recording that was never finished"
        if isinstance(error, av.error.PatchWelcomeError):
            cause = "FFmpeg cannot decode its layout, such as Ogg streams of different formats joined together"
        raise InputError(f"The file could not be read as audio or video{where}: {cause}.", "file") from None


def refuse_length(max_seconds: float) -> NoReturn:
    raise TooLargeError(f"The audio is over the limit of {max_seconds / 3600:g} hours (limits.audio_hours).", "file")


def _packets_outlast(upload: Upload, track: int, seconds: float) -> bool:
    with open_container(upload) as container:
        ticks = seconds / float(container.streams[track].time_base or 1)
        return any((ticks := ticks - (packet.duration or 0)) < 0 for packet in packets(container, track))


def _mixed(tracks: list[Iterator[np.ndarray]]) -> Iterator[np.ndarray]:
    for blocks in zip_longest(*tracks):
        longest, *rest = sorted((block for block in blocks if block is not None), key=len, reverse=True)
        yield sum((np.pad(block, (0, len(longest) - len(block))) for block in rest), longest)


def _frames(container: InputContainer, track: int) -> Iterator[av.AudioFrame | float]:
    """Decoded frames, and the seconds of silence that keep them at the times a player would show."""
    clock = (container.start_time or 0) / av.time_base
    # In a broadcast stream the clock may restart, so there a jump is a gap only at the start or after damage.
    clock_restarts = Flags.ts_discont in Flags(container.format.flags)
    damage, started = None, False
    for packet in packets(container, track):
        try:
            frames = packet.decode()
        except av.FFmpegError as error:
            damage = error
            continue
        for frame in frames:
            jump = 0.0 if frame.time is None else frame.time - clock
            is_restart = clock_restarts and started and not damage
            if jump > SHORTEST_GAP and not is_restart:
                yield jump
            if jump > SHORTEST_GAP or is_restart:
                clock += jump
            clock += frame.samples / frame.sample_rate
            damage, started = None, True
            yield frame
    if damage and not started:
        raise damage


def _samples(frames: Iterator[av.AudioFrame | float]) -> Iterator[np.ndarray]:
    """Resample each run of frames of one format. Files that were joined can change format midway."""
    for kind, run in groupby(frames, lambda frame: frame if isinstance(frame, float) else format_of(frame)):
        if isinstance(kind, float):
            for start in range(0, gap := round(kind * RATE), BLOCK):
                yield np.zeros(min(BLOCK, gap - start), np.float32)
        else:
            yield from map(mono, in_blocks_of(BLOCK, resampled(cast(Iterator[av.AudioFrame], run))))
