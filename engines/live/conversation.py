"""Divides a live stream into turns, and tells of each as it goes."""

import asyncio
from collections import deque
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from engines.audio import RATE
from engines.audio.cutter import RELEASE
from engines.audio.window import FRAME_SECONDS
from engines.live.detector import Detector, Listener
from engines.live.turn import Transcriber, Turn
from engines.options import Chunking, Options
from engines.transcript import Transcript

_OPENING_FRAMES = 3
"""So many frames of speech in a row start a turn."""
_MOST_WAITING_TURNS = 8


@dataclass(frozen=True)
class Setup:
    transcriber: Transcriber
    options: Options
    turns: Chunking | None
    """What starts a turn, the audio kept before it, and the pause that ends it. With None, only a commit does."""


class Audience(Protocol):
    """Turns are numbered from 1, and times are seconds into the stream."""

    async def started(self, turn: int, seconds: float) -> None: ...

    async def stopped(self, turn: int, seconds: float) -> None: ...

    async def committed(self, turn: int) -> None: ...

    async def delta(self, turn: int, part: Transcript, is_first: bool) -> None: ...

    async def completed(self, turn: int, transcript: Transcript) -> None: ...

    async def failed(self, turn: int, error: Exception) -> None: ...


class Conversation:
    """Turns are transcribed in order, on `tasks`. A new `setup` applies to the turns that start after it."""

    def __init__(self, setup: Setup, detector: Detector, audience: Audience, tasks: asyncio.TaskGroup) -> None:
        self.setup, self._listener, self._audience, self._tasks = setup, Listener(detector), audience, tasks
        self._before: deque[tuple[np.ndarray, float]] = deque()
        self._turn: Turn | None = None
        self._unfinished: deque[asyncio.Task[None]] = deque()
        self._number = self._samples = self._speech_frames = self._quiet_frames = 0
        self._announced = False
        self._language: str | None = None

    async def append(self, samples: np.ndarray) -> None:
        async for frame, probability in self._listener(samples):
            await self._hear(frame, probability)

    async def commit(self) -> bool:
        """End the turn here. False if there has been no audio since the last."""
        had_audio = bool(self._turn or self._before)
        if len(rest := self._listener.take_rest()):
            await self._hear(rest, float(self._speech_frames > 0))
        if self._before:
            await self._open()
        await self._close()
        return had_audio or len(rest) > 0

    def clear(self) -> None:
        self._samples += len(self._listener.take_rest())
        self._before.clear()
        if self._turn:
            self._unfinished.pop().cancel()
        self._turn, self._announced, self._speech_frames = None, False, 0

    async def finish(self) -> None:
        """End the turn, if there is one, and wait for all transcripts."""
        if self._turn:
            await self.commit()
        await asyncio.gather(*self._unfinished)

    async def _hear(self, frame: np.ndarray, probability: float) -> None:
        rules = self.setup.turns
        threshold = (rules or self.setup.options.chunking).threshold
        is_speech = probability >= threshold * (RELEASE if self._speech_frames else 1)
        self._speech_frames = (self._speech_frames + 1) * is_speech
        self._quiet_frames = (self._quiet_frames + 1) * (not is_speech)
        self._samples += len(frame)
        if self._turn:
            await self._turn.hear(frame, probability)
            if rules and self._quiet_frames * FRAME_SECONDS >= rules.silence:
                await self._close()
            return

        self._before.append((frame, probability))
        while rules and len(self._before) > _OPENING_FRAMES + round(rules.padding / FRAME_SECONDS):
            self._before.popleft()
        if rules and self._speech_frames >= _OPENING_FRAMES:
            self._announced, start = True, self._samples - sum(len(samples) for samples, _ in self._before)
            await self._audience.started(self._number + 1, start / RATE)
        if self._announced or not rules:
            await self._open()

    async def _open(self) -> None:
        while self._unfinished and (self._unfinished[0].done() or len(self._unfinished) >= _MOST_WAITING_TURNS):
            await self._unfinished.popleft()
        options, rules = self.setup.options, self.setup.turns
        options = replace(options, chunking=Chunking(rules.threshold)) if rules else options
        self._number += 1
        self._turn = turn = Turn(self.setup.transcriber, options)
        transcribing = self._transcribe(self._number, turn, list(self._unfinished))
        self._unfinished.append(self._tasks.create_task(transcribing))
        while self._before:
            await turn.hear(*self._before.popleft())

    async def _close(self) -> None:
        turn, number, announced = self._turn, self._number, self._announced
        self._turn, self._announced, self._speech_frames = None, False, 0
        if announced:
            await self._audience.stopped(number, self._samples / RATE)
        if turn:
            await self._audience.committed(number)
            turn.end()

    async def _transcribe(self, number: int, turn: Turn, earlier: list[asyncio.Task[None]]) -> None:
        if earlier:
            await asyncio.wait(earlier)
        try:
            async with aclosing(turn.deltas(self._language)) as deltas:
                async for delta in deltas:
                    await self._audience.delta(number, delta, len(delta.segments) == len(turn.transcript.segments))
        except Exception as error:
            if self._turn is turn:
                await self._close()  # So that the audio that follows has a turn of its own.
            await self._audience.failed(number, error)
        else:
            self._language = next(iter(turn.transcript.languages), self._language)
            await self._audience.completed(number, turn.transcript)
