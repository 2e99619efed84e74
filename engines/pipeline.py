"""From a file to its transcript: cut it, transcribe the windows concurrently, and join them in order."""

import asyncio
import time
import zlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace

import numpy as np

from engines import seams
from engines.audio.decode import Upload, decode
from engines.audio.speech import SpeechDetector, all_speech, level_gain
from engines.audio.windows import FRAME_SECONDS, Cutter, Window
from engines.family import Family
from engines.options import Job, Options
from engines.settings import Settings
from engines.timing import StageTimes
from engines.transcript import Decoded, Segment, Transcript

Stages = Callable[[np.ndarray, Job], Awaitable[Decoded]]
"""Takes one window's samples through features, encoder and decoder, wherever those run."""

_MISSED_SPEECH = 0.6
"""Seconds of speech after a window's last word that call for another pass."""
_MOST_PASSES = 5


class Pipeline:
    def __init__(self, family: Family, settings: Settings, stages: Stages, reading_threads: int) -> None:
        self._family = family
        self._limits = settings.limits
        self._stages = stages
        self._detect = SpeechDetector()
        self._readers = ThreadPoolExecutor(reading_threads, "audio")
        self._room = asyncio.Semaphore(settings.windows_in_flight)

    async def transcribe(self, upload: Upload, options: Options) -> Transcript:
        whole = Transcript()
        async with aclosing(self.stream(upload, options)) as parts:
            async for part in parts:
                whole.extend(part)
        return whole

    async def stream(self, upload: Upload, options: Options) -> AsyncGenerator[Transcript, None]:
        """A part for each window as soon as it and those before it are done, then one with the duration."""
        self._family.check(options)
        cutter = Cutter(self._family.window_samples, options.chunking)
        detect = self._detect if options.chunking.threshold else all_speech
        windows = cutter(detect(decode(upload, self._limits.audio_hours * 3600)))
        # The limit on windows under way bounds memory, and leaves room for other requests.
        turns = asyncio.Semaphore(self._limits.windows_per_request)
        started: asyncio.Queue[tuple[Window, asyncio.Task[Transcript]] | None] = asyncio.Queue()
        tasks: set[asyncio.Task[Transcript]] = set()
        reading = StageTimes()

        async def start_windows() -> None:
            first = None
            while await turns.acquire() and (window := await self._next(windows, reading)):
                task = asyncio.create_task(self._transcribe_window(window, options, first))
                first = first or task
                tasks.add(task)
                started.put_nowait((window, task))

        starter = asyncio.create_task(start_windows())
        starter.add_done_callback(lambda _: started.put_nowait(None))
        earlier: list[Segment] = []
        try:
            while item := await started.get():
                window, task = item
                part = await task
                if starter.done():
                    starter.result()  # A file that turned out bad fails now, not after its windows.
                tasks.remove(task)
                turns.release()
                part.segments = _continuing(earlier, part.segments, window)
                earlier = part.segments or earlier
                yield part
            await starter
            yield Transcript([], cutter.seconds_read, reading)
        finally:
            for unfinished in (starter, *tasks):
                unfinished.cancel()

    async def _next(self, windows: Iterator[Window], times: StageTimes) -> Window | None:
        asked = time.perf_counter()

        def read() -> Window | None:
            start = time.perf_counter()
            window = next(windows, None)
            times.record("queue", start - asked)
            times.record("features", time.perf_counter() - start)
            return window

        return await asyncio.get_running_loop().run_in_executor(self._readers, read)

    async def _transcribe_window(
        self, window: Window, options: Options, first: asyncio.Task[Transcript] | None
    ) -> Transcript:
        """A model may stop before the speech does. What it leaves gets another pass."""
        language = None
        if first and len(options.languages) != 1:
            language = next(iter((await asyncio.shield(first)).languages), None)
        part = Transcript(duration=window.owned_until)
        for _ in range(_MOST_PASSES):
            needs_words = options.word_times or window.overlaps_previous or window.overlaps_next
            decoded = await self._decode(window, replace(options, word_times=needs_words), language)
            segments = seams.place(decoded.segments, window)
            if window.overlaps_next:
                segments = seams.until(segments, window.owned_until)
            part.segments += _continuing(part.segments, segments, window)
            part.times.add(decoded.times)

            heard_until = window.start + decoded.heard_until
            missed = len(window.speech_between(heard_until, window.owned_until)) * FRAME_SECONDS
            if missed < _MISSED_SPEECH:
                break
            language = next(iter(part.languages), language)
            window = window.after(heard_until, overlapping=False)
        return part

    async def _decode(self, window: Window, options: Options, language: str | None) -> Decoded:
        start = time.perf_counter()
        samples = window.samples * level_gain(np.abs(window.samples).max())
        speech_end = np.flatnonzero(window.speech)[-1] * FRAME_SECONDS
        job = Job(options, window.seconds, float(speech_end), zlib.crc32(samples[::64].tobytes()), language)
        async with self._room:
            decoded = await self._stages(samples, job)
        decoded.times.count_rest_as_queued(time.perf_counter() - start)
        return decoded


def _continuing(earlier: list[Segment], segments: list[Segment], window: Window) -> list[Segment]:
    return seams.in_order(seams.after(segments, earlier) if window.overlaps_previous else segments, earlier)
