"""What each output was made from. Only this tells a finished output from a stale one, and both from the user's own."""

import fcntl
import json
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from engines.errors import ConfigError

NAME = ".rayscribe.jsonl"
_PARTIAL = ".rayscribe.part"


class Entry(NamedTuple):
    stem: str
    suffix: str
    """With `stem`, the output's path in the folder."""
    origin: str
    """The recording's path. Empty for a pipe."""
    stamp: str
    """The recording's size and times. While they hold, it is not read again for its digest."""
    audio: str
    recipe: str
    content: str
    """Like `audio` and `recipe`, a digest."""


class Ledger:
    """An entry is added before its output appears, so a run that is killed leaves no output unaccounted for."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path, self._is_new = folder, folder / NAME, not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise ConfigError(f"Another run is writing to {folder}. Wait, or give another --output-dir.") from None
        self.entries: defaultdict[str, list[Entry]] = defaultdict(list)
        """By output, the oldest first. There are several only after a kill."""
        self._file.seek(0)
        for line in self._file:
            with suppress(TypeError, ValueError):  # A kill can cut a line short.
                entry = Entry(**json.loads(line))
                self.entries[entry.stem + entry.suffix].append(entry)

    def write(self, entry: Entry, content: bytes) -> None:
        self._file.write(b"\n" + _line(entry))
        self._file.flush()
        os.fsync(self._file.fileno())
        _replace(self._folder / (entry.stem + entry.suffix), content)
        self.entries[entry.stem + entry.suffix] = [entry]

    def hand_over(self, outputs: Iterable[str], origin: str) -> None:
        """To their recording in its new place."""
        for output in filter(self.entries.__contains__, outputs):
            self.entries[output] = [entry._replace(origin=origin, stamp="") for entry in self.entries[output]]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            if lines := [_line(entry) for _, entries in sorted(self.entries.items()) for entry in entries]:
                _replace(self._path, b"".join(lines))
            else:
                self._path.unlink()
        if self._is_new and not any(self._folder.iterdir()):
            self._folder.rmdir()


def _line(entry: Entry) -> bytes:
    return json.dumps(entry._asdict()).encode() + b"\n"


def _replace(path: Path, content: bytes) -> None:
    """The partial file has one name in each folder, so the next run takes up what a kill leaves."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(_PARTIAL)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
