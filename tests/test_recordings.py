"""Whole recordings through the real model, with default settings."""

import asyncio
import gc
from itertools import pairwise

import numpy as np
import psutil
import pytest
from speech import AUDIO, TEXTS, encode, music, reading, ring_tone, silence, transcribe, upload, wer

from engines.audio import RATE
from engines.embedded import Embedded, local_settings
from engines.families import open_family
from engines.options import Chunking, Options
from engines.pipeline import Pipeline
from engines.transcript import Decoded

LONG, LONG_TEXT = reading([0, 1, 2, 3, 4, 2, 0, 4, 1, 3, 0, 2, 1])


def noise(seconds, level):
    return np.random.default_rng(0).normal(0, level, seconds * RATE)


def watched(base, stages):
    """The real pipeline, with `stages` standing between it and the model."""
    return Pipeline(open_family(base.settings), base.settings, stages)


@pytest.mark.parametrize(
    "sound",
    [silence(20), silence(0.001), noise(20, 0.05), noise(20, 1e-4), ring_tone(40), music(40)],
    ids=["silence", "an instant", "hiss", "faint hiss", "ring tone", "music"],
)
def test_no_speech_gives_no_text(base, sound):
    transcript = transcribe(base, sound, segment_times=True)
    assert (transcript.segments, transcript.duration) == ([], len(sound) / RATE)


@pytest.mark.parametrize("offset", [0, 0.1])
def test_quiet_speech(base, offset):
    assert wer(TEXTS[0], transcribe(base, encode(AUDIO[0] / 1000 + offset, "wav", "pcm_f32le")).text) < 10


def test_a_quiet_speaker_between_loud_ones(base):
    recording = np.concatenate([AUDIO[0] * 2, silence(0.5), AUDIO[4] / 50, silence(0.5), AUDIO[1] * 2])
    assert "might even have been made" in transcribe(base, recording).text


@pytest.mark.parametrize("around", [0, 20])
def test_one_word(base, around):
    word = next(word for word in transcribe(base, AUDIO[4]).words if word.text == " himself.")
    spoken = AUDIO[4][round(word.start * RATE) :]
    assert "self" in transcribe(base, np.concatenate([silence(around), spoken, silence(around)])).text.lower()


def test_language_is_detected_on_speech_and_times_are_the_recordings(base):
    transcript = transcribe(base, np.concatenate([ring_tone(40), AUDIO[0], music(20), AUDIO[1]]), segment_times=True)
    assert transcript.languages == ["en"]
    assert wer(f"{TEXTS[0]} {TEXTS[1]}", transcript.text) < 15
    assert transcript.segments[0].start == pytest.approx(40.2, abs=0.5)
    assert transcript.words[-1].end == pytest.approx(transcript.duration - 0.3, abs=0.5)


@pytest.mark.parametrize(
    "options",
    [{}, {"segment_times": True}, {"prompt": "A reading from Jane Austen.", "temperature": 0.6}],
    ids=["plain", "timed", "prompt and temperature"],
)
@pytest.mark.parametrize("chunking", [Chunking(), Chunking(threshold=0)], ids=["cut at pauses", "cut through speech"])
def test_long_speech_loses_and_doubles_nothing(base, options, chunking):
    transcript = transcribe(base, LONG, chunking=chunking, **options)
    assert len({segment.window_start for segment in transcript.segments}) >= 3
    for phrase in ("leisure", "young man", "selfish", "respectable", "himself", "might", "rather"):
        assert transcript.text.lower().count(phrase) == LONG_TEXT.count(phrase), phrase
    assert all(a.start <= a.end <= b.start for a, b in pairwise(transcript.words))


def test_sampling_repeats(base):
    first, second = (transcribe(base, AUDIO[2], temperature=0.8).tokens for _ in range(2))
    assert [token.id for token in first] == [token.id for token in second]


def test_real_repetition_is_kept(base):
    assert transcribe(base, np.tile(AUDIO[1], 9)).text.count("young man") == 9


def test_a_chant_is_decoded_with_bounded_work_and_later_speech_is_recovered():
    """A syllable repeated for half a minute sends greedy decoding into a loop."""
    chant = np.tile(AUDIO[0][round(4.3 * RATE) : round(4.55 * RATE)], 116)
    recording = np.concatenate([chant, silence(1), AUDIO[0]])
    with Embedded(local_settings({"model": "openai/whisper-tiny", "device": "cpu", "precision": "int8"})) as tiny:
        transcript = transcribe(tiny, recording, chunking=Chunking(threshold=0.05), languages=("en",))
    assert transcript.text.endswith("in his power to do for them.")
    assert len(transcript.tokens) < 448


def test_speech_that_the_model_skips_gets_another_pass(base):
    async def stops_early_once(samples, job):
        passes.append(job.seconds)
        return await base.run_stages(samples[: 7 * RATE] if len(passes) == 1 else samples, job)

    passes, (samples, text) = [], reading([0, 3, 4])
    assert wer(text, transcribe(watched(base, stops_early_once), samples).text) < 15
    assert len(passes) == 2


def test_keywords_set_spelling(base):
    assert "Dashwoode" in transcribe(base, AUDIO[0], keywords=("Mr. Jon Dashwoode",)).text


def test_batch_mates_do_not_change_the_text(base):
    async def together():
        requests = [(AUDIO[1], Options()), (LONG[: 29 * RATE], Options(beam_size=2, segment_times=True))]
        return await asyncio.gather(*(base.transcribe(upload(samples), options) for samples, options in requests))

    assert asyncio.run(together())[0].text == transcribe(base, AUDIO[1]).text


def test_leaving_drops_the_windows_that_are_queued(base):
    async def stages(samples, job):
        calls.append(asyncio.current_task())
        await asyncio.Event().wait()

    async def leave():
        request = asyncio.create_task(
            watched(base, stages).transcribe(upload(np.tile(LONG, 10)), Options(languages=("en",)))
        )
        while len(calls) < base.settings.limits.windows_per_request:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        request.cancel()
        await asyncio.wait([request, *calls])

    calls = []
    asyncio.run(leave())
    assert len(calls) == base.settings.limits.windows_per_request
    assert all(call.cancelled() for call in calls)


def test_long_files_without_speech_hold_up_nobody(base):
    async def stages(samples, job):
        return Decoded([])

    async def race():
        pipeline = watched(base, stages)
        silent = asyncio.create_task(pipeline.transcribe(upload(silence(1200)), Options()))
        await asyncio.sleep(0)
        await pipeline.transcribe(upload(AUDIO[1]), Options())
        return silent.cancel()

    assert asyncio.run(race()), "the short file waited for the long one"


def test_reading_long_files_again_and_again_takes_no_more_memory(base):
    """The model is left out, since its memory is allocated at start-up. benchmarks.memory measures the whole."""

    async def stages(samples, job):
        peaks.append(psutil.Process().memory_info().rss)
        return Decoded([])

    data, peaks = encode(np.tile(LONG, 28), "mp4", "alac", 8000), []
    pipeline = watched(base, stages)
    transcribe(pipeline, LONG)
    gc.collect()
    short = max(peaks)
    for _ in range(3):
        assert transcribe(pipeline, data).duration > 1800
    assert max(peaks) - short < 60 * 2**20  # One pass decodes 120 MB of samples.
