"""Parakeet on a corpus's clips as they are, in seconds of audio a second, beside transformers."""

import asyncio
import shutil
import sys
import time
import warnings
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import numpy as np
import torch
import typer
from typer import Option

from benchmarks.ours import embedded_sender
from benchmarks.results import isolated, pairs, report
from benchmarks.workload import flac, read
from engines.audio import RATE
from engines.audio.container import Upload
from engines.embedded import Embedded, local_settings
from engines.hub import fetch
from engines.options import Job, Options
from engines.parakeet.features import NormalisedLogMel
from rayscribe import corpora
from rayscribe.load import Load, Send, sender

MODEL = "nvidia/parakeet-tdt-0.6b-v3"


@dataclass(frozen=True)
class Run:
    settings: dict[str, Any]
    clips: list[np.ndarray]
    count: int
    clients: int
    on_gpu: bool

    def report(self, contestant: str, case: str, count: int, seconds: float, note: str) -> None:
        audio = sum(map(len, islice(cycle(self.clips), count))) / RATE
        report(contestant, case, f"{audio / seconds:,.1f}× real time", f"{count / seconds:.4g} clips/s; {note}")


def save_random_model(folder: Path, forced: bool = True, **encoder_changes: object) -> Path:
    """Seeded random weights. If `forced`, every step gives a token and moves on two frames.

    That is 6.25 steps and 6.25 tokens a second. On read speech the trained model takes 5.9 steps and gives 4.9 tokens.
    """
    from transformers import ParakeetForTDT, ParakeetTDTConfig

    source = fetch(MODEL, ["*.json"])
    config = ParakeetTDTConfig.from_pretrained(source)
    config.encoder_config.update(encoder_changes)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = ParakeetForTDT(config).requires_grad_(False)
    if forced:
        model.joint.head.bias[:300] = model.joint.head.bias[config.blank_token_id] = -100  # Control tokens.
        model.joint.head.bias[config.vocab_size + config.durations.index(2)] = 100
    model.half().save_pretrained(folder)
    for path in source.glob("*.json"):
        if path.name != "config.json":
            shutil.copyfile(path, folder / path.name)
    return folder


def transformers(run: Run) -> None:
    """At its best: sorted by length, from features that are already on the device, in the best of three batch sizes."""
    from transformers import ParakeetForTDT

    warnings.simplefilter("ignore")
    device, dtype = ("cuda", torch.float16) if run.on_gpu else ("cpu", torch.float32)
    model = ParakeetForTDT.from_pretrained(run.settings["model"], dtype=dtype).to(device).eval()
    extract = NormalisedLogMel(model.config.encoder_config.num_mel_bins, torch.device(device), dtype)
    features = [each[:, :-1] for each in extract(run.clips)]
    count, results = min(run.count, 2048), []
    ordered = sorted(islice(cycle(features), count), key=len)
    for size in (128, 256, 512) if run.on_gpu else (8,):
        groups = [ordered[start : start + size] for start in range(0, count, size)]
        padded = [torch.nn.utils.rnn.pad_sequence(group, batch_first=True) for group in groups]
        for _ in range(2 if run.on_gpu else 1):
            start = time.perf_counter()
            for batch in padded:
                model.generate(batch, attention_mask=batch.any(2)).sequences.tolist()
            results.append((time.perf_counter() - start, size))
    run.report("transformers", "from features", count, min(results)[0], f"batch {min(results)[1]}")


def embedded(run: Run) -> None:
    async def from_samples(count: int, clients: int) -> tuple[float, int]:
        async def client() -> int:
            tokens = 0
            for clip in clips:
                decoded = await pipeline.run_stages(clip, Job(options, len(clip) / RATE, 0, False, 0))
                tokens += sum(len(segment.tokens) for segment in decoded.segments)
            return tokens

        clips, options, start = islice(cycle(run.clips), count), Options(), time.perf_counter()
        tokens = sum(await asyncio.gather(*(client() for _ in range(clients))))
        return time.perf_counter() - start, tokens

    async def measure() -> None:
        await from_samples(run.clients * 2, run.clients)
        seconds, tokens = await from_samples(run.count, run.clients)
        run.report("embedded", "from samples", run.count, seconds, f"{tokens / run.count:.1f} tokens a clip")
        await _from_files("embedded", run, embedded_sender(pipeline, {}))

    with Embedded(local_settings(run.settings)) as pipeline:
        asyncio.run(measure())


def served(run: Run) -> None:
    from deployments.launch import serving_settings

    async def measure() -> None:
        async with sender(server.url, []) as send:
            await _from_files("served", run, send)

    with serving_settings(run.settings, sys.stderr) as server:
        asyncio.run(measure())


async def _from_files(contestant: str, run: Run, send: Send) -> None:
    uploads = [Upload(np.frombuffer(flac(clip), np.uint8)) for clip in run.clips]
    count, clients = (run.count // 5, run.clients // 6) if run.on_gpu else (run.count, run.clients)
    await Load(send, uploads, 2 * clients).from_clients(clients)
    load, alone = await Load(send, uploads, count).from_clients(clients), await Load(send, uploads, 9).from_clients(1)
    assert not load.failures, load.summary
    note = f"mean batch: {load.mean_batches}; {alone.percentile(50):.0f} ms alone: {alone.stage_shares}"
    run.report(contestant, "from FLAC files", count, count / load.rate, note)


CONTESTANTS = {"transformers": transformers, "embedded": embedded, "served": served}


def main(
    speech: Annotated[list[str], typer.Argument(help="Corpora that `rayscribe eval` reads.")],
    model: Annotated[str, Option(help="A checkpoint, or `random` for random weights of its shape.")] = MODEL,
    only: Annotated[list[str] | None, Option(help=f"One of {', '.join(CONTESTANTS)}. May be repeated.")] = None,
    clips: Annotated[int | None, Option(help="Timed clips: 20,000 on a GPU, and each clip once on a CPU.")] = None,
    setting: Annotated[list[str] | None, Option(help="A setting of Rayscribe's, as key=value.")] = None,
) -> None:
    audio = [read(each.recording)[: 30 * RATE] for source in speech for each in corpora.load(source)]
    gpu, settings = torch.cuda.is_available(), {"model": model, **pairs(setting)}
    print(f"{model}, {len(audio)} clips of {sum(map(len, audio)) / len(audio) / RATE:.1f} s on average.\n", flush=True)
    with TemporaryDirectory() as folder:
        if model == "random":
            settings["model"] = str(isolated(save_random_model, Path(folder)))
        run = Run(settings, audio, clips or (20_000 if gpu else len(audio)), 1536 if gpu else 8, gpu)
        for contestant in only or CONTESTANTS:
            isolated(CONTESTANTS[contestant], run)


if __name__ == "__main__":
    typer.run(main)
