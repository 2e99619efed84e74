"""Finds the recordings among a command's files, folders and standard input."""

import mimetypes
import os
import shutil
import sys
import tempfile
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from engines.errors import InputError

STANDARD_INPUT = Path("-")

_MEDIA = (
    ".3gp .aac .ac3 .aif .aiff .al .alaw .amr .ape .au .avi .caf .flac .flv .g722 .gsm .m4a .m4b .m4v .mka .mkv .mov "
    ".mp2 .mp3 .mp4 .mpeg .mpg .mts .mulaw .oga .ogg .ogv .opus .sph .ul .ulaw .w64 .wav .webm .wma .wmv .wv"
)
_SYSTEM_FOLDERS = ("$RECYCLE.BIN", "@eaDir", "System Volume Information", "lost+found")


@dataclass(frozen=True)
class Source:
    label: Path
    """As the user would write it."""
    path: Path
    """Where to read it."""
    origin: Path | None
    """Its one absolute path. A pipe has none."""
    name: Path
    """From the given file or folder's own name on."""


class Found:
    def __init__(self, given: Sequence[Path], spools: ExitStack) -> None:
        """`spools` holds the copies of what comes through pipes."""
        self.sources: list[Source] = []
        self.unreadable: dict[Path, OSError] = {}
        self.passed_over: Counter[str] = Counter()
        """By extension."""
        self._seen: set[Path] = set()
        self._folders: deque[tuple[Path, Path]] = deque()
        for path in dict.fromkeys(given):
            if path == STANDARD_INPUT:
                if sys.stdin.isatty():
                    raise InputError("`-` reads a recording from a pipe, but standard input is a terminal.")
                self.sources.append(Source(path, _spooled(sys.stdin.buffer, spools), None, Path("stdin")))
            elif path.is_dir():
                self._folders.append((path, Path(path.resolve().name)))
            elif path.is_file() and path.absolute().parent not in (Path("/dev"), Path("/dev/fd")):
                self._add(path, Path(path.name))
            else:
                with path.open("rb") as pipe:
                    self.sources.append(Source(path, _spooled(pipe, spools), None, Path(path.name)))
        while self._folders:
            self._walk(*self._folders.popleft())

    def _add(self, path: Path, name: Path) -> None:
        if (origin := path.parent.resolve() / path.name) not in self._seen:
            self._seen.add(origin)
            self.sources.append(Source(path, path, origin, name))

    def _walk(self, folder: Path, name: Path) -> None:
        """Linked folders come last, so that one which is also there itself goes by its own name."""
        if (real := folder.resolve()) in self._seen:
            return
        self._seen.add(real)
        try:
            children = sorted(folder.iterdir())
        except OSError as error:
            self.unreadable[folder] = error
            return
        for child in children:
            if child.name.startswith(".") or child.name in _SYSTEM_FOLDERS:
                continue
            try:
                if not child.is_dir():
                    if _is_recording(child):
                        self._add(child, name / child.name)
                    else:
                        self.passed_over[child.suffix.lower()] += 1
                elif not child.is_symlink():
                    self._walk(child, name / child.name)
                elif not real.is_relative_to(child.resolve()):  # A link upwards would bring in all that is beside.
                    self._folders.append((child, name / child.name))
            except OSError as error:
                self.unreadable[child] = error


def _is_recording(path: Path) -> bool:
    """By name where that tells, so that a damaged recording is reported. Otherwise by content."""
    if path.suffix.lower() in _MEDIA.split():
        return path.is_file() or not os.path.exists(path)
    kind = mimetypes.types_map.get(path.suffix.lower(), "")
    if not path.is_file() or kind.startswith(("image/", "text/plain", "application/json", "application/pdf")):
        return False
    from rayscribe.media import stated_seconds

    return stated_seconds(path) is not None


def _spooled(pipe: IO[bytes], spools: ExitStack) -> Path:
    """A recording is read more than once, and not in order. The copy has no name, so it cannot be left behind."""
    copy = spools.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(pipe, copy)
    copy.seek(0)
    return Path(f"/dev/fd/{copy.fileno()}")
