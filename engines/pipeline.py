"""From a file to its transcript: cut it, transcribe the windows concurrently, and join them in order."""

import asyncio
import time
import zlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import replace

import numpy as np

from engines import seams
from engines.audio.container import Upload
from engines.audio.reader import Reader, reading_cores
from engines.audio.reading import Rules
from engines.audio.window import FRAME_SECONDS, Window
from engines.errors import UnavailableError
from engines.family import Family
from engines.options import Job, Options
from engines.queues import Backlog, Turns
from engines.settings import Settings
from engines.timing import StageTimes
from engines.transcript import Decoded, Progress, Segment, Transcript

type Stages = Callable[[np.ndarray, Job], Awaitable[Decoded]]
"""Takes one window's samples through features, encoder and decoder, wherever those run."""

_MISSED_SPEECH = 1.2
"""Seconds of speech without a word that call for another pass."""
_MOST_EXTRA_PASSES = 4

_request: ContextVar[object] = ContextVar("request", default=None)
"""Tells whose window a task is working on. A live window has no such mates."""


class Pipeline:
    def __init__(self, family: Family, settings: Settings, stages: Stages, backlog: Backlog | None = None) -> None:
        """`backlog` counts the recordings that are being read."""
        self._family = family
        self._limits = settings.limits
        self._stages = stages
        self._extra_passes = 0 if settings.benchmark_tokens else _MOST_EXTRA_PASSES
        self._reader = Reader(reading_cores(settings))
        self._requests = 0
        self._backlog = backlog or Backlog()
        self._places = settings.windows_of(settings.features)
        self._room = Turns(self._places)

    async def transcribe(self, upload: Upload, options: Options) -> Transcript:
        whole = Transcript()
        async with aclosing(self.stream(upload, replace(options, patient=True))) as parts:
            async for part in parts:
                whole.extend(part)
        return whole

    async def stream(
        self, upload: Upload, options: Options, done: Progress | None = None
    ) -> AsyncGenerator[Transcript, None]:
        """A part for each window after those `done`, as soon as it is its turn, then one with the duration."""
        self._family.abilities.check(options)
        rules = Rules(self._family.window_samples, options.chunking, self._limits.audio_hours * 3600)
        done, part_sent = done or Progress(), asyncio.Event()
        started: asyncio.Queue[tuple[Window, asyncio.Task[Transcript]] | None] = asyncio.Queue()
        tasks: set[asyncio.Task[Transcript]] = set()
        last = Transcript()

        async def start_windows() -> None:
            _request.set(object())
            first: asyncio.Future[Transcript] | None = None
            if done.first:
                first = asyncio.Future()
                first.set_result(done.first)
            async with aclosing(self._windows(upload, rules, done, last)) as windows:
                async for window in windows:
                    while len(tasks) >= self._share():
                        part_sent.clear()
                        await part_sent.wait()
                    task = asyncio.create_task(self._transcribe_window(window, options, first))
                    first = first or task
                    tasks.add(task)
                    started.put_nowait((window, task))

        starter = asyncio.create_task(start_windows())
        starter.add_done_callback(lambda _: started.put_nowait(None))
        earlier = done.latest
        self._requests += 1
        try:
            while item := await started.get():
                window, task = item
                part = await task
                if starter.done():
                    starter.result()  # A file that turned out bad fails now, not after its windows.
                tasks.remove(task)
                part_sent.set()
                new = seams.after(part.segments, earlier) if window.overlaps_previous else part.segments
                part.segments = seams.in_order(new, earlier)
                earlier = part.segments or earlier
                yield part
            await starter
            yield last
        finally:
            self._requests -= 1
            for unfinished in (starter, *tasks):
                unfinished.cancel()

    def _share(self) -> int:
        """The windows that a request may have under way. It shrinks in a crowd, which bounds the memory of all."""
        return min(self._limits.windows_per_request, max(2, 2 * self._places // self._requests))

    async def _windows(
        self, upload: Upload, rules: Rules, done: Progress, last: Transcript
    ) -> AsyncGenerator[Window, None]:
        """Those after `done`. The recording's duration and the time spent reading it go into `last`."""
        count = 0
        async with aclosing(self._reader(upload, rules, last.times, self._requests)) as steps:
            while True:
                with self._backlog.holding():
                    step = await anext(steps)
                for window in step.windows:
                    if (count := count + 1) > done.windows:
                        yield window
                    elif count == done.windows and window.owned_until != done.until:
                        raise UnavailableError("The model was changed for one that cuts recordings differently.")
                if step.duration is not None:
                    last.duration = step.duration
                    return

    async def _transcribe_window(
        self, window: Window, options: Options, first: asyncio.Future[Transcript] | None
    ) -> Transcript:
        """The `first` window's language is favoured, which changes nothing for a window that is heard in it anyway.

        So a patient request's windows go ahead without it, and only the others are decoded again.
        """
        if not first or len(options.languages) == 1:
            return await self.transcribe_window(window, options, None)
        part, goes_ahead = Transcript(duration=window.owned_until), options.patient and not first.done()
        if goes_ahead:
            part.segments = await self._decode(window, options, None, window.doubtful, part.times)
        language = next(iter((await asyncio.shield(first)).languages), None)
        if not goes_ahead or (language and part.languages != [language]):
            part.segments = await self._decode(window, options, language, window.doubtful, part.times)
        return await self._completed(part, window, options, language)

    async def transcribe_window(
        self, window: Window, options: Options, language: str | None, is_draft: bool = False
    ) -> Transcript:
        """`language` is the one heard so far."""
        part = Transcript(duration=window.owned_until)
        part.segments = await self._decode(window, options, language, window.doubtful or is_draft, part.times)
        return part if is_draft else await self._completed(part, window, options, language)

    async def _completed(self, part: Transcript, window: Window, options: Options, language: str | None) -> Transcript:
        """A model can skip speech or stop before it ends. What it leaves out gets its own pass."""
        if window.overlaps_next:
            part.segments = seams.until(part.segments, window.owned_until)

        # A translation's words come in another order, and with detection off a pause counts as speech.
        loose = options.task == "translate" or not options.chunking.threshold
        least, timed = _MISSED_SPEECH * (3 if loose else 1), replace(options, segment_times=True, beam_size=1)
        tried: list[seams.Span] = []
        while len(tried) < self._extra_passes and (gap := seams.span_to_retry(part.segments, window, least, tried)):
            tried.append(gap)
            # A change of language is one reason for a gap, and a few seconds are enough to tell.
            likely = next(iter(part.languages), language) if window.seconds_of_speech(*gap) < 3 else None
            found = await self._decode(seams.around(window, gap), timed, likely, True, part.times)
            part.segments = seams.filled(part.segments, gap, found)
        return part

    async def _decode(
        self, window: Window, options: Options, language: str | None, doubtful: bool, times: StageTimes
    ) -> list[Segment]:
        for framed in self._family.framings(window):
            if segments := await self._decode_framed(framed, options, language, doubtful, times):
                return segments
        return []

    async def _decode_framed(
        self, window: Window, options: Options, language: str | None, doubtful: bool, times: StageTimes
    ) -> list[Segment]:
        start, samples = time.perf_counter(), window.levelled()
        speech_end = float(np.flatnonzero(window.speech).max(initial=0) * FRAME_SECONDS)
        job = Job(options, window.seconds, speech_end, doubtful, zlib.crc32(samples[::64].tobytes()), language)
        await self._room.acquire(_request.get() or object())
        try:
            decoded = await self._stages(samples, job)
        finally:
            self._room.release()
        decoded.times.count_rest_as_queued(time.perf_counter() - start)
        times.add(decoded.times)
        return seams.place(decoded.segments, window)
