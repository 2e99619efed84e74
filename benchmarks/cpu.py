"""The served graph beside faster-whisper in int8, on a CPU: a corpus as separate clips, and as one long file."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import numpy as np
import openai
import typer
from typer import Argument, Option

from benchmarks.results import pairs
from benchmarks.workload import flac, read
from deployments.launch import serving_settings
from engines import backends, clip
from engines.audio import RATE
from rayscribe import corpora
from rayscribe.scoring import Pair, Score

CLIENTS = 8
ORDERS = 4
"""Long files, one after another, of the clips in different orders. Where the cuts fall moves WER by up to a point."""

type Transcribe = Callable[[bytes], str]


@dataclass(frozen=True)
class Case:
    name: str
    files: Sequence[bytes]
    texts: Sequence[str]
    seconds: float
    language: str
    clients: int

    def measure(self, contestant: str, transcribe: Transcribe) -> float:
        """Prints a row, and returns the speed in times real time."""
        with ThreadPoolExecutor(self.clients) as clients:
            list(clients.map(transcribe, [flac(clip.samples())] * 2))
            start = time.perf_counter()
            heard = list(clients.map(transcribe, self.files))
            speed = self.seconds / (time.perf_counter() - start)
        scored = [Pair("", *texts, self.language) for texts in zip(self.texts, heard, strict=True)]
        each = [f"{Score([pair], 'auto').percent:.2f}%" for pair in scored] if self.clients == 1 else []
        print(f"| {self.name} | {contestant} | {speed:.1f} | {Score(scored, 'auto').summary}", *each, "|", flush=True)
        return speed


def cases(source: str, limit: int | None) -> Iterator[Case]:
    utterances = corpora.load(source, limit=limit)
    clips, texts = [read(each.recording) for each in utterances], [each.text for each in utterances]
    seconds, language = sum(map(len, clips)) / RATE, utterances[0].language or "en"
    yield Case("clips", list(map(flac, clips)), texts, seconds, language, CLIENTS)
    orders = [np.roll(range(len(clips)), -(turn * len(clips) // ORDERS))[:: (-1) ** turn] for turn in range(ORDERS)]
    files = [flac(np.concatenate([clips[index] for index in order])) for order in orders]
    joined = [" ".join(texts[index] for index in order) for order in orders]
    yield Case("long", files, joined, ORDERS * seconds, language, clients=1)


def served(chosen: Sequence[Case], settings: dict[str, Any]) -> dict[str, float]:
    def transcribe(language: str, file: bytes) -> str:
        return client.audio.transcriptions.create(file=file, model="whisper-1", language=language).text

    with serving_settings(settings, sys.stderr) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", timeout=None, max_retries=0)
        return {case.name: case.measure("Rayscribe, served", partial(transcribe, case.language)) for case in chosen}


def faster_whisper(chosen: Sequence[Case], model: str) -> dict[str, float]:
    """Its best speed in each case. It runs in this process, and so pays for no HTTP."""
    backends.onnxruntime()  # Its speech detector would import it with telemetry on.
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    def transcribe(engine: Any, options: dict[str, Any], file: bytes) -> str:
        segments, _ = engine.transcribe(read(file), beam_size=1, without_timestamps=True, **options)
        return "".join(segment.text for segment in segments)

    def speeds(case: Case) -> Iterator[float]:
        # Clips can have a worker for each core. One file is one worker's job, and its batches can be of any size.
        many = case.clients > 1
        for workers, batch in [(cores, 0), (1, 0)] if many else [(1, 8), (1, 16)]:
            engine = WhisperModel(converted, "cpu", 0, "int8", cpu_threads=cores // workers, num_workers=workers)
            name, options = f"faster-whisper, {workers} × {cores // workers} threads", {"language": case.language}
            if batch:
                engine, name = BatchedInferencePipeline(engine), f"{name}, batches of {batch}"
            yield case.measure(name, partial(transcribe, engine, options | ({"batch_size": batch} if batch else {})))

    cores = os.cpu_count() or 1
    with TemporaryDirectory() as folder:
        converter = TransformersConverter(model, copy_files=["tokenizer.json", "preprocessor_config.json"])
        converted = converter.convert(str(Path(folder, "model")), quantization="int8")
        return {case.name: max(speeds(case)) for case in chosen}


def main(
    source: Annotated[str, Argument(help="A corpus in one language that `rayscribe eval` reads.")],
    model: str = "openai/whisper-base",
    limit: Annotated[int | None, Option(help="Use only so many of its clips.")] = None,
    case: Annotated[list[str] | None, Option(help="clips or long. By default both.")] = None,
    setting: Annotated[list[str] | None, Option(help="A setting of Rayscribe's, as key=value.")] = None,
) -> None:
    chosen = [each for each in cases(source, limit) if not case or each.name in case]
    print(f"{model}, greedy, {chosen[0].seconds:.0f} s of audio, {os.cpu_count()} cores.\n")
    print("| case | | times real time | errors |\n|---|---|---|---|")
    ours = served(chosen, {"model": model, "device": "cpu"} | pairs(setting))
    peer = faster_whisper(chosen, model)
    print("\n" + "\n".join(f"{name}: {ours[name] / peer[name]:.2f} times faster-whisper's best" for name in ours))


if __name__ == "__main__":
    typer.run(main)
