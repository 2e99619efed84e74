"""Opens an upload with FFmpeg's libraries, and chooses its audio tracks."""

import io
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import av
import numpy as np
from av.container import InputContainer
from av.stream import Discard, Disposition

from engines.errors import InputError

_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
"""Before version 19, PyAV refuses a file whose tags are not UTF-8."""

_TELEPHONE_FORMATS = {"ul": "mulaw", "ulaw": "mulaw", "mulaw": "mulaw", "al": "alaw", "alaw": "alaw"}
_BARE_SAMPLES = ("sb", "sw", "ub", "uw")
_ALTERNATIVE = Disposition.comment | Disposition.dub | Disposition.hearing_impaired | Disposition.visual_impaired
_MOST_TRACKS = 8


@dataclass(frozen=True)
class Upload:
    data: np.ndarray
    """The file's bytes. An array crosses between processes with no copy."""
    name: str = ""

    @property
    def extension(self) -> str:
        found = re.search(r"\.([a-z0-9]{1,8})$", self.name.lower())
        return found[1] if found else ""


class _Reader:
    def __init__(self, upload: Upload) -> None:
        self._data, self._at = upload.data, 0
        # FFmpeg goes by content, and by extension only for formats with no header, such as .g722.
        self.name = f"upload.{upload.extension}"

    def read(self, size: int = -1) -> bytes:
        chunk = self._data[self._at :][: None if size < 0 else size].tobytes()
        self._at += len(chunk)
        return chunk

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, (0, self._at, len(self._data))[whence] + offset)
        return self._at

    def tell(self) -> int:
        return self._at


def open_container(upload: Upload) -> InputContainer:
    if not len(upload.data):
        raise InputError("The file is empty.", "file")
    # With no protocol allowed, a playlist can name neither another file nor a URL.
    options, format = {"protocol_whitelist": "none"}, None
    if upload.data[:4].tobytes() == b"RIFF":
        if upload.data[8:12].tobytes() == b"WAVE":
            # FFmpeg would search 32 packets for another codec disguised as PCM, which takes up to 30 ms.
            options["max_probe_packets"] = "4"
        if _wav_understates_length(upload.data):
            options["ignore_length"] = "1"
    elif format := _TELEPHONE_FORMATS.get(upload.extension):
        options["sample_rate"] = "8000"
    elif upload.extension in _BARE_SAMPLES:
        raise InputError("The file has no header to give its sample rate. Send it as WAV.", "file")
    return av.open(_Reader(upload), "r", format, container_options=options, **_ANY_TAGS)


def speech_tracks(container: InputContainer) -> list[av.AudioStream]:
    """The main track, then those recorded with it, as for each side of a call. Not dubs or commentaries."""
    if not container.streams.audio:
        raise InputError("The file has no audio track.", "file")
    main = container.streams.best("audio")
    if not isinstance(main, av.AudioStream) or main.codec_context is None:
        raise InputError("The file's audio track is in a codec that FFmpeg cannot decode.", "file")
    others = [
        track
        for track in container.streams.audio
        if track.index != main.index
        and track.codec_context
        and track.language == main.language
        and not track.disposition & _ALTERNATIVE
    ]
    return [main, *others][:_MOST_TRACKS]


def packets(container: InputContainer, track: int) -> Iterator["av.Packet[av.AudioStream]"]:
    """One track's packets. FFmpeg is told to pass over the others, which in a video are most of the bytes."""
    for stream in container.streams:
        if stream.index != track:
            stream.discard = Discard.all
    return container.demux(cast(av.AudioStream, container.streams[track]))


def _wav_understates_length(data: np.ndarray) -> bool:
    """Whether samples, not tags, follow the stated end. Recorders that are cut off leave that."""
    at, past_samples = 12, False
    while at + 8 <= len(data):
        name, size = struct.unpack_from("<4sI", data.data, at)
        if past_samples:
            is_chunk = re.fullmatch(rb"[\w ]{4}", name) and name != b"RIFF" and at + size <= len(data)
            return not (is_chunk or name.startswith((b"ID3", b"TAG")))
        if not size and name != b"data":
            break
        at, past_samples = at + 8 + size + size % 2, name == b"data"
    return False
