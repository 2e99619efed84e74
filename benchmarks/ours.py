"""Rayscribe, from FLAC files to text: embedded, and served over HTTP through all four deployments."""

import asyncio
import json
import re
import sys
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from statistics import fmean, median
from typing import Any

import aiohttp
import numpy as np
from starlette.datastructures import FormData

from benchmarks.results import Result, Run
from benchmarks.workload import MEAN_TOKENS, TOKENS, flac, speech_windows
from deployments.api.forms import Fields
from deployments.api.responses import server_timing
from engines.audio.container import Upload
from engines.embedded import Embedded, local_settings

Send = Callable[[bytes], Awaitable[tuple[int, str]]]
"""Transcribes a file, and returns its token count and Server-Timing header."""

_DISTINCT_WINDOWS = 512


def _settings(run: Run) -> dict[str, Any]:
    return {"model": run.model, "device": run.device, "benchmark_tokens": list(TOKENS), **run.settings}


def embedded(run: Run) -> Result:
    options = Fields.parse(FormData(run.fields)).options("transcribe")

    async def send(file: bytes) -> tuple[int, str]:
        transcript = await pipeline.transcribe(Upload(np.frombuffer(file, np.uint8)), options)
        return len(transcript.tokens), server_timing(transcript.times)["Server-Timing"]

    with Embedded(local_settings(_settings(run))) as pipeline:
        return asyncio.run(_measure(run, send))


def served(run: Run) -> Result:
    from deployments.launch import serving_settings

    async def drive(url: str) -> Result:
        async def send(file: bytes) -> tuple[int, str]:
            form = aiohttp.FormData(
                run.fields if "response_format" in run.fields else run.fields | {"include[]": "logprobs"}
            )
            form.add_field("file", file, filename="window.flac")
            async with session.post(f"{url}/v1/audio/transcriptions", data=form, raise_for_status=True) as response:
                body = json.loads(await response.read())
            tokens = len(body["logprobs"]) if "logprobs" in body else sum(len(s["tokens"]) for s in body["segments"])
            return tokens, response.headers["Server-Timing"]

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return await _measure(run, send)

    with serving_settings(_settings(run), sys.stderr) as server:
        return asyncio.run(drive(server.url))


async def _measure(run: Run, send: Send) -> Result:
    """Throughput is taken over the whole run, from the first upload to the last reply."""
    with ThreadPoolExecutor() as pool:
        files = list(pool.map(flac, speech_windows(run.speech, min(run.windows, _DISTINCT_WINDOWS))))

    async def flood(count: int) -> list[tuple[int, str]]:
        async def client() -> list[tuple[int, str]]:
            return [await send(file) for file in queue]

        queue = islice(cycle(files), count)
        return [
            reply for replies in await asyncio.gather(*(client() for _ in range(run.concurrency))) for reply in replies
        ]

    async def timed(file: bytes) -> tuple[int, float]:
        start = time.perf_counter()
        tokens, _ = await send(file)
        return tokens, time.perf_counter() - start

    await flood(run.concurrency)
    start = time.perf_counter()
    replies = await flood(run.windows)
    rate = run.windows / (time.perf_counter() - start)

    # A window's length comes from its samples, so the windows of about the mean length are found by trial.
    lengths = await asyncio.gather(*map(timed, files[:64]))
    typical = min(zip(lengths, files, strict=False), key=lambda trial: abs(trial[0][0] - MEAN_TOKENS))[1]
    alone = [await timed(typical) for _ in range(5)]

    batches = ", ".join(
        f"{stage} {fmean(int(re.findall(stage + r'[^,]*batch ([0-9]+)', timing)[0]) for _, timing in replies):.1f}"
        for stage in ("features", "encoder", "decoder")
    )
    note = f"{fmean(tokens for tokens, _ in replies):.1f} tokens a window, {alone[0][0]} alone; mean batch: {batches}"
    return Result(rate, median(seconds for _, seconds in alone), note)
