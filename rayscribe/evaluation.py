"""Runs a corpus through a target, against the clock."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm.asyncio import tqdm

from engines.errors import InputError, ServiceError
from engines.languages import language_code
from rayscribe.corpora import Utterance
from rayscribe.scoring import Pair, Score
from rayscribe.targets import Connection, ServerError


@dataclass(frozen=True)
class Recognized:
    pairs: list[Pair]
    audio_seconds: float
    elapsed: float
    method: str

    @property
    def summary(self) -> str:
        factor = self.elapsed / max(self.audio_seconds, 1e-9)
        return (
            f"RTF {factor:.4g} ({1 / factor:.1f}x real time: {self.audio_seconds:.1f} s of audio "
            f"in {self.elapsed:.1f} s; {self.method})"
        )


async def recognize(
    target: Connection,
    utterances: Sequence[Utterance],
    language: str | None,
    beam_size: int,
    batch_size: int,
    warmup: int,
) -> Recognized:
    room = asyncio.Semaphore(batch_size)
    takes_language = "language" in target.options
    given = language_code(language) if language not in (None, "auto") else None

    async def recognize_one(utterance: Utterance) -> tuple[Pair, float]:
        fields = {"language": language or (utterance.language if takes_language else ""), "beam_size": beam_size}
        async with room:
            try:
                reply = await target.ask(utterance.recording, fields, "transcribe", lambda _: None)
            except (InputError, ServerError, ServiceError) as error:
                raise InputError(f"{utterance.id}: {error}") from None
        spoken = given or utterance.language or next((heard["code"] for heard in reply["languages"]), "en")
        return Pair(utterance.id, utterance.text, reply["text"], spoken), reply["usage"]["seconds"]

    await asyncio.gather(*map(recognize_one, utterances[:warmup]))
    start = time.perf_counter()
    results = await tqdm.gather(*map(recognize_one, utterances), unit="file", disable=None, leave=False)
    elapsed = time.perf_counter() - start
    method = f"{len(results)} recordings, batch size {batch_size}, beam size {beam_size}, warm-up {warmup}"
    return Recognized([pair for pair, _ in results], sum(seconds for _, seconds in results), elapsed, method)


def write_reports(folder: Path, name: str, score: Score, recognized: Recognized) -> None:
    reports = {"recogs": score.recognitions(), "errs": score.error_report(), "rtf": f"{recognized.summary}\n"}
    for kind, report in reports.items():
        (folder / f"{kind}-{name}.txt").write_text(report, "utf-8")
