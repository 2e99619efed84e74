"""Parakeet with its trained weights, against transformers."""

import asyncio

import numpy as np
import pytest
import torch
import transformers
from speech import AUDIO, TEXTS, music, reading, silence, transcribe, wer

from benchmarks.parakeet import MODEL
from engines.audio import RATE
from engines.embedded import Embedded, local_settings
from engines.errors import InputError
from engines.options import Chunking, Job, Options
from engines.parakeet.features import NormalisedLogMel
from engines.transcript import Transcript

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def parakeet():
    with Embedded(local_settings({"model": MODEL, "precision": "fp32"})) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def extract():
    extractor = transformers.AutoFeatureExtractor.from_pretrained(MODEL)
    return lambda clip: extractor(clip, sampling_rate=RATE, return_tensors="pt")


def test_features_match_at_any_length_and_in_any_company(extract):
    clips = [*AUDIO[:2], *(AUDIO[2][9000:][:length] for length in (3200, 3201, 3239, 3240, 3359))]
    ours = NormalisedLogMel(128, CPU, torch.float32)
    for clip, features in zip(clips, ours(clips), strict=True):
        expected = extract(clip)
        torch.testing.assert_close(
            features[:, :-1], expected.input_features[expected.attention_mask], atol=2e-3, rtol=0
        )
        torch.testing.assert_close(features, ours([clip])[0], atol=1e-4, rtol=0)
    assert all(each.isfinite().all() for each in ours([AUDIO[0][:1], AUDIO[0][:319], silence(30)]))


@pytest.mark.filterwarnings("ignore:Using the model-agnostic")
def test_packed_clips_get_the_tokens_times_and_probabilities_that_transformers_gives_each_alone(parakeet, extract):
    async def together():
        return await asyncio.gather(*(parakeet.run_stages(clip, Job(Options(), 0, 0, False, 0)) for clip in AUDIO))

    model, logits = transformers.ParakeetForTDT.from_pretrained(MODEL), []
    model.joint.register_forward_hook(lambda _module, _inputs, output: logits.append(output.flatten()[:8193]))
    for clip, decoded in zip(AUDIO, asyncio.run(together()), strict=True):
        logits.clear()
        expected, result = model.generate(**extract(clip)), Transcript(decoded.segments)
        ids, durations = expected.sequences[0, 1:], expected.durations[0, 1:]
        spoken = ids != model.config.blank_token_id
        assert [token.id for token in result.tokens] == ids[spoken].tolist()
        logprobs = torch.stack(logits).log_softmax(1).amax(1)[spoken].tolist()
        assert [token.logprob for token in result.tokens] == pytest.approx(logprobs, abs=2e-3)
        starts = ((durations.cumsum(0) - durations) * 0.08)[spoken]
        opening = [token.utf8.startswith(b" ") for token in result.tokens]
        assert [word.start for word in result.words] == pytest.approx(starts[opening].tolist(), abs=1e-4)
        assert decoded.times.batch["encoder"] == len(AUDIO)
        assert all(decoded.times.seconds[part] > 0 for part in ("encoder", "decoder", "joiner"))


@pytest.mark.parametrize(("before", "after", "threshold"), [(0, 0.4, 0.5), (2, 2, 0.5), (5, 4, 0)])
def test_digital_silence_changes_no_word_and_only_shifts_times(parakeet, before, after, threshold):
    words = AUDIO[4][3000:24000]
    result = transcribe(parakeet, np.r_[silence(before), words, silence(after)], chunking=Chunking(threshold))
    assert wer("he might even have been made", result.text) == 0
    assert before <= result.words[0].start < before + 0.3


def test_room_noise_around_a_few_words_does_not_empty_the_transcript(parakeet):
    padded = np.pad(AUDIO[4][3000:24000], RATE)
    noisy = padded + np.random.default_rng(0).normal(0, 2e-3, len(padded))
    assert wer("he might even have been made", transcribe(parakeet, noisy).text) == 0


def test_a_long_recording(parakeet):
    samples, text = reading([0, 1, 2, 3, 4, 0, 2])
    result = transcribe(parakeet, np.r_[samples, silence(5), music(5), silence(5), AUDIO[1]])
    assert wer(f"{text} {TEXTS[1]}", result.text) < 5
    assert all(
        one.start <= one.end <= other.start + 1e-6 for one, other in zip(result.words, result.words[1:], strict=False)
    )
    assert result.languages == [], "the model does not say"


@pytest.mark.parametrize(
    ("option", "param"),
    [
        ({"languages": ("en",)}, "language"),
        ({"prompt": "Dashwood"}, "prompt"),
        ({"keywords": ("Dashwood",)}, "keywords"),
        ({"temperature": 0.2}, "temperature"),
        ({"beam_size": 2}, "beam_size"),
        ({"task": "translate"}, "model"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(parakeet, option, param):
    with pytest.raises(InputError, match=MODEL) as refusal:
        transcribe(parakeet, AUDIO[1], **option)
    assert refusal.value.param == param
