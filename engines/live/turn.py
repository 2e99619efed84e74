"""One turn of speech. It is transcribed again and again as it grows, and once more when it ends."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from engines.abilities import Abilities
from engines.audio import RATE
from engines.audio.cutter import Cutter
from engines.audio.window import FRAME_SECONDS, Window
from engines.errors import ServiceError
from engines.live.drafts import Words
from engines.options import Options
from engines.transcript import Transcript

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.5, 1.6
"""Seconds of audio from one draft to the next."""
_INTERVAL_A_PASS = 10
_SOON = 0.25
_LONG_PAUSE = 1.1
_MOST_WAITING_WINDOWS = 2
_FRAMES_A_FEED = 128


@dataclass
class Transcriber:
    """A model, as all of this process's turns use it."""

    transcribe: Callable[[Window, Options, str | None, bool], Awaitable[Transcript]]
    """As `Pipeline.transcribe_window`."""
    abilities: Abilities
    usual_seconds: float = 0.0

    @property
    def interval(self) -> float:
        """Passes slow down when the model is busy, and then fewer are asked for."""
        return min(max(self.usual_seconds * _INTERVAL_A_PASS, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)

    async def draft(self, window: Window, options: Options, language: str | None) -> Transcript:
        """Nothing is lost if it fails, since a later pass covers the same audio."""
        start = time.monotonic()
        with suppress(ServiceError):
            draft = await self.transcribe(window, options, language, True)
            self.usual_seconds += (time.monotonic() - start - self.usual_seconds) / 8
            return draft
        return Transcript()


class Turn:
    def __init__(self, transcriber: Transcriber, options: Options) -> None:
        self._transcriber, self._options = transcriber, options
        self._cutter = Cutter(transcriber.abilities.window_samples, options.chunking)
        self._frames: list[tuple[np.ndarray, float]] = []
        self._cut: list[Window] = []
        self._words = Words()
        self._due, self._room = asyncio.Event(), asyncio.Event()
        self._drafting: asyncio.Task[Transcript] | None = None
        self._ended: asyncio.Future[None] = asyncio.Future()
        self._over = False
        # Seconds into the turn.
        self._heard = self._last_speech = self._last_words = self._settled = 0.0
        self._next_pass = transcriber.interval

    @property
    def transcript(self) -> Transcript:
        return Transcript(self._words.sent.segments, self._heard, self._words.sent.times)

    async def hear(self, samples: np.ndarray, probability: float) -> None:
        """A frame. Waits if the audio is coming faster than it is transcribed."""
        if self._over:
            return
        self._frames.append((samples, probability))
        self._heard += len(samples) / RATE
        if probability >= self._options.chunking.threshold:
            self._last_speech = self._heard
        # A short pause may be the end of the turn, which would make a draft a waste.
        pause = self._heard - self._last_speech
        if self._heard >= self._next_pass and self._last_speech > self._settled and not _SOON < pause < _LONG_PAUSE:
            self._due.set()
        if len(self._frames) >= _FRAMES_A_FEED:
            self._feed()
        while len(self._cut) > _MOST_WAITING_WINDOWS and not self._over:
            self._due.set()
            self._room.clear()
            await self._room.wait()

    def end(self) -> None:
        if not self._ended.done():
            self._ended.set_result(None)
        self._due.set()

    async def deltas(self, language: str | None) -> AsyncGenerator[Transcript, None]:
        """`language` is the one heard in earlier turns."""
        try:
            ended = False
            while not ended:
                await self._due.wait()
                self._feed()
                ended, edge, windows, self._cut = self._ended.done(), self._heard, self._cut + self._cutter.rest(), []
                self._next_pass = edge + self._transcriber.interval
                self._due.clear()
                self._room.set()
                for window in windows:
                    likely = next(iter(self._words.sent.languages), language)
                    is_open = not ended and window is windows[-1] and window.end > edge - FRAME_SECONDS
                    if (delta := await (self._draft if is_open else self._settle)(window, likely)).segments:
                        self._last_words = edge
                        yield delta
        finally:
            self._over = True
            self._room.set()
            if self._drafting:
                self._drafting.cancel()

    def _feed(self) -> None:
        if self._frames:
            (samples, probabilities), self._frames = zip(*self._frames, strict=True), []
            self._cut += self._cutter.add(np.concatenate(samples), np.array(probabilities))

    async def _settle(self, window: Window, language: str | None) -> Transcript:
        if window.end <= self._settled:
            return Transcript()
        final = await self._transcriber.transcribe(window, self._options, language, False)
        self._settled = window.end
        self._words.sent.times.add(final.times)
        return self._words.from_final(window, final.segments)

    async def _draft(self, window: Window, language: str | None) -> Transcript:
        """The final pass neither waits for a draft nor cancels it, since Serve would cancel both."""
        if self._ended.done():
            return Transcript()
        self._drafting = asyncio.create_task(self._transcriber.draft(window, self._options, language))
        either: list[asyncio.Future[Any]] = [self._drafting, self._ended]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self._ended.done():
            return Transcript()
        deadline = self._last_words + _LONGEST_INTERVAL
        delta = self._words.from_draft(window, self._drafting.result().segments, window.end > deadline - _SOON)
        if not delta.segments and window.end < deadline + _SOON:
            self._next_pass = min(self._next_pass, max(deadline, window.end + _SOON))
        return delta
