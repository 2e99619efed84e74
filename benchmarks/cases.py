"""What is measured of Rayscribe, the same way embedded and served."""

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from statistics import fmean, median
from tempfile import NamedTemporaryFile

import numpy as np

from benchmarks.plot import draw
from benchmarks.results import Run, report
from benchmarks.workload import MEAN_TOKENS, flac, hour_of_mp3, speech_windows
from engines.audio import RATE
from engines.audio.container import Upload
from rayscribe.load import Load, Reply, Send

type Connect = Callable[[dict[str, str]], AbstractAsyncContextManager[Send]]
"""From a request's fields to what sends such requests."""

CASES = ("alone", "clips", "words", "beams", "arrivals", "hour", "hours")
_DISTINCT_WINDOWS = 512
_WITH_TOKENS = {"include[]": "logprobs", "response_format": "json", "timestamp_granularities[]": "", "stream": ""}
"""For the untimed requests that count tokens. An empty field counts as left out."""
_LOADS = (0.1, 0.3, 0.5, 0.7, 0.85)


def _upload(file: bytes) -> Upload:
    return Upload(np.frombuffer(file, np.uint8))


def _tokens(reply: Reply) -> int:
    return len(json.loads(reply.body)["logprobs"])


class Cases:
    """Throughput comes first, because the other cases are relative to it."""

    def __init__(self, contestant: str, run: Run, connect: Connect, target: Sequence[str]) -> None:
        """`target` is the options that send `rayscribe transcribe` to this contestant."""
        self._command = [sys.executable, "-m", "rayscribe", "transcribe", *target]
        self._contestant, self._run, self._connect, self._peak = contestant, run, connect, 0.0
        self._speech = speech_windows(run.speech, min(run.windows, _DISTINCT_WINDOWS))
        with ThreadPoolExecutor() as pool:
            self._windows = list(map(_upload, pool.map(flac, self._speech)))

    async def measure(self) -> None:
        warm_up = await self._flood(self._run.concurrency, _WITH_TOKENS)
        load = await self._flood(self._run.windows)
        self._peak, tokens = load.rate, fmean(map(_tokens, warm_up.replies))
        note = f"{tokens:.1f} tokens a window; mean batch: {load.mean_batches}"
        report(self._contestant, "throughput", f"{load.rate:.4g} windows/s", note)
        for case in self._run.cases:
            await getattr(self, case)()

    async def alone(self) -> None:
        """A window's length comes from its samples, so one of the mean length is found by trial."""
        async with self._connect(self._run.fields | _WITH_TOKENS) as send:
            lengths = list(map(_tokens, await asyncio.gather(*map(send, self._windows[: 2 * MEAN_TOKENS]))))
        typical, tokens = min(zip(self._windows, lengths, strict=False), key=lambda trial: abs(trial[1] - MEAN_TOKENS))
        load = await self._send([typical], 9)
        report(self._contestant, "alone", f"{load.percentile(50):.0f} ms", f"{tokens} tokens; {load.stage_shares}")

    async def clips(self) -> None:
        clips = [_upload(flac(window[: 2 * RATE])) for window in self._speech]
        load, alone = (
            await self._send(clips, self._run.windows // 2, clients=self._run.concurrency),
            await self._send(clips, 9),
        )
        report(self._contestant, "2 s clips", f"{load.rate:.4g} clips/s", f"{alone.percentile(50):.0f} ms alone")

    async def words(self) -> None:
        await self._against_peak("word times", {"response_format": "verbose_json", "timestamp_granularities[]": "word"})

    async def beams(self) -> None:
        await self._against_peak("5 beams", {"beam_size": "5"})

    async def _against_peak(self, case: str, fields: dict[str, str]) -> None:
        rate = (await self._flood(self._run.windows // 2, fields)).rate
        report(self._contestant, case, f"{rate:.4g} windows/s", f"{rate / self._peak:.0%} of the throughput")

    async def arrivals(self) -> None:
        loads = []
        async with self._connect(self._run.fields) as send:
            for share in _LOADS:
                requests = max(2, round(self._run.windows * share / 3))
                loads.append(load := await Load(send, self._windows, requests).at_rate(share * self._peak))
                note = f"p50 {load.percentile(50):.0f} ms; {requests} requests; mean batch: {load.mean_batches}"
                report(self._contestant, f"{share:.0%} load", f"p99 {load.percentile(99):.0f} ms", note)
        if self._run.plot:
            draw(self._run.plot, [share * self._peak for share in _LOADS], loads, self._peak)

    async def hour(self) -> None:
        upload = _upload(hour_of_mp3(self._speech))
        whole, streamed = await self._send([upload], 3), await self._send([upload], 3, {"stream": "true"})
        note = f"streamed: first text {median(streamed.waits_for_text):.2f} s, last {median(streamed.latencies):.2f} s"
        report(self._contestant, "1-hour MP3", f"{median(whole.latencies):.2f} s", note)

    async def hours(self) -> None:
        """Through each interface, the command line included."""
        clip, file = flac(self._speech[0][: 2 * RATE]), hour_of_mp3(self._speech) * 4
        whole, streamed = await self._send([_upload(file)], 1), await self._send([_upload(file)], 1, {"stream": "true"})
        note = f"streamed: first text {streamed.waits_for_text[0]:.2f} s, last {streamed.latencies[0]:.2f} s"
        report(self._contestant, "4-hour MP3", f"{whole.latencies[0]:.2f} s", note)
        short, long = map(self._seconds_by_command, (clip, file))
        report(self._contestant, "4-hour MP3 by command", f"{long:.2f} s", f"a 2 s clip: {short:.2f} s")

    def _seconds_by_command(self, recording: bytes) -> float:
        with NamedTemporaryFile() as file:
            file.write(recording)
            file.flush()
            start = time.perf_counter()
            subprocess.run([*self._command, file.name], stdout=subprocess.DEVNULL, check=True)
            return time.perf_counter() - start

    async def _flood(self, requests: int, fields: dict[str, str] | None = None) -> Load:
        return await self._send(self._windows, requests, fields, self._run.concurrency)

    async def _send(
        self, uploads: Sequence[Upload], requests: int, fields: dict[str, str] | None = None, clients: int = 1
    ) -> Load:
        async with self._connect(self._run.fields | (fields or {})) as send:
            load = await Load(send, uploads, requests).from_clients(clients)
        assert not load.failures, load.summary
        return load
