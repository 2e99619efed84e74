"""Shows how far a run is: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

_LINE_SECONDS = 30
"""Between plain lines while no file ends."""


def tell(line: str) -> None:
    """A file's name may hold anything, even a terminal's control codes."""
    print("".join(each if each.isprintable() else ascii(each)[1:-1] for each in line), file=sys.stderr)


class Meter:
    def __init__(self, seconds: Mapping[Path, float], has_lines: bool = True) -> None:
        """`seconds` is each recording's length, as far as that is known."""
        self._seconds, self._reached = seconds, dict.fromkeys(seconds, 0.0)
        self._total, self._done, self._ended = sum(seconds.values()), 0.0, 0
        self._start = self._told_at = time.monotonic()
        console = Console(stderr=True)
        self._has_lines = has_lines and not console.is_interactive
        columns = (BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), "{task.description}")
        self._bar = Progress(
            *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_interactive
        )
        self._task = self._bar.add_task(self._state(), total=None)

    def reach(self, label: Path, seconds: float) -> None:
        self._move(label, seconds)
        if time.monotonic() > self._told_at + _LINE_SECONDS:
            self._line(f"{label} is at {timedelta(seconds=round(seconds))}")

    def finish(self, label: Path) -> None:
        self._ended += 1
        self._move(label, self._seconds[label])
        self._line(str(label))

    def drop(self, label: Path) -> None:
        """What a failed recording had left took no time, so it must not count as speed."""
        self._ended += 1
        self._total -= self._seconds[label] - self._reached[label]
        self._move(label, self._reached[label])

    def _move(self, label: Path, seconds: float) -> None:
        seconds = min(seconds, self._seconds[label])
        self._done += seconds - self._reached[label]
        self._reached[label] = seconds
        total = self._total if self._done else None
        self._bar.update(self._task, total=total, completed=self._done, description=self._state())

    def _state(self) -> str:
        files = f"{self._ended}/{len(self._seconds)} files"
        if self._done < 0.01:
            return files
        left = (time.monotonic() - self._start) * max(0, self._total - self._done) / self._done
        return f"{files}, {timedelta(seconds=round(left))} left"

    def _line(self, text: str) -> None:
        self._told_at = time.monotonic()
        if self._has_lines:
            tell(f"[{self._state()}] {text}")

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
