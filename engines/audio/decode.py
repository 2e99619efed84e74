"""Decodes any audio or video file, as a stream, to mono samples."""

import io
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NoReturn

import av
import numpy as np
from av.container import InputContainer
from av.format import Flags

from engines.audio import RATE
from engines.errors import InputError, TooLargeError

_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
"""Before version 19, PyAV refuses a file whose tags are not UTF-8."""
_BLOCK_SECONDS = 16
_SHORTEST_GAP = 0.2
"""Seconds. A smaller jump in a file's timestamps is jitter."""


@dataclass(frozen=True)
class Upload:
    data: np.ndarray
    """The file's bytes. An array crosses between processes with no copy."""
    name: str = ""


class _Reader:
    def __init__(self, upload: Upload) -> None:
        self._data, self._at = upload.data, 0
        # FFmpeg goes by content, and by extension only for formats with no header, such as .ulaw.
        extension = re.search(r"\.[A-Za-z0-9]{1,8}$", upload.name)
        self.name = f"upload{extension[0] if extension else ''}"

    def read(self, size: int = -1) -> bytes:
        chunk = self._data[self._at :][: None if size < 0 else size].tobytes()
        self._at += len(chunk)
        return chunk

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, (0, self._at, len(self._data))[whence] + offset)
        return self._at

    def tell(self) -> int:
        return self._at


def decode(upload: Upload, max_seconds: float = np.inf) -> Iterator[np.ndarray]:
    """Blocks of float32 samples at RATE."""
    if not len(upload.data):
        raise InputError("The file is empty.", "file")
    count = 0
    try:
        with _open(upload) as container:
            stated = (container.duration or np.inf) / av.time_base
            # Headers lie, so only the packets are believed. Counting them is far quicker than decoding.
            if stated > max_seconds and _packets_outlast(upload, max_seconds):
                _refuse_length(max_seconds)
            for block in _blocks(_frames(container)):
                if (count := count + len(block)) > max_seconds * RATE:
                    _refuse_length(max_seconds)
                yield block
    except av.FFmpegError as error:
        where = f" past {count / RATE:.0f} s" if count else ""
        raise InputError(
            f"The file could not be read as audio or video{where}: {error.strerror}. "
            "It may be of another kind, damaged, or a recording that was never finished.",
            "file",
        ) from None


def _refuse_length(max_seconds: float) -> NoReturn:
    raise TooLargeError(f"The audio is over the limit of {max_seconds / 3600:g} hours (limits.audio_hours).", "file")


def _open(upload: Upload) -> InputContainer:
    # With no protocol allowed, a playlist can name neither another file nor a URL.
    options = {"protocol_whitelist": "none"}
    if _wav_understates_length(upload.data):
        options["ignore_length"] = "1"
    container = av.open(_Reader(upload), "r", container_options=options, **_ANY_TAGS)
    if not container.streams.audio:
        container.close()
        raise InputError("The file has no audio track.", "file")
    return container


def _wav_understates_length(data: np.ndarray) -> bool:
    """Whether samples, not another chunk, follow the stated end. Recorders that are cut off leave that."""
    if data[:4].tobytes() != b"RIFF":
        return False
    at, past_samples = 12, False
    while at + 8 <= len(data):
        name, size = struct.unpack_from("<4sI", data.data, at)
        if past_samples:
            is_chunk = re.fullmatch(rb"[\w ]{4}", name) and at + size <= len(data)
            return not (is_chunk or name.startswith((b"ID3", b"TAG")))
        if not size and name != b"data":
            break
        at, past_samples = at + 8 + size + size % 2, name == b"data"
    return False


def _track(container: InputContainer) -> av.AudioStream:
    track = container.streams.best("audio")
    if not isinstance(track, av.AudioStream) or track.codec_context is None:
        raise InputError("The file's audio track is in a codec that FFmpeg cannot decode.", "file")
    return track


def _packets_outlast(upload: Upload, seconds: float) -> bool:
    with _open(upload) as container:
        track = _track(container)
        ticks = seconds / float(track.time_base or 1)
        return any((ticks := ticks - (packet.duration or 0)) < 0 for packet in container.demux(track))


def _frames(container: InputContainer) -> Iterator[av.AudioFrame | float]:
    """Decoded frames, and the seconds of silence that keep them at the times a player would show."""
    track = _track(container)
    clock = (container.start_time or 0) / av.time_base
    may_restart = Flags.ts_discont in Flags(container.format.flags)
    damage, started = None, False
    for packet in container.demux(track):
        try:
            frames = packet.decode()
        except av.FFmpegError as error:
            damage = error
            continue
        for frame in frames:
            assert isinstance(frame, av.AudioFrame)
            gap = 0.0 if frame.time is None else frame.time - clock
            if gap > _SHORTEST_GAP and not (started and may_restart and not damage):
                yield gap
                clock += gap
            elif may_restart:
                clock += gap if abs(gap) > _SHORTEST_GAP else 0
            clock += frame.samples / frame.sample_rate
            damage, started = None, True
            yield frame
    if damage and not started:
        raise damage


def _blocks(frames: Iterator[av.AudioFrame | float]) -> Iterator[np.ndarray]:
    """Resample each run of frames of one format. Files that were joined can change format midway."""

    def format_of(frame: av.AudioFrame | float) -> tuple[str, int, int] | None:
        return None if isinstance(frame, float) else (frame.format.name, len(frame.layout.channels), frame.rate)

    for _, run in groupby(frames, format_of):
        fifo, resampler = av.AudioFifo(), av.AudioResampler("flt", rate=RATE)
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
        return channels[:, 0]
    products = np.einsum("ti,tj->ij", channels, channels, optimize=True) + 1e-20
    levels = np.sqrt(products.diagonal())
    loudest = levels.argmax()
    signs = np.where(products[loudest] < -0.3 * levels * levels[loudest], -1, 1)
    return channels @ (signs * levels[loudest] / levels.sum()).astype(np.float32)
