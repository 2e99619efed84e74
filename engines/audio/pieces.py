"""Decodes a file in pieces that do not depend on each other, where its codec and timestamps allow."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from math import ceil, gcd
from typing import cast

import av
import numpy as np
from av.container import InputContainer

from engines.audio import BLOCK, RATE, in_blocks_of
from engines.audio.container import Upload, open_container, packets, speech_tracks
from engines.audio.decode import SHORTEST_GAP
from engines.audio.mixing import Format, format_of, mono, resampled

PIECE_BLOCKS = 8
_LEAST_BYTES = 2**17
_MARGIN = 1024
"""Samples on each side of a piece, for the resampler's filter."""

_PRE_ROLL = {"pcm": 0, "flac": 0, "alac": 0, "mp3float": 1, "aac": 1, "opus": 1}
"""Seconds that a decoder needs to find its state."""
_NOISY = ("aac", "opus")
"""These fill some bands with noise that depends on all that came before. So that their samples do not depend on
the number of cores, they are always decoded in pieces, of one size, each by a new decoder."""


class IrregularError(Exception):
    """The file has damage, a gap or a change of format, and must be decoded from its start."""


@dataclass(frozen=True)
class Split:
    """How a file is shared out: of every `lanes` pieces in a row, each lane takes one."""

    lanes: int
    size: int
    """A piece's samples, at RATE."""
    track: int
    format: Format
    origin: int
    """The first sample's timestamp."""


@dataclass(frozen=True)
class Seam:
    """The bytes of the packet in which two pieces meet. Timestamps can repeat, and these cannot."""

    start: int
    stop: int

    def meets(self, other: "Seam") -> bool:
        return self.start < other.stop and other.start < self.stop


@dataclass(frozen=True)
class Piece:
    blocks: list[np.ndarray]
    head: Seam
    tail: Seam | None
    """None at the end of the file."""


def plan(upload: Upload, most_lanes: int, max_seconds: float) -> Split | None:
    """None if the file is to be decoded from start to end. That is also what reports its faults."""
    if len(upload.data) < _LEAST_BYTES:
        return None
    with suppress(av.FFmpegError), open_container(upload) as container:
        stream, *others = speech_tracks(container)
        codec, seconds = _codec(stream), (container.duration or 0) / av.time_base
        if others or codec not in _PRE_ROLL or (codec == "aac" and stream.profile != "LC"):
            return None
        blocks = ceil(seconds * RATE / BLOCK)
        size = PIECE_BLOCKS if codec in _NOISY else min(PIECE_BLOCKS, ceil(blocks / most_lanes))
        if blocks <= size or seconds > max_seconds or (most_lanes == 1 and codec not in _NOISY):
            return None
        first = next((frame for packet in packets(container, stream.index) for frame in packet.decode()), None)
        if first is None or first.pts is None or _samples_a_tick(stream, first.rate) > 1:
            return None
        if (first.time or 0) - (container.start_time or 0) / av.time_base <= SHORTEST_GAP:
            return Split(min(most_lanes, ceil(blocks / size)), size * BLOCK, stream.index, format_of(first), first.pts)
    return None


def pieces(upload: Upload, split: Split, lane: int) -> Iterator[Piece]:
    """One lane's pieces. The file stays open, because seeking in an MP3 means counting its frames."""
    try:
        with open_container(upload) as container:
            for index in count(lane, split.lanes):
                yield _piece(container, split, index * split.size)
    except av.FFmpegError as error:
        raise IrregularError from error


def _piece(container: InputContainer, split: Split, start: int) -> Piece:
    rate, stop = split.format[2], start + split.size
    # The resampler must start where an input sample and an output sample coincide.
    period = RATE // gcd(RATE, rate)
    lead = start - max(0, (start - _MARGIN) // period * period)
    head, tail, end = (time * rate // RATE for time in (start, stop, stop + _MARGIN))
    seams: dict[int, Seam] = {}

    def frames() -> Iterator[av.AudioFrame]:
        for at, frame, packet in _frames_from(container, split, (start - lead) * rate // RATE):
            for mark in (head, tail, end):
                if at <= mark < at + frame.samples:
                    seams[mark] = Seam(packet.pos or 0, (packet.pos or 0) + packet.size)
            yield frame
            if end in seams:
                return

    blocks = list(map(mono, in_blocks_of(BLOCK, _without_first(lead, resampled(frames())))))
    if head not in seams:
        raise IrregularError
    if end in seams:
        return Piece(blocks[: split.size // BLOCK], seams[head], seams[tail])
    return Piece(blocks, seams[head], None)


def _frames_from(
    container: InputContainer, split: Split, first: int
) -> Iterator[tuple[int, av.AudioFrame, "av.Packet[av.AudioStream]"]]:
    """Frames that follow each other exactly from the sample `first` on, each with its first sample and its packet."""
    stream = cast(av.AudioStream, container.streams[split.track])
    decoder, rate, at = stream.codec_context, split.format[2], first
    scale = _samples_a_tick(stream, rate)
    if first:
        container.seek(split.origin + int((first - _PRE_ROLL[_codec(stream)] * rate) / scale), stream=stream)
        if _codec(stream) in _NOISY:
            decoder = cast(av.AudioCodecContext, av.CodecContext.create(decoder.name, "r"))
            decoder.extradata = stream.codec_context.extradata
    for packet in packets(container, split.track):
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError:
            continue  # Unless this is the pre-roll or the file's end, the next frame shows the loss.
        for frame in frames:
            if frame.pts is None:
                raise IrregularError
            early = at - round((frame.pts - split.origin) * scale)
            if at == first and early >= frame.samples:
                continue
            if early < 0 or (early and at > first) or format_of(frame) != split.format:
                raise IrregularError
            frame = _trimmed(frame, early) if early else frame
            yield at, frame, packet
            at += frame.samples


def _trimmed(frame: av.AudioFrame, samples: int) -> av.AudioFrame:
    fifo, frame.pts = av.AudioFifo(), None
    fifo.write(frame)
    fifo.read(samples)
    return cast(av.AudioFrame, fifo.read())


def _without_first(samples: int, arrays: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    for array in arrays:
        yield array[samples:]
        samples = max(0, samples - len(array))


def _codec(stream: av.AudioStream) -> str:
    name = stream.codec_context.name
    return "pcm" if name.startswith("pcm_") else name


def _samples_a_tick(stream: av.AudioStream, rate: int) -> float:
    return float((stream.time_base or 1) * rate)
