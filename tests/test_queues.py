"""Bounds, turns, retries and resumed streams, with scripted stages. served/test_reliability.py has the real ones."""

import asyncio
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from ray.exceptions import ActorUnavailableError
from speech import AUDIO, upload

from deployments import metrics
from deployments.admission import Admission
from deployments.hops import Hop
from deployments.retries import MOST_LOSSES
from engines.audio import RATE
from engines.embedded import local_settings
from engines.errors import GaveUpError, InputError, OverloadedError, UnavailableError
from engines.families import open_family
from engines.options import Chunking, Options
from engines.pipeline import Pipeline
from engines.queues import Backlog, Turns
from engines.transcript import Decoded, Progress, Segment, Token, Word

SETTINGS = local_settings({"model": "openai/whisper-tiny", "device": "cpu", "benchmark_tokens": (1, 1)})
UNBROKEN = Options(chunking=Chunking(threshold=0))
MB = 2**20


def test_places_and_bytes_are_bounded_and_given_back():
    admission = Admission({"a": 2, "b": 1}, megabytes=10, streams=0)
    for _ in range(2):
        with ExitStack() as held:
            held.enter_context(admission.place(50 * MB))
            with pytest.raises(OverloadedError, match="queued_mb"), admission.place(2 * MB):
                pass
            grow = held.enter_context(admission.place(0))
            grow(MB)
            with pytest.raises(OverloadedError, match="queued_mb"):
                grow(2 * MB)
            held.enter_context(admission.place(MB))
            with pytest.raises(OverloadedError, match=r"limits\.requests"), admission.place(1):
                pass


def test_a_model_that_is_full_leaves_the_others_their_places():
    admission = Admission({"a": 1, "b": 1}, megabytes=10, streams=0)
    with admission.turn("a"), admission.turn("b"), pytest.raises(OverloadedError, match="model a"), admission.turn("a"):
        pass
    assert not admission.by_model.total()


def test_turns_go_round_the_owners_and_none_is_lost_to_a_cancellation():
    async def take(owner):
        await turns.acquire(owner)
        order.append(owner)
        turns.release()

    async def run():
        await turns.acquire("first")
        tasks = [asyncio.create_task(take(owner)) for owner in "xyaaab"]
        await asyncio.sleep(0)
        tasks[1].cancel()
        turns.release()
        tasks[0].cancel()  # It has its turn, and does not know yet.
        await asyncio.wait(tasks)

    turns, order = Turns(1), []
    asyncio.run(run())
    assert order == list("abaa")


def test_a_backlog_misses_no_brief_work_and_returns_to_zero():
    backlog = Backlog()
    with backlog.holding(0.1), backlog.holding(0.7):
        assert backlog.size == pytest.approx(0.8, abs=0.01)
    assert 0 < backlog.mean() < 0.8
    assert backlog.mean() == backlog.size == 0


def test_a_short_request_passes_the_queued_windows_of_long_ones():
    async def stages(samples, job):
        seconds.append(job.seconds)
        await gate.acquire()
        return Decoded([])

    async def run():
        options = Options(languages=("en",), chunking=UNBROKEN.chunking)
        long = [asyncio.create_task(pipeline.transcribe(upload(np.ones(600 * RATE)), options)) for _ in range(4)]
        await queued(lambda sizes: sum(sizes) == 32)
        short = asyncio.create_task(pipeline.transcribe(upload(AUDIO[1]), options))
        owners = len(pipeline._room._waiting)
        await queued(lambda sizes: len(sizes) > owners)
        for _ in range(200):
            gate.release()
        await asyncio.gather(short, *long)

    async def queued(enough):
        while not enough([len(turns) for turns in pipeline._room._waiting.values()]):  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    seconds, gate = [], asyncio.Semaphore(0)
    pipeline = Pipeline(open_family(SETTINGS), SETTINGS, stages)
    asyncio.run(run())
    assert SETTINGS.windows_in_flight <= np.argmin(np.abs(np.array(seconds) - 3)) <= SETTINGS.windows_in_flight + 4


def a_word_a_second(job, stem, language):
    tokens = [Token(at, f" {stem}-{at}".encode(), 0) for at in range(int(job.seconds))]
    words = tuple(Word(at, at + 1, (token,)) for at, token in enumerate(tokens))
    return Decoded([Segment(0, len(words), tuple(tokens), words, language=language)])


@pytest.mark.parametrize("opening", ["de", "fr", ""])
def test_windows_that_go_ahead_of_the_first_say_what_they_would_after_it(opening):
    async def stages(samples, job):
        """Each window's level tells which it is. The third leans to French, and the fourth is plainly English."""
        number = round(samples[-1] * 10) - 2
        language = [opening, "de", job.likely_language or "fr", "en"][number]
        calls.append(number)
        if len(calls) == 4:
            all_started.set()
        if job.options.patient:
            await asyncio.wait_for(all_started.wait(), 30)
        return a_word_a_second(job, f"{language}{number}", language)

    async def streamed():
        return [segment async for part in pipeline.stream(recording, UNBROKEN) for segment in part.segments]

    levels = np.repeat([0.2, 0.3, 0.4, 0.5], np.array([31, 26, 26, 20]) * RATE)
    recording = upload(levels * np.resize([-1, 1], len(levels)))
    calls, all_started, pipeline = [], asyncio.Event(), Pipeline(open_family(SETTINGS), SETTINGS, stages)
    whole = asyncio.run(pipeline.transcribe(recording, UNBROKEN))
    assert sorted(calls[4:]) == {"de": [2, 3], "fr": [1, 3], "": []}[opening]
    assert whole.segments == asyncio.run(streamed())


def test_a_stream_goes_on_from_any_part_with_no_word_lost_or_repeated():
    async def stages(samples, job):
        return a_word_a_second(job, f"{job.likely_language}{job.seed}", "de")

    async def parts(done):
        return [part async for part in pipeline.stream(recording, UNBROKEN, done)]

    recording = upload(np.random.default_rng(0).normal(0, 0.1, 100 * RATE))
    pipeline, done = Pipeline(open_family(SETTINGS), SETTINGS, stages), Progress()
    whole = asyncio.run(parts(None))
    assert len(whole) > 4
    for count, part in enumerate(whole[:-1], 1):
        done.add(part)
        assert [each.segments for each in asyncio.run(parts(done))] == [each.segments for each in whole[count:]]
    with pytest.raises(UnavailableError, match="cuts recordings differently"):
        asyncio.run(parts(Progress(1, until=1.0)))


class Replica:
    """Stands in for a handle. A call with "poison" kills it, and so every call that it has."""

    def __init__(self):
        self.calls, self.deaths, self.present = [], 0, True

    def options(self, **_):
        return self

    def remote(self, name):
        async def routed():
            await asyncio.sleep(0 if self.present else 3600)

        async def work():
            deaths = self.deaths
            self.calls.append(name)
            await asyncio.sleep(0.25 if name == "poison" else 0.5)
            self.deaths += name == "poison"
            if self.deaths > deaths:
                raise ActorUnavailableError("Gone.", None)
            return InputError("Bad.") if name == "bad" else name

        kind = type("Response", (SimpleNamespace,), {"__await__": lambda _: work().__await__()})
        return kind(_fetch_future_result_async=routed, cancel=list)


def called(replica, *names, settings=SETTINGS):
    async def run():
        hop = Hop(replica, "decoder", settings)
        return await asyncio.gather(*(hop.call(0, name) for name in names), return_exceptions=True)

    return asyncio.run(run())


def test_only_the_call_that_kills_is_given_up(monkeypatch):
    monkeypatch.setattr(metrics, "count_retry", lambda *_: None)
    first, poison, last = called(replica := Replica(), "a", "poison", "b")
    assert (first, type(poison), last, replica.deaths) == ("a", GaveUpError, "b", MOST_LOSSES)


def test_bad_input_is_not_retried_and_no_wait_is_endless():
    replica = Replica()
    assert (type(*called(replica, "bad")), replica.calls) == (InputError, ["bad"])
    replica.present = False
    (error,) = called(replica, "a", settings=local_settings({"limits.wait_seconds": 0.01}))
    assert (type(error), "wait_seconds" in str(error)) == (UnavailableError, True)
