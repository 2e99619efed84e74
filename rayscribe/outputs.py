"""Names each recording's outputs, and decides which of them are still to be made."""

import hashlib
import os
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path
from threading import Lock

from engines.errors import InputError
from rayscribe.formats import SUFFIXES
from rayscribe.ledger import Entry, Ledger
from rayscribe.sources import Source

_MOST_NAME_BYTES = 230
"""File systems allow 255, and a number and a suffix may follow."""


@dataclass
class Job:
    source: Source
    stem: str = ""
    formats: list[str] = field(default_factory=list)
    """Those that are still to be made."""
    audio: str = ""
    """The recording's digest, once it is known."""

    def __post_init__(self) -> None:
        self.size, self.stamp = self.source.path.stat().st_size, self._stamp_now()

    @cached_property
    def origin(self) -> str:
        return str(self.source.origin or "")

    def digest(self) -> str:
        self.audio = self.audio or _file_digest(self.source.path)
        return self.audio

    def is_of(self, entry: Entry) -> bool:
        if self.stamp and (entry.origin, entry.stamp) == (self.origin, self.stamp):
            self.audio = entry.audio
        return self.digest() == entry.audio

    def check_unchanged(self) -> None:
        if self._stamp_now() != self.stamp:
            raise InputError("It changed during the run. Run again once it is complete.", "file")

    def _stamp_now(self) -> str:
        """A copy can keep the size and the time of modification, but not the time of change."""
        now = self.source.path.stat()
        return f"{now.st_size} {now.st_mtime_ns} {now.st_ctime_ns}" if self.origin else ""


class Outputs:
    def __init__(
        self, folder: Path, ledger: Ledger, recipes: Mapping[str, str], sources: Sequence[Source], overwrite: bool
    ) -> None:
        """`recipes` has the formats that are wanted."""
        self._folder, self._ledger, self._overwrite = folder, ledger, overwrite
        self._recipes = {format: _digest(recipe.encode()) for format, recipe in recipes.items()}
        self._inputs = {os.path.realpath(source.path) for source in sources}
        self._roots, self._writing = (folder.resolve(), Path.cwd()), Lock()
        known = [entry for entries in ledger.entries.values() for entry in entries]
        self._stems = {entry.origin: entry.stem for entry in known if entry.origin}
        self._owners: dict[str, Entry | None] = {key: entry for entry in known for key in _keys(entry.stem)}
        """None for a name that was given out in this run."""

    def plan(self, source: Source) -> Job:
        job = Job(source)
        job.stem = self._stems.get(job.origin, "")
        if not job.stem:
            job.stem = self._free_stem(job)
            self._ledger.hand_over([job.stem + suffix for suffix in SUFFIXES.values()], job.origin)
        self._owners |= dict.fromkeys(_keys(job.stem))
        job.formats = [format for format in self._recipes if self._is_due(job, format)]
        return job

    def write(self, job: Job, contents: Mapping[str, str]) -> None:
        with self._writing:
            for format, text in contents.items():
                if self._is_due(job, format):  # The user has had time to put a file there.
                    content, recipe = text.encode(), self._recipes[format]
                    made = (job.origin, job.stamp, job.digest(), recipe, _digest(content))
                    self._ledger.write(Entry(job.stem, SUFFIXES[format], *made), content)

    def _free_stem(self, job: Job) -> str:
        origin = job.source.origin
        inside = (origin.relative_to(root) for root in self._roots if origin and origin.is_relative_to(root))
        name = next(inside, job.source.name)
        if len(encoded := os.fsencode(name.name)) > _MOST_NAME_BYTES:
            name = name.parent / encoded[:_MOST_NAME_BYTES].decode(errors="ignore")
        stems = (f"{name}~{number}" if number > 1 else str(name) for number in count(1))
        return next(stem for stem in stems if self._may_take(job, stem))

    def _may_take(self, job: Job, stem: str) -> bool:
        """A name stays with its recording, and follows one that has moved."""
        return all(
            owner and owner.stem == stem and not os.path.lexists(owner.origin) and job.is_of(owner)
            for owner in {self._owners[key] for key in _keys(stem) if key in self._owners}
        )

    def _is_due(self, job: Job, format: str) -> bool:
        name = job.stem + SUFFIXES[format]
        if not os.path.lexists(path := self._folder / name):
            return True
        content, entries = _file_digest(path) if path.is_file() else "", self._ledger.entries.get(name, [])
        untouched = [entry for entry in entries if entry.content == content]
        if not self._overwrite:
            # With none untouched, the user has corrected it.
            for entry in (untouched or entries)[-1:]:
                if content and entry.recipe == self._recipes[format] and job.is_of(entry):
                    self._ledger.entries[name] = [entry._replace(stamp=job.stamp)]
                    return False
            if not untouched:
                why = "is out of date, but has been edited" if entries else "was not written by this command"
                raise InputError(f"{path} {why}. Move it, or give --overwrite.", "file")
        if os.path.realpath(path) in self._inputs:
            raise InputError(f"Its output would replace {path}, which is an input.", "file")
        return True


def _keys(stem: str) -> list[str]:
    """Its outputs' names, as a file system that ignores case and the spelling of accents sees them."""
    return [unicodedata.normalize("NFC", stem.casefold()) + suffix for suffix in SUFFIXES.values()]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
