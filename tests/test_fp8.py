"""The FP8 encoder, with the same rounding on any device."""

import numpy as np
import pytest
import torch
from speech import AUDIO, TEXTS, run_command, transcribe, wer

from engines.embedded import Embedded, local_settings
from engines.families import open_family
from engines.ops.fp8 import FP8, Fp8Linear
from engines.runtimes.encoders import torch_encoder

SETTINGS = local_settings({"model": "openai/whisper-tiny", "device": "cpu", "precision": "fp8"})


@pytest.fixture(scope="module")
def encoder():
    return torch_encoder(open_family(SETTINGS), SETTINGS)


@pytest.fixture(scope="module")
def features():
    square_wave = np.sign(np.sin(np.arange(480_000, dtype=np.float32) / 9))
    extract = open_family(SETTINGS).feature_extractor(torch.device("cpu"), torch.float32)
    return torch.stack(extract([AUDIO[0], square_wave, AUDIO[1] * 0]))


def test_no_input_reaches_the_end_of_the_range(encoder, features):
    def record(_, inputs):
        peaks.append(inputs[0].float().abs().max())

    peaks = []
    hooks = [each.register_forward_pre_hook(record) for each in encoder.modules() if isinstance(each, Fp8Linear)]
    assert encoder(torch.cat([features, 1000 * torch.randn_like(features[:1])])).isfinite().all()
    for hook in hooks:
        hook.remove()
    assert len(peaks) == 3
    assert 1 < min(peaks) < max(peaks) < torch.finfo(FP8).max


def test_batch_mates_change_nothing(encoder, features):
    assert torch.equal(encoder(features[[0, 1]])[0], encoder(features[[0, 2]])[0])


def test_the_words_hold():
    with Embedded(SETTINGS) as pipeline:
        assert wer(TEXTS[0], transcribe(pipeline, AUDIO[0]).text) < 20


def test_compare_leaves_out_the_tensors_that_have_a_gain():
    options = ("--precision", "fp8", "--mark", "layers.1.*", "--tolerance", 0.3)
    result = run_command("compare", "--model", SETTINGS.model, *options)
    assert (result.exit_code, "layers.1.fc2" in result.stdout, "layers.1.fc1" in result.stdout) == (0, True, False)
