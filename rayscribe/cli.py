"""The commands. Each imports what it needs when it runs, so that --help is quick."""

import asyncio
import logging
import sys
from collections.abc import Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from engines.errors import ConfigError, InputError, ServiceError
from rayscribe.formats import Order
from rayscribe.targets import ServerError, Target, open_target

app = typer.Typer(help="Speech to text.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Format = StrEnum("Format", ["text", "json", "verbose_json", "srt", "vtt"])
Backend = StrEnum("Backend", ["torch", "onnx", "tensorrt"])
Precision = StrEnum("Precision", ["fp32", "fp16", "bf16", "fp8", "int8"])
Metric = StrEnum("Metric", ["auto", "wer", "cer"])

Url = Annotated[
    str | None,
    Option(envvar="RAYSCRIBE_URL", help="A server, such as http://127.0.0.1:8000. Without it the model runs here."),
]
Model = Annotated[str | None, Option(help="A hub name or a folder. With --url or --config, any name that it serves.")]
Config = Annotated[Path | None, Option(help="A Serve config whose settings to use when the model runs here.")]
BeamSize = Annotated[int, Option(help="Above 1, beam search.")]
Wait = Annotated[float, Option(min=0, help="Seconds to wait for a server that has gone down.")]


@app.command()
def transcribe(
    inputs: Annotated[
        list[Path],
        Argument(
            exists=True, readable=False, allow_dash=True, help="Audio or video files, folders, or - for standard input."
        ),
    ],
    url: Url = None,
    model: Model = None,
    config: Config = None,
    format: Annotated[list[Format] | None, Option("--format", "-f", help="May be repeated. By default text.")] = None,
    output_dir: Annotated[
        Path | None, Option("--output-dir", "-o", file_okay=False, help="Where files go. By default ./transcripts.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Redo finished outputs, and replace any file of the same name.")
    ] = False,
    language: Annotated[str, Option(help="The spoken language. Detected if left out.")] = "",
    translate: Annotated[bool, Option("--translate", help="Translate into English.")] = False,
    prompt: Annotated[str, Option(help="Text that sets style and spelling.")] = "",
    keyword: Annotated[list[str] | None, Option(help="A word to expect. May be repeated.")] = None,
    beam_size: BeamSize = 1,
    words: Annotated[bool, Option("--words", help="Add word times to verbose_json.")] = False,
    concurrency: Annotated[int, Option(min=1, help="Recordings under way at once.")] = 32,
    wait: Wait = 600,
) -> None:
    """Print a recording's transcript, or write those of many into a folder. A rerun skips what is finished."""
    from rayscribe import sources, transcription

    formats = list(dict.fromkeys(each.value for each in format or [Format.text]))
    choices = {"language": language, "prompt": prompt, "keywords": keyword or [], "beam_size": beam_size}
    target = Target(url, model, config, wait)
    with _errors_as_one_line(), ExitStack() as spools:
        order = Order(formats, "translate" if translate else "transcribe", choices, words)
        found = sources.Found(inputs, spools)
        if len(inputs) == len(formats) == 1 and not output_dir and not inputs[0].is_dir():
            print(asyncio.run(transcription.transcript(target, found.sources[0], order)).removesuffix("\n"))
            return
        batch = transcription.Batch(found, order, output_dir or Path("transcripts"))
        batch.run(target, concurrency, overwrite)
    if batch.failed:
        raise typer.Exit(1)


@app.command("eval")
def evaluate(
    source: Annotated[str, Argument(help="A JSONL manifest, a LibriSpeech folder or a Hugging Face data set.")],
    url: Url = None,
    model: Model = None,
    config: Config = None,
    language: Annotated[str | None, Option(help="Overrides the data's language. `auto` detects it.")] = None,
    beam_size: BeamSize = 1,
    batch_size: Annotated[int, Option(min=1, help="Recordings under way at once.")] = 16,
    warmup: Annotated[int, Option(min=0, help="Recordings to run before the clock starts.")] = 1,
    metric: Annotated[Metric, Option(help="`auto` is CER for scripts without spaces, else WER.")] = Metric.auto,
    max_wer: Annotated[float | None, Option(help="Exit with status 1 above this rate, in percent.")] = None,
    name: Annotated[str | None, Option(help="NAME in the reports' file names. By default the source's.")] = None,
    output_dir: Annotated[Path, Option(file_okay=False, help="Where the reports go.")] = Path(),
    limit: Annotated[int | None, Option(min=1, help="Use only the first so many recordings.")] = None,
    subset: Annotated[str | None, Option(help="A Hugging Face data set's configuration.")] = None,
    split: Annotated[str, Option(help="A Hugging Face data set's split.")] = "test",
    wait: Wait = 600,
) -> None:
    """Measure error rate and real-time factor. Writes recogs-NAME.txt, errs-NAME.txt and rtf-NAME.txt."""
    from rayscribe import corpora, evaluation, scoring

    async def run() -> float:
        utterances = corpora.load(source, subset, split, limit)
        output_dir.mkdir(parents=True, exist_ok=True)
        async with open_target(Target(url, model, config, wait)) as target:
            recognized = await evaluation.recognize(target, utterances, language, beam_size, batch_size, warmup)
        score = scoring.Score(recognized.pairs, metric.value)
        evaluation.write_reports(output_dir, name or corpora.name_of(source), score, recognized)
        print(score.summary, recognized.summary, sep="\n")
        return score.percent

    percent = _run(run())
    if max_wer is not None and percent > max_wer:
        print(f"{percent:.2f}% is over the maximum of {max_wer:g}%.", file=sys.stderr)
        raise typer.Exit(1)


@app.command()
def load(
    files: Annotated[list[Path], Argument(exists=True, dir_okay=False, help="Recordings, which are sent in turn.")],
    url: Annotated[str, Option(envvar="RAYSCRIBE_URL", help="The server.")] = "http://127.0.0.1:8000",
    requests: Annotated[int, Option(min=1, help="How many to send.")] = 100,
    concurrency: Annotated[
        int | None, Option(min=1, help="Clients that each wait for their reply. 8 by default.")
    ] = None,
    rate: Annotated[
        float | None, Option(min=0.001, help="Requests a second, at random times, in place of clients.")
    ] = None,
    field: Annotated[list[str] | None, Option(help="A request field, as name=value. May be repeated.")] = None,
    live: Annotated[
        float | None, Option(min=0.1, help="Instead, each client speaks into /v1/realtime for this many seconds.")
    ] = None,
) -> None:
    """Measure a server's throughput and latency, and each stage's share of the time."""
    import numpy as np

    from engines import clip
    from engines.audio.container import Upload
    from rayscribe.live_load import LiveLoad
    from rayscribe.load import Load, sender

    async def run() -> Load | LiveLoad:
        if rate and (concurrency or live):
            raise ConfigError(f"Give {'--live' if live else '--concurrency'} or --rate, not both.")
        if bare := [each for each in field or [] if "=" not in each]:
            raise ConfigError(f"--field takes name=value, not {bare[0]!r}.")
        fields = [each.partition("=")[::2] for each in field or []]
        if live:
            recordings = [clip.samples(file.read_bytes()) for file in files]
            return await LiveLoad(url, dict(fields), recordings).run(concurrency or 8, live)
        uploads = [Upload(np.fromfile(file, np.uint8), file.name) for file in files[:requests]]
        async with sender(url, fields) as send:
            await send(uploads[0])  # A wrong address, key or field fails here, once.
            load = Load(send, uploads, requests)
            return await (load.at_rate(rate) if rate else load.from_clients(concurrency or 8))

    done = _run(run())
    print(done.summary)
    if done.failures:
        raise typer.Exit(1)


@app.command()
def build(
    config: Annotated[Path, Argument(help="A Serve config that names an NVIDIA backend.")], model: Model = None
) -> None:
    """Build the engines that a config's models need into the cache, so that replicas start quickly."""
    from deployments.config import chosen_settings, read_lineup
    from engines.families import open_family
    from engines.runtimes.encoders import tensorrt_engine

    logging.basicConfig(format="%(message)s")
    logging.getLogger("ray.serve").setLevel(logging.INFO)
    with _errors_as_one_line():
        for settings in [chosen_settings(config, model)] if model else read_lineup(config).models.values():
            family = open_family(settings)
            if settings.encoder_backend == settings.decoder_backend == "torch":
                print(f"The torch backends need no engines. {settings.model} has been downloaded.")
            if settings.encoder_backend == "tensorrt":
                print(f"encoder: {tensorrt_engine(family, settings)}")
            if settings.decoder_backend == "tensorrt_llm":
                print(f"decoder: {family.build_decoder()}")


@app.command()
def compare(
    file: Annotated[Path | None, Argument(exists=True, dir_okay=False, help="By default a built-in clip.")] = None,
    model: Model = None,
    config: Config = None,
    backend: Annotated[list[Backend] | None, Option(help="May be repeated. By default the config's.")] = None,
    precision: Annotated[list[Precision] | None, Option(help="May be repeated. By default the config's.")] = None,
    mark: Annotated[list[str] | None, Option(help="A tensor's name, or a pattern such as '*.fc2'.")] = None,
    tolerance: Annotated[float, Option(help="Exit with status 1 past this relative error.")] = 0.02,
    list_names: Annotated[bool, Option("--list", help="List the tensors that can be marked.")] = False,
) -> None:
    """Compare the encoder's tensors on a backend with those of fp32 torch."""
    from deployments.config import chosen_settings
    from rayscribe import comparison

    with _errors_as_one_line():
        settings = chosen_settings(config, model=model)
        if list_names:
            comparison.list_tensors(settings)
        elif not comparison.run(settings, file, backend or [], precision or [], mark or [], tolerance):
            raise typer.Exit(1)


def _run[Result](command: Coroutine[Any, Any, Result]) -> Result:
    with _errors_as_one_line():
        return asyncio.run(command)


@contextmanager
def _errors_as_one_line() -> Iterator[None]:
    try:
        yield
    except (ConfigError, InputError, OSError, ServerError, ServiceError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(2) from None
