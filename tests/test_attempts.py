"""When a window is tried again. The hypotheses are scripted, so that each verdict is reached for certain."""

import asyncio

import pytest
import torch

from engines.options import Job, Options
from engines.whisper.attempts import RETRY_TEMPERATURES, WhisperDecoder
from engines.whisper.checkpoint import Checkpoint
from engines.whisper.search import DETECT, Hypothesis
from engines.whisper.tokenizer import Tokenizer

LOOP = {"text": " So it begins." + " Over and over." * 100, "ends": False}
UNSURE = {"text": " Mumble.", "logprob": -1.5}
GOOD = {"text": " Plain words."}


@pytest.fixture(scope="module")
def attempt():
    tokenizer = Tokenizer(Checkpoint("openai/whisper-base"))

    def hypothesis(search, text, logprob=-0.2, ends=True, no_speech=0.0):
        tokens = tokenizer.encode(text) + [tokenizer.end] * ends
        prompt = [tokenizer.languages["en"] if id == DETECT else id for id in search.prompt]
        return Hypothesis(prompt, tokens, [logprob] * len(tokens), no_speech, list(range(len(tokens))), 0, 1)

    def run(script, doubtful=False, **options):
        async def loop(search, more_in):
            searches.append(search)
            return hypothesis(search, **script[min(len(searches), len(script)) - 1])

        searches, job = [], Job(Options(**options), 30, 30, doubtful, seed=1)
        decoded = asyncio.run(WhisperDecoder(loop, tokenizer, 448, None)(torch.zeros(1), job))
        return "".join(segment.text for segment in decoded.segments), searches

    return run


@pytest.mark.parametrize("bad", [LOOP, UNSURE], ids=["loop", "unsure"])
def test_a_bad_result_is_tried_again_warmer(attempt, bad):
    text, searches = attempt([bad, bad, GOOD], beam_size=5)
    assert text == GOOD["text"]
    assert [(search.temperature, search.beam_size) for search in searches] == [(0, 5), (0.2, 1), (0.4, 1)]
    assert len({search.seed for search in searches}) == 3


def test_retries_are_bounded_and_a_loop_is_said_once(attempt):
    text, searches = attempt([LOOP], prompt="A prompt.")
    assert text == " So it begins. Over and over."
    assert len(searches) == 1 + len(RETRY_TEMPERATURES)
    assert len(searches[0].prompt) > len(searches[-1].prompt) == 4


def test_the_best_of_unsure_results_is_kept(attempt):
    assert attempt([UNSURE, {"text": " Better.", "logprob": -1.1}, UNSURE])[0] == " Better."


def test_text_is_dropped_only_if_two_signs_say_there_is_no_speech(attempt):
    unheard = GOOD | {"no_speech": 0.9}
    assert attempt([unheard])[0] == attempt([GOOD], doubtful=True)[0] == GOOD["text"]
    assert attempt([unheard], doubtful=True)[0] == attempt([UNSURE | {"no_speech": 0.9}])[0] == ""
