"""The gate for a lower precision: error rates with real weights, on the same windows in each precision."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Annotated

import numpy as np
import typer
from typer import Argument, Option

from benchmarks.workload import WINDOW, flac, read
from engines.embedded import Embedded, local_settings
from engines.options import Options
from rayscribe import corpora
from rayscribe.corpora import Utterance
from rayscribe.media import as_upload
from rayscribe.scoring import Pair, Score


def joined(utterances: Sequence[Utterance]) -> Iterator[Utterance]:
    """The clips packed into full windows, longest first. A short clip costs the encoder as much as a full one."""
    windows: list[list[tuple[np.ndarray, Utterance]]] = []
    for clip in sorted(((read(each.recording), each) for each in utterances), key=lambda clip: -len(clip[0])):
        roomy = (window for window in windows if sum(len(samples) for samples, _ in [*window, clip]) <= WINDOW)
        if window := next(roomy, None):
            window.append(clip)
        else:
            windows.append([clip])
    for window in windows:
        samples, parts = zip(*window, strict=True)
        yield Utterance(parts[0].id, flac(np.concatenate(samples)), " ".join(p.text for p in parts), parts[0].language)


async def recognize(pipeline: Embedded, utterance: Utterance) -> Pair:
    language = utterance.language or "en"
    options = Options(languages=(language,) * ("language" in pipeline.abilities.options))
    transcript = await pipeline.transcribe(as_upload(utterance.recording), options)
    return Pair(utterance.id, utterance.text, transcript.text, language)


def main(
    sources: Annotated[list[str], Argument(help="Corpora that `rayscribe eval` reads. Commas join several as one.")],
    precision: Annotated[list[str], Option(help="May be repeated.")],
    model: str = "auto",
    join: Annotated[bool, Option(help="Pack the clips into full windows.")] = False,
) -> None:
    loaded = {source: [each for part in source.split(",") for each in corpora.load(part)] for source in sources}
    sets = {source: list(joined(utterances)) if join else utterances for source, utterances in loaded.items()}

    async def score(pipeline: Embedded) -> None:
        for source, utterances in sets.items():
            pairs = await asyncio.gather(*(recognize(pipeline, utterance) for utterance in utterances))
            name = " + ".join(map(corpora.name_of, source.split(",")))
            print(f"| {pipeline.settings.precision} | {name} | {Score(pairs, 'auto').summary} |", flush=True)

    for each in precision:
        with Embedded(local_settings({"model": model, "precision": each})) as pipeline:
            asyncio.run(score(pipeline))


if __name__ == "__main__":
    typer.run(main)
