"""Whisper in int8 beside fp32, with real weights."""

import asyncio

import pytest
import torch
from speech import AUDIO, TEXTS, transcribe, upload, wer

from engines.embedded import Embedded, local_settings
from engines.families import open_family
from engines.ops.reference import Lanes
from engines.options import Options
from engines.parallel.world import World
from engines.runtimes.differences import difference
from engines.runtimes.encoders import serving_encoder
from engines.whisper.checkpoint import Checkpoint
from engines.whisper.network import LoadedDecoder
from engines.whisper.tokenizer import Tokenizer

GIVEN = {"model": "openai/whisper-base", "device": "cpu"}
INT8, FP32 = (local_settings(GIVEN | {"precision": precision}) for precision in ("int8", "fp32"))


@pytest.fixture(scope="module")
def features():
    return torch.stack(open_family(FP32).feature_extractor(torch.device("cpu"), torch.float32)(AUDIO[:3]))


@pytest.fixture(scope="module")
def pipeline():
    with Embedded(INT8) as pipeline:
        yield pipeline


@torch.no_grad()
def encoded(settings, features):
    return serving_encoder(open_family(settings), settings)(features)


@torch.no_grad()
def logprobs(settings, features):
    """Of each next token, given the first clip's true text."""
    checkpoint = Checkpoint(settings.model)
    tokenizer, network = Tokenizer(checkpoint), LoadedDecoder(checkpoint, settings, World())
    prompt = [tokenizer.start, tokenizer.languages["en"], tokenizer.transcribe, tokenizer.no_timestamps]
    tokens, cache = torch.tensor(prompt + tokenizer.encode(f" {TEXTS[0].lower()}")), network.cache(1)
    cache.admit(0, encoded(settings, features[:1])[0])
    slots = torch.zeros_like(tokens)
    lanes = Lanes(tokens, slots, torch.arange(len(tokens)), slots, slots[None])
    return network(lanes, cache)[0].log_softmax(1)


def test_it_is_the_default_on_a_cpu():
    assert local_settings(GIVEN) == INT8


def test_the_encoder_is_near_fp32_and_a_window_depends_on_no_other(features):
    together = encoded(INT8, features)
    assert 1e-3 < difference("output", together[:1], encoded(FP32, features[:1])).relative_error < 0.08
    assert torch.equal(together[1:2], encoded(INT8, features[1:2]))


def test_next_tokens_are_as_likely_as_in_fp32(features):
    ours, expected = logprobs(INT8, features), logprobs(FP32, features)
    assert 0 < (expected.exp() * (expected - ours)).sum(1).mean() < 0.003


@pytest.mark.parametrize("beam_size", [1, 3])
def test_words_and_their_times_are_those_of_fp32(pipeline, exact, beam_size):
    ours, expected = (transcribe(each, AUDIO[1], beam_size=beam_size) for each in (pipeline, exact))
    assert wer(expected.text, ours.text) == 0
    assert [word.start for word in ours.words] == pytest.approx([word.start for word in expected.words], abs=0.1)


def test_clips_together_are_heard_as_they_are_alone(pipeline):
    async def together():
        return await asyncio.gather(*(pipeline.transcribe(upload(clip), Options()) for clip in AUDIO))

    alone = " ".join(transcribe(pipeline, clip).text for clip in AUDIO)
    assert wer(alone, " ".join(each.text for each in asyncio.run(together()))) < 3


def test_two_ranks_hear_what_one_does(pipeline):
    with Embedded(INT8.model_copy(update={"tensor_parallel": 2})) as split:
        assert wer(transcribe(pipeline, AUDIO[1]).text, transcribe(split, AUDIO[1]).text) == 0


@torch.no_grad()
def test_a_lanes_logits_depend_on_no_other_lane():
    network = LoadedDecoder(Checkpoint(INT8.model), INT8, World())
    cache, random = network.cache(11), torch.Generator().manual_seed(0)
    cache.past.normal_(generator=random)
    cache.admit(0, torch.randn(cache.audio.shape[1:], generator=random))

    def logits(slots):
        origins = torch.arange(11)[:, None].expand(-1, 448)
        return network(Lanes(500 + slots, slots, 3 + 9 * slots, slots * 0, origins), cache)[0]

    slots = torch.arange(11)
    assert torch.equal(logits(slots), torch.cat([logits(part) for part in slots.split([1, 2, 3, 5])]))
