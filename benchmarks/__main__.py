"""Runs each contestant in turn, in a process of its own, and prints one table."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import torch
import typer
from typer import Option

from benchmarks import ours, peers
from benchmarks.cases import CASES
from benchmarks.results import Run, isolated, pairs
from benchmarks.workload import SHAPES, save_random_model

CONTESTANTS = {
    "transformers": peers.transformers,
    "ctranslate2": peers.ctranslate2,
    "embedded": ours.embedded,
    "served": ours.served,
}


def main(
    model: Annotated[
        str | None, Option(help="A checkpoint, or large-v3 or turbo for random weights of that shape.")
    ] = None,
    speech: Annotated[str, Option(help="A corpus that `rayscribe eval` reads.")] = "samples",
    only: Annotated[list[str] | None, Option(help=f"One of {', '.join(CONTESTANTS)}. May be repeated.")] = None,
    case: Annotated[list[str] | None, Option(help=f"Besides throughput: {', '.join(CASES)}, or all.")] = None,
    plot: Annotated[Path | None, Option(help="Where `arrivals` draws latency against throughput.")] = None,
    windows: Annotated[int | None, Option(help="Timed windows: 4000 on a GPU, 32 on a CPU.")] = None,
    concurrency: Annotated[int | None, Option(help="Clients: 512 on a GPU, 8 on a CPU.")] = None,
    setting: Annotated[list[str] | None, Option(help="A setting of Rayscribe's, as key=value.")] = None,
    field: Annotated[list[str] | None, Option(help="A request field, as key=value.")] = None,
) -> None:
    """Measure windows a second, and by default one window's latency."""
    gpu = torch.cuda.is_available()
    name = model or ("large-v3" if gpu else "openai/whisper-base")
    machine = f"{torch.cuda.get_device_name()}, " if gpu else ""
    weights = "random" if name in SHAPES else "its own"
    print(f"{name}, {weights} weights, forced lengths. {machine}{os.cpu_count()} cores.\n")
    print("| | case | result | |\n|---|---|---|---|", flush=True)
    with TemporaryDirectory() as folder:
        run = Run(
            model=str(isolated(save_random_model, Path(folder), **SHAPES[name])) if name in SHAPES else name,
            device="cuda" if gpu else "cpu",
            speech=speech,
            windows=windows or (4000 if gpu else 32),
            concurrency=concurrency or (512 if gpu else 8),
            peer_batch=128 if gpu else 8,
            settings=pairs(setting),
            fields=pairs(field),
            cases=list(CASES) if case == ["all"] else case or ["alone"],
            plot=plot,
        )
        for contestant in only or CONTESTANTS:
            isolated(CONTESTANTS[contestant], run)


if __name__ == "__main__":
    typer.run(main)
