"""In-flight batching: a search's result never depends on what else is in the decoder."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch
from speech import AUDIO

from engines.decoding.loop import StepLoop
from engines.embedded import local_settings
from engines.families import open_family
from engines.parallel.world import World
from engines.stages import encoder_stage, feature_stage, unwrap
from engines.whisper.checkpoint import Checkpoint
from engines.whisper.engine import TorchDecoder
from engines.whisper.search import DETECT, Search
from engines.whisper.tokenizer import Tokenizer

SETTINGS = local_settings({"model": "openai/whisper-tiny", "precision": "fp32", "decoder.batch_size": 8})


@pytest.fixture(scope="module")
def decoder():
    checkpoint = Checkpoint(SETTINGS.model)
    return TorchDecoder(checkpoint, Tokenizer(checkpoint), SETTINGS, World())


def through(stage, items):
    async def tensors():
        return [
            output if isinstance(output, Exception) else (await unwrap(output)).tensor for output in await stage(items)
        ]

    return asyncio.run(tensors())


@pytest.fixture(scope="module")
def searches():
    family, tokens = open_family(SETTINGS), Tokenizer(Checkpoint(SETTINGS.model))
    states = through(encoder_stage(family, SETTINGS), through(feature_stage(family, SETTINGS), AUDIO))
    timed = [tokens.start, DETECT, tokens.transcribe]
    plain = [*timed, tokens.no_timestamps]
    variants = [
        {"prompt": plain},
        {"prompt": timed, "timestamps": True, "beam_size": 5},
        {"prompt": [tokens.previous, *tokens.encode(" An old book." * 40), *plain]},
        {"prompt": plain, "temperature": 1.0, "seed": 7},
        {"prompt": plain, "beam_size": 2, "max_length": 9},
    ]
    shared = {"frames": 300, "language_bias": np.zeros(99, np.float32), "min_length": 0, "max_length": 200}
    return [Search(tensor, **shared | variant) for tensor, variant in zip(states, variants, strict=True)]


def run(decoder, searches, steps_between=0):
    ended = {}
    for search in searches:
        decoder.add(search)
        for _ in range(steps_between):
            ended.update(decoder.step())
    while len(ended) < len(searches):
        ended.update(decoder.step())
    return [ended[search] for search in searches]


@pytest.fixture(scope="module")
def alone(decoder, searches):
    return [run(decoder, [search])[0] for search in searches]


@pytest.mark.parametrize("steps_ahead", [0, 1])
@pytest.mark.parametrize("steps_between", [0, 3])
def test_mixed_options_share_steps_and_keep_their_results(
    decoder, searches, alone, monkeypatch, steps_ahead, steps_between
):
    monkeypatch.setattr(decoder, "steps_ahead", steps_ahead)
    monkeypatch.setattr(decoder, "_burst", lambda: 1 + len(decoder._scheduler.running) // 2)
    together = run(decoder, searches + [replace(search) for search in searches], steps_between)
    assert max(hypothesis.batch for hypothesis in together) > 2
    for ours, expected in zip(together, alone * 2, strict=True):
        assert (ours.prompt, ours.tokens) == (expected.prompt, expected.tokens)
        np.testing.assert_allclose(ours.logprobs, expected.logprobs, atol=1e-3)
        assert np.median(np.abs(np.subtract(ours.frames, expected.frames))) == 0


def test_a_search_that_is_alone_at_times_attends_to_its_own_keys_and_values(decoder, searches, alone, monkeypatch):
    monkeypatch.setattr(decoder, "lone", decoder.lone or decoder._network.lone_window())
    results = [run(decoder, [search])[0] for search in searches] + run(decoder, searches, steps_between=5)
    assert decoder.lone.layers[0].keys.any()
    for ours, expected in zip(results, alone * 2, strict=True):
        assert (ours.prompt, ours.tokens) == (expected.prompt, expected.tokens)
        np.testing.assert_allclose(ours.logprobs, expected.logprobs, atol=1e-3)


def test_beams_that_fill_the_context_while_the_host_is_ahead(decoder, searches, monkeypatch):
    monkeypatch.setattr(decoder, "steps_ahead", 1)
    prompt = [searches[2].prompt[0], *[500] * 440, *searches[0].prompt]
    (hypothesis,) = run(decoder, [replace(searches[0], prompt=prompt, beam_size=2, min_length=449, max_length=448)])
    assert len(hypothesis.prompt + hypothesis.tokens) == 448


def test_sampling_follows_its_seed(decoder, searches, alone):
    assert run(decoder, [replace(searches[3], seed=8)])[0].tokens != alone[3].tokens


def test_a_cancelled_search_frees_its_slots(decoder, searches, alone):
    async def scenario():
        endless = [
            asyncio.create_task(loop(replace(searches[0], min_length=449, max_length=448, beam_size=8)))
            for _ in range(50)
        ]
        await asyncio.sleep(0.2)
        for task in endless:
            task.cancel()
        return await loop(searches[0])

    loop = StepLoop(decoder)
    hypothesis = asyncio.run(scenario())
    loop.close()
    assert (hypothesis.tokens, hypothesis.batch) == (alone[0].tokens, 1)


@pytest.mark.parametrize(("worth_a_step", "last_more_in"), [(2, 1000), (8, 0)])
def test_steps_wait_for_searches_that_are_on_their_way(decoder, searches, worth_a_step, last_more_in):
    async def scenario():
        first = asyncio.create_task(loop(replace(short), more_in=1000))
        await asyncio.sleep(0.3)
        assert not first.done()
        return await asyncio.wait_for(asyncio.gather(first, loop(short, last_more_in)), 60)

    short, loop = replace(searches[0], max_length=6), StepLoop(decoder, worth_a_step)
    first, second = asyncio.run(scenario())
    loop.close()
    assert first.tokens == second.tokens


def test_a_bad_search_fails_alone(decoder, searches, alone):
    async def scenario():
        return await asyncio.gather(
            loop(searches[0]), loop(replace(searches[0], states=torch.zeros(3))), return_exceptions=True
        )

    loop = StepLoop(decoder)
    good, bad = asyncio.run(scenario())
    loop.check_health()
    loop.close()
    assert good.tokens == alone[0].tokens
    assert isinstance(bad, ValueError)


def test_a_bad_item_does_not_fail_its_batch_mates():
    stage = feature_stage(open_family(SETTINGS), SETTINGS)
    first, bad, last = through(stage, [AUDIO[0], np.zeros(500_000, np.float32), AUDIO[1]])
    assert isinstance(bad, ValueError)
    torch.testing.assert_close([first, last], through(stage, AUDIO[:2]))
