"""What a contestant is given, and what it reports."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Run:
    model: str
    device: str
    speech: str
    windows: int
    concurrency: int
    peer_batch: int
    settings: dict[str, Any]
    fields: dict[str, Any]


@dataclass(frozen=True)
class Result:
    windows_a_second: float
    seconds_alone: float
    note: str
