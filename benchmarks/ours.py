"""Rayscribe, from files to text: embedded, and served over HTTP through all four deployments."""

import asyncio
import sys
import time
from contextlib import nullcontext
from typing import Any

from starlette.datastructures import FormData

from benchmarks.cases import Cases
from benchmarks.results import Run, report
from benchmarks.workload import TOKENS
from deployments.api.forms import Fields
from deployments.api.responses import render
from deployments.launch import config_file, serving_settings
from engines.audio.container import Upload
from engines.embedded import Embedded, local_settings
from engines.transcript import Transcript
from rayscribe.load import Reply, Send, sender


def _settings(run: Run) -> dict[str, Any]:
    return {"model": run.model, "device": run.device, "benchmark_tokens": list(TOKENS), **run.settings}


def embedded_sender(pipeline: Embedded, given: dict[str, str]) -> Send:
    async def send(upload: Upload) -> Reply:
        whole, began_at = Transcript(), 0.0
        async for part in pipeline.stream(upload, options):
            whole.extend(part)
            began_at = began_at or time.perf_counter()
        return Reply(render(whole, fields, options).encode(), whole.times, began_at)

    fields = Fields.parse(FormData(given))
    options = fields.options("transcribe")
    return send


def embedded(run: Run) -> None:
    start = time.perf_counter()
    with Embedded(local_settings(_settings(run))) as pipeline, config_file(_settings(run)) as config:
        report("embedded", "start-up", f"{time.perf_counter() - start:.1f} s", pipeline.settings.precision)
        target = ["--config", str(config)]
        cases = Cases("embedded", run, lambda fields: nullcontext(embedded_sender(pipeline, fields)), target)
        asyncio.run(cases.measure())


def served(run: Run) -> None:
    start = time.perf_counter()
    with serving_settings(_settings(run), sys.stderr) as server:
        report("served", "start-up", f"{time.perf_counter() - start:.1f} s", local_settings(_settings(run)).precision)
        cases = Cases("served", run, lambda fields: sender(server.url, list(fields.items())), ["--url", server.url])
        asyncio.run(cases.measure())
