"""Streams speech to a server at its natural pace, on many connections, and times what comes back."""

import asyncio
import gc
import json
import time
from base64 import b64encode
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any

import aiohttp
import av
import numpy as np

from engines.audio import RATE
from rayscribe.targets import ServerError, api_key, api_url

_RATE = 24_000
_CHUNK_SECONDS = 0.1
_SILENCE_SECONDS = 0.5
"""The pause that has passed by the time that the server tells of a turn's end."""
_PATIENCE = 300
_STARTS_OVER = 5
"""Seconds over which the streams begin."""


def appends(samples: np.ndarray) -> list[str]:
    """The messages that carry these samples as 24 kHz PCM."""
    frame, resampler = av.AudioFrame.from_ndarray(samples[None], "flt", "mono"), av.AudioResampler("s16", rate=_RATE)
    frame.rate = RATE
    pcm = b"".join(each.to_ndarray().tobytes() for each in resampler.resample(frame) + resampler.resample(None))
    size = round(_CHUNK_SECONDS * _RATE) * 2
    chunks = (b64encode(pcm[start : start + size].ljust(size, b"\0")).decode() for start in range(0, len(pcm), size))
    return [json.dumps({"type": "input_audio_buffer.append", "audio": chunk}) for chunk in chunks]


class LiveLoad:
    """Each stream plays the recordings in turn, from one of its own, and is measured where the client is."""

    def __init__(self, url: str, transcription: Mapping[str, Any], recordings: Sequence[np.ndarray]) -> None:
        self._url, self._recordings = url, list(map(appends, recordings))
        turns = {"type": "server_vad", "silence_duration_ms": round(_SILENCE_SECONDS * 1000)}
        given = {"transcription": dict(transcription), "turn_detection": turns}
        self._session = {"type": "transcription", "audio": {"input": given}}
        self.gaps: list[float] = []
        """Seconds of speech from a turn's start or a delta to the next delta or the turn's end."""
        self.finals: list[float] = []
        """From the end of a turn that has words to its completed transcript."""
        self.detections: list[float] = []
        """From when a turn's last audio was due to be sent to speech_stopped."""
        self.heard: list[tuple[list[int], str]] = []
        """Which recordings each stream played, and its transcript."""
        self.failures: Counter[str] = Counter()

    async def run(self, streams: int, seconds: float) -> "LiveLoad":
        """A stream ends with the recording that takes it past `seconds`."""
        gc.freeze()  # As `Load` does.
        headers, timeout = {"Authorization": f"Bearer {api_key()}"}, aiohttp.ClientTimeout(sock_connect=10)
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=timeout, headers=headers
        ) as http:
            await self._stream(http, [])  # A wrong address, key or field fails here, once.
            await asyncio.gather(*(self._counted(http, index, streams, seconds) for index in range(streams)))
        return self

    async def _counted(self, http: aiohttp.ClientSession, index: int, streams: int, seconds: float) -> None:
        played, count = [], len(self._recordings)
        for number in islice(cycle(range(count)), index * max(1, count // streams) % count, None):
            played.append(number)
            if (seconds := seconds - max(1, len(self._recordings[number])) * _CHUNK_SECONDS) <= 0:
                break
        await asyncio.sleep(_STARTS_OVER * index / streams)
        try:
            self.heard.append((played, await self._stream(http, played)))
        except ServerError as error:
            self.failures[str(error)] += 1

    async def _stream(self, http: aiohttp.ClientSession, played: Sequence[int]) -> str:
        async def speak() -> None:
            await socket.send_json({"type": "session.update", "session": self._session})
            for index, message in enumerate((each for number in played for each in self._recordings[number]), 1):
                await asyncio.sleep(start + index * _CHUNK_SECONDS - time.perf_counter())
                await socket.send_str(message)
            await socket.send_json({"type": "input_audio_buffer.commit"})
            await socket.send_json({"type": "input_audio_buffer.clear"})  # Its reply shows that all has been heard.

        try:
            async with http.ws_connect(f"{api_url(self._url)}/realtime") as socket:
                start, speaking = time.perf_counter(), asyncio.create_task(speak())
                try:
                    seconds = sum(len(self._recordings[number]) for number in played) * _CHUNK_SECONDS
                    return await asyncio.wait_for(self._listen(socket, start), seconds + _PATIENCE)
                except TimeoutError:
                    raise ServerError(f"No last transcript {_PATIENCE} s after the audio.") from None
                finally:
                    speaking.cancel()
        except (aiohttp.ClientError, ValueError) as error:
            raise ServerError(f"No live session from {self._url}: {error}") from None

    async def _listen(self, socket: aiohttp.ClientWebSocketResponse, start: float) -> str:
        speaking: dict[str, float] = {}
        waiting: dict[str, float] = {}
        texts, is_all_heard = [], False
        async for message in socket:
            event, now = message.json(), time.perf_counter()
            item = event.get("item_id")
            match event["type"].rpartition(".")[2]:
                case "speech_started":
                    speaking[item] = now
                case "delta" if item in speaking:
                    self.gaps.append(now - speaking[item])
                    speaking[item] = now
                case "speech_stopped":
                    self.gaps.append(max(0, now - speaking.pop(item) - _SILENCE_SECONDS))
                    self.detections.append(now - start - event["audio_end_ms"] / 1000)
                case "committed":
                    waiting[item] = now
                case "completed":
                    texts.append(event["transcript"])
                    self.finals += [now - waiting[item]] * bool(texts[-1])
                    del waiting[item]
                case "cleared":
                    is_all_heard = True
                case "error" | "failed" if event["error"]["code"] != "input_audio_buffer_commit_empty":
                    raise ServerError(event["error"]["message"])
            if is_all_heard and not waiting:
                return " ".join(filter(None, texts))
        raise ServerError(f"The server closed the session with code {socket.close_code}.")

    @property
    def summary(self) -> str:
        def spread(seconds: list[float]) -> str:
            figures = [f"p{at} {np.percentile(seconds, at) * 1000:.0f} ms" for at in (50, 95, 99, 100) if seconds]
            return ", ".join(figures) or "none"

        return "\n".join(
            [
                f"{len(self.heard)} streams, {len(self.finals)} turns, {self.failures.total()} streams failed",
                f"speech between deltas: {spread(self.gaps)}",
                f"end of turn to transcript: {spread(self.finals)}",
                f"audio sent to end of turn: {spread(self.detections)}",
                *(f"{count} failed: {message}" for message, count in self.failures.most_common()),
            ]
        )
