"""Drives a server with many requests, and sums up how it answered."""

import asyncio
import gc
import json
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import chain, cycle, islice
from statistics import fmean

import aiohttp
import numpy as np

from engines.audio.container import Upload
from engines.timing import STAGES, StageTimes
from rayscribe.targets import ServerError, api_key, api_url

_STAGGER = 0.005
"""Seconds between the starts of clients. Hundreds of uploads that begin at once also end at once, late."""


@dataclass(frozen=True)
class Reply:
    body: bytes
    times: StageTimes
    began_at: float
    """When its first text came, by `time.perf_counter`."""

    @property
    def audio_seconds(self) -> float:
        """0 in the formats that do not state it."""
        with suppress(ValueError, KeyError, TypeError):
            return float(json.loads(self.body)["usage"]["seconds"])
        return 0


type Send = Callable[[Upload], Awaitable[Reply]]


@asynccontextmanager
async def sender(url: str, fields: Sequence[tuple[str, str]]) -> AsyncIterator[Send]:
    """On aiohttp, because OpenAI's client would be the bottleneck."""

    async def send(upload: Upload) -> Reply:
        form = aiohttp.FormData(list(fields))
        form.add_field("file", upload.data.data, filename=upload.name or "audio")
        try:
            async with session.post(f"{api_url(url)}/audio/transcriptions", data=form) as response:
                first, began_at = await response.content.readany(), time.perf_counter()
                body = first + await response.content.read()
        except ValueError as error:
            raise ServerError(f"{url} is not a URL that can be used: {error.__cause__ or error}") from None
        except aiohttp.ClientError as error:
            raise ServerError(f"No answer from {url}: {error}") from None
        # A stream that fails ends with an error in place of its last event.
        last = (b"\n" + body).rpartition(b"\ndata: ")[2] if response.content_type == "text/event-stream" else b""
        if response.status != 200 or last.startswith(b'{"error"'):
            raise ServerError(f"{response.status} {_message(last or body) or response.reason}")
        return Reply(body, _stage_times(response.headers.get("Server-Timing", "")), began_at)

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=10),
        headers={"Authorization": f"Bearer {api_key()}"},
    ) as session:
        yield send


def _message(body: bytes) -> str:
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(body)["error"]["message"])
    return ""


def _stage_times(header: str) -> StageTimes:
    times = StageTimes()
    for stage, milliseconds, batch in re.findall(r'(\w+);dur=([\d.]+)(?:;desc="batch (\d+)")?', header):
        times.record(stage, float(milliseconds) / 1000, int(batch or 0))
    return times


class Load:
    """One run. Its clock goes from the first upload to the last reply."""

    def __init__(self, send: Send, uploads: Sequence[Upload], requests: int) -> None:
        gc.freeze()  # Or a full collection would stop this process for 0.3 s, and count as the server's latency.
        self._send, self._uploads = send, islice(cycle(uploads), requests)
        self._start = self._end = time.perf_counter()
        self.replies: list[Reply] = []
        self.latencies: list[float] = []
        self.waits_for_text: list[float] = []
        self.failures: Counter[str] = Counter()

    async def from_clients(self, concurrency: int) -> "Load":
        """Each client sends its next request when it has its reply."""

        async def client(index: int) -> None:
            await asyncio.sleep(index * _STAGGER)
            for upload in self._uploads:
                await self._request(upload, time.perf_counter())

        await asyncio.gather(*map(client, range(concurrency)))
        return self

    async def at_rate(self, rate: float) -> "Load":
        """Poisson arrivals. Latency counts from when a request was due, so a slow sender cannot hide a queue."""
        due, random = self._start, np.random.default_rng(0)
        async with asyncio.TaskGroup() as requests:
            for upload in self._uploads:
                await asyncio.sleep(due - time.perf_counter())
                requests.create_task(self._request(upload, due))
                due += random.exponential(1 / rate)
        return self

    async def _request(self, upload: Upload, due: float) -> None:
        try:
            reply = await self._send(upload)
        except ServerError as error:
            self.failures[str(error)] += 1
        else:
            self.replies.append(reply)
            self.latencies.append(time.perf_counter() - due)
            self.waits_for_text.append(reply.began_at - due)
        self._end = time.perf_counter()

    @property
    def rate(self) -> float:
        return len(self.replies) / (self._end - self._start)

    def percentile(self, percent: float) -> float:
        """Of the latency, in milliseconds."""
        return 1000 * float(np.percentile(self.latencies, percent))

    @property
    def stage_shares(self) -> str:
        """`transfer` is what the server's stages do not account for: HTTP, and the hop to Features.

        A stream's stages are those up to its first text.
        """
        stages = dict.fromkeys(chain(STAGES, *(reply.times.seconds for reply in self.replies)))
        seconds = {stage: sum(reply.times.seconds[stage] for reply in self.replies) for stage in stages}
        seconds["transfer"] = max(0, sum(self.waits_for_text) - sum(seconds.values()))
        return ", ".join(f"{stage} {spent / sum(seconds.values()):.0%}" for stage, spent in seconds.items())

    @property
    def mean_batches(self) -> str:
        return ", ".join(f"{stage} {fmean(r.times.batch[stage] for r in self.replies):.1f}" for stage in STAGES[1:])

    @property
    def summary(self) -> str:
        elapsed = self._end - self._start
        lines = [f"requests    {len(self.replies)} answered, {self.failures.total()} failed, in {elapsed:.1f} s"]
        if self.replies:
            audio = sum(reply.audio_seconds for reply in self.replies)
            lines += [
                f"throughput  {self.rate:.4g} requests a second" + f", {audio / elapsed:.1f}x real time" * bool(audio),
                "latency     " + ", ".join(f"p{at} {self.percentile(at):.0f} ms" for at in (50, 90, 99, 100)),
                f"time in     {self.stage_shares}",
                f"mean batch  {self.mean_batches}",
            ]
        return "\n".join(
            [*lines, *(f"failed      {count} times: {why}" for why, count in self.failures.most_common(5))]
        )
