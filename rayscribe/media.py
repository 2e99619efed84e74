"""Looks into a file without reading all of it."""

from contextlib import suppress
from pathlib import Path

import av
import numpy as np

from engines.audio.container import Upload, open_container
from engines.errors import InputError


def as_upload(recording: Path | bytes) -> Upload:
    """A file is mapped, so only the part that is being read needs memory."""
    if isinstance(recording, bytes):
        return Upload(np.frombuffer(recording, np.uint8))
    data = np.memmap(recording, np.uint8, "r") if recording.stat().st_size else np.zeros(0, np.uint8)
    return Upload(np.asarray(data), recording.name)


def stated_seconds(path: Path) -> float | None:
    """0 if the file does not state its length, and None if it shows no audio."""
    with suppress(av.FFmpegError, InputError, OSError), open_container(as_upload(path)) as container:
        if container.streams.audio:
            return max(0, container.duration or 0) / av.time_base
    return None
