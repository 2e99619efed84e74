"""Runs `transcribe`: one recording to standard output, or many into a folder."""

import asyncio
import errno
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from engines.errors import ConfigError, InputError, ServiceError
from rayscribe.formats import Order, render
from rayscribe.ledger import Ledger
from rayscribe.outputs import Job, Outputs
from rayscribe.progress import Meter, tell
from rayscribe.sources import Found, Source
from rayscribe.targets import Connection, ServerError, Target, open_target

_MOST_BYTES = 1 << 30
"""Of recordings under way, unless one is alone. A server, or a GPU's readers, hold a copy of each."""
_MOST_MEASURED = 1000
"""With more recordings than this, their sizes tell the time left well enough."""
_USUAL_BYTES_A_SECOND = 16_000


async def transcript(target: Target, source: Source, order: Order) -> str:
    seconds = _lengths([source]) if sys.stderr.isatty() else {source.label: 0.0}
    async with open_target(target) as connection:
        with Meter(seconds, has_lines=False) as meter:
            body = await connection.ask(source.path, order.fields, order.task, partial(meter.reach, source.label))
    return render(body, order.formats[0])


class Batch:
    def __init__(self, found: Found, order: Order, folder: Path) -> None:
        if not found.sources and not found.unreadable:
            raise InputError(f"No recordings were found. {_passed_over(found)}".strip())
        self._found, self._order, self._folder = found, order, folder
        self._written = self._skipped = self.failed = 0

    def run(self, target: Target, concurrency: int, overwrite: bool) -> None:
        # The ledger outlasts the event loop, which waits for a write that Ctrl-C finds under way.
        with Ledger(self._folder) as ledger:
            try:
                asyncio.run(self._run(target, ledger, concurrency, overwrite))
            except KeyboardInterrupt:
                tell("Stopped. The same command goes on from here.")
                raise
        counts = f"{self._written} transcribed, {self._skipped} already done, {self.failed} failed"
        tell(f"{counts}. The transcripts are in {self._folder}. {_passed_over(self._found)}".strip())

    async def _run(self, target: Target, ledger: Ledger, concurrency: int, overwrite: bool) -> None:
        async with open_target(target) as connection:
            recipes = {format: self._order.recipe(connection.checkpoint, format) for format in self._order.formats}
            outputs = Outputs(self._folder, ledger, recipes, self._found.sources, overwrite)
            jobs = await self._plan(outputs)
            with Meter(_lengths([job.source for job in jobs])) as meter:
                await self._work(jobs, concurrency, _Worker(connection, self._order, outputs, meter))

    async def _plan(self, outputs: Outputs) -> list[Job]:
        jobs = []
        for folder, error in self._found.unreadable.items():
            self._fail(folder, error)
        for source in self._found.sources:
            await asyncio.sleep(0)  # Lets Ctrl-C in.
            with self._failing_alone(source):
                if (job := outputs.plan(source)).formats:
                    jobs.append(job)
                else:
                    self._skipped += 1
        return jobs

    async def _work(self, jobs: Sequence[Job], concurrency: int, worker: "_Worker") -> None:
        async def work_on(job: Job) -> None:
            with self._failing_alone(job.source):
                await worker(job)
                self._written += 1

        async def one_ends() -> None:
            for task in (await asyncio.wait(sizes, return_when=asyncio.FIRST_COMPLETED))[0]:
                task.result()
                del sizes[task]

        sizes: dict[asyncio.Task[None], int] = {}
        try:
            for job in jobs:
                while sizes and (len(sizes) >= concurrency or sum(sizes.values()) + job.size > _MOST_BYTES):
                    await one_ends()
                sizes[asyncio.create_task(work_on(job))] = job.size
            while sizes:
                await one_ends()
        finally:
            for task in sizes:
                task.cancel()
            await asyncio.gather(*sizes, return_exceptions=True)

    @contextmanager
    def _failing_alone(self, source: Source) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if _concerns_every_file(error):
                raise
            self._fail(source.label, error)

    def _fail(self, label: Path, error: Exception) -> None:
        self.failed += 1
        if isinstance(error, OSError) and error.filename == str(label):
            tell(f"error: {label}: {error.strerror}.")
        else:
            tell(f"error: {label}: {error if isinstance(error, InputError | OSError | ServiceError) else repr(error)}")


class _Worker:
    def __init__(self, connection: Connection, order: Order, outputs: Outputs, meter: Meter) -> None:
        self._ask, self._order, self._outputs, self._meter = connection.ask, order, outputs, meter

    async def __call__(self, job: Job) -> None:
        label, order = job.source.label, self._order
        try:
            await asyncio.to_thread(job.digest)
            body = await self._ask(job.source.path, order.fields, order.task, partial(self._meter.reach, label))
            job.check_unchanged()
            await asyncio.to_thread(self._outputs.write, job, {format: render(body, format) for format in job.formats})
        except Exception:
            self._meter.drop(label)
            raise
        self._meter.finish(label)


def _concerns_every_file(error: Exception) -> bool:
    if isinstance(error, InputError):
        return error.param != "file"
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
    return isinstance(error, ConfigError | ServerError)


def _lengths(sources: Sequence[Source]) -> dict[Path, float]:
    from rayscribe.media import stated_seconds

    def length(path: Path) -> float:
        stated = stated_seconds(path) if len(sources) <= _MOST_MEASURED else None
        return stated or (path.stat().st_size / _USUAL_BYTES_A_SECOND if path.exists() else 0)

    return {source.label: length(source.path) for source in sources}


def _passed_over(found: Found) -> str:
    kinds = [f"{count} {extension or 'with no extension'}" for extension, count in found.passed_over.most_common()]
    return f"Not audio, and passed over: {', '.join(kinds[:8])}{', and more' * (len(kinds) > 8)}." if kinds else ""
