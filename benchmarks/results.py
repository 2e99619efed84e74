"""What a contestant is given, and what it reports."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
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
    cases: list[str]
    plot: Path | None


def isolated(function: Any, *args: Any, **kwargs: Any) -> Any:
    """A new process gives back all of the GPU's memory when it ends."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args, **kwargs).result()


def pairs(items: list[str] | None) -> dict[str, Any]:
    return dict(item.split("=", 1) for item in items or [])


def report(contestant: str, case: str, figure: str, note: str = "") -> None:
    print(f"| {contestant} | {case} | {figure} | {note} |", flush=True)
