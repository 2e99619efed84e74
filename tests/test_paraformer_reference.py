"""Paraformer against the funasr package, on seeded weights.

PARAFORMER_CMVN may name a trained model's am.mvn, to use in place of a generated one.
"""

import asyncio
import os
import shutil
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from seeded_paraformer import CONFIG, PIECES, save
from speech import AUDIO

from engines.audio import RATE
from engines.embedded import Embedded, local_settings
from engines.families import open_family
from engines.options import Job, Options
from engines.paraformer.cif import token_frames
from engines.paraformer.text import join
from engines.transcript import Transcript

pytestmark = pytest.mark.skipif(not find_spec("funasr"), reason="needs funasr")

CPU = torch.device("cpu")
EXACT = {"device": "cpu", "precision": "fp32"}
SPEECH = np.concatenate(AUDIO)
MIXED = [*AUDIO, *(SPEECH[RATE : RATE + length] for length in (400, 1360, 5000, 9000, 17000, 20 * RATE))]
UNUSUAL = CONFIG | {
    "frontend_conf": {"window": "povey", "n_mels": 16, "frame_length": 32, "frame_shift": 20, "lfr_m": 4, "lfr_n": 3},
    "encoder_conf": CONFIG["encoder_conf"] | {"attention_heads": 2, "kernel_size": 8, "sanm_shfit": 3},
    "predictor_conf": CONFIG["predictor_conf"] | {"l_order": 2, "smooth_factor": 0.9, "noise_threshold": 0.02},
    "decoder_conf": CONFIG["decoder_conf"] | {"num_blocks": 3, "sanm_shfit": None},
}
"""Every choice that Paraformer-large leaves alone. Its features are as wide as its states."""


def funasr(module):
    """Left to itself, the package imports each of its models, which takes a quarter of a minute.

    It also asks for TorchScript, which torch no longer has. Its functions then run as the Python that they are.
    """
    unscripted = patch("torch.jit.script", lambda function: function, create=True)
    with patch("pkgutil.walk_packages", return_value=[]), unscripted, patch.dict(os.environ):
        return import_module(f"funasr.{module}")


def funasr_model(folder):
    """As `funasr.AutoModel` loads a folder, but without its look for updates on the network."""
    for part in ("frontends.wav_frontend", "tokenizer.char_tokenizer", "models.sanm.encoder"):
        funasr(part)
    for part in ("cif_predictor", "decoder", "model"):
        funasr(f"models.paraformer.{part}")
    choices = {"device": "cpu", "ncpu": torch.get_num_threads(), "frontend_conf": {"dither": 0.0}}
    return funasr("auto.auto_model").AutoModel.build_model(model=str(folder), hub="hf", **choices)


def saved_by_funasr(folder, config, pieces=PIECES):
    network, _ = funasr_model(save(folder, config, pieces))
    save(folder, config, pieces, network)
    if config["frontend_conf"]["n_mels"] == 80 and (cmvn := os.environ.get("PARAFORMER_CMVN")):
        shutil.copyfile(cmvn, folder / "am.mvn")
    return folder, *funasr_model(folder)


@pytest.fixture(scope="module", params=[CONFIG, UNUSUAL], ids=["usual", "unusual"])
def model(request, tmp_path_factory):
    return saved_by_funasr(tmp_path_factory.mktemp("paraformer"), request.param)


def test_features_match_at_every_length_alone_and_in_batches(model):
    folder, _, parts = model
    frontend = parts["frontend"]
    extract = open_family(local_settings(EXACT | {"model": str(folder)})).feature_extractor(CPU, torch.float32)
    frame, shift = frontend.frame_length * RATE // 1000, frontend.frame_shift * RATE // 1000
    # Each count of frames through ten stacks, at its fewest and its most samples. After that the pattern repeats.
    lengths = [frame + shift * more + spare for more in range(10 * frontend.lfr_n) for spare in (0, shift - 1)]
    clips = [SPEECH[RATE : RATE + length] for length in lengths] + [clip for clip in MIXED if len(clip) >= frame]
    clips = [clips[index] for index in np.random.default_rng(0).permutation(len(clips))]
    for clip, batched in zip(clips, extract(clips), strict=True):
        (expected,), _ = frontend(torch.tensor(clip)[None], [len(clip)])
        for features in (batched, *extract([clip])):
            torch.testing.assert_close(features[:, :-1], expected, rtol=0, atol=1e-3)
            assert (features[:, -1] == 1).all()


def funasr_result(network, parts, clip):
    """The text, and the id and log-probability of each token that fired."""
    scores = [torch.zeros(0, 1)]
    with torch.no_grad(), network.decoder.register_forward_hook(lambda *call: scores.append(call[2][0][0])):
        results = network.inference([torch.tensor(clip)], key=["clip"], **parts)
    logprobs, ids = scores[-1].log_softmax(-1).max(-1)
    return results[0][0]["text"] if results else "", ids.tolist(), logprobs.tolist()


def check_against_funasr(folder, network, parts, clips):
    async def together(some):
        jobs = [pipeline.run_stages(clip, Job(Options(), len(clip) / RATE, 0, False, 0)) for clip in some]
        return [Transcript(decoded.segments, times=decoded.times) for decoded in await asyncio.gather(*jobs)]

    with Embedded(local_settings(EXACT | {"model": str(folder)})) as pipeline:
        alone = [asyncio.run(together([clip]))[0] for clip in clips]
        packed = asyncio.run(together(clips))
    assert max(each.times.batch["encoder"] for each in packed) > pipeline.settings.encoder.batch_size
    for clip, *results in zip(clips, alone, packed, strict=True):
        text, ids, logprobs = funasr_result(network, parts, clip)
        written = join(["" if id < 3 else parts["token_list"][id] for id in ids])
        for result in results:
            assert result.text == text
            assert [token.id for token in result.tokens] == [ids[index] for index in written]
            assert [token.logprob for token in result.tokens] == pytest.approx([logprobs[i] for i in written], abs=2e-3)
    return [token.id for each in packed for token in each.tokens]


def test_tokens_and_text_match_alone_and_packed(model):
    frame = model[2]["frontend"].frame_length * RATE // 1000
    ids = check_against_funasr(*model, [clip for clip in MIXED if len(clip) >= frame])
    assert len(ids) > 100
    assert len(set(ids)) > 15, "the seeded model does not just repeat itself"


def test_token_times_match():
    weights = torch.rand(300, generator=torch.Generator().manual_seed(0)) * (torch.arange(300) % 60 > 20) / 2
    peaks = funasr("models.paraformer.cif_predictor").cif_wo_hidden_v1(weights[None], 1.0)[0]
    times = np.transpose(token_frames(weights.cumsum(0).numpy())) * 60
    # FunASR takes the last token for the end mark, and stretches the one before it.
    _, expected = funasr("utils.timestamp_tools").ts_prediction_lfr6_standard(
        weights, peaks, ["a"] * (len(times) - 1), upsample_rate=1
    )
    np.testing.assert_allclose(times[:-2], expected[:-1], atol=1.01)


ODD = ["中", "文", "𫖯", "a", "i", "B", "é", "the", "it's", "'", "un@@", "s@@", "-@@", "1@@", "9@@", "7", ".", "&", "@"]


@settings(max_examples=1000)
@given(st.lists(st.sampled_from([*ODD, "<unk>", "<s>", "</s>"]), max_size=12))
@example(["中", "a", "i", "文", "un@@", "s@@", "a", "a", "i", "a", "the", "中", "s@@"])
def test_joining_matches(pieces):
    expected, _ = funasr("utils.postprocess_utils").sentence_postprocess(pieces)
    assert "".join(join(pieces).values()).removeprefix(" ") == expected
