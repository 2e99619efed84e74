"""Each Triton kernel against its torch reference. With no GPU they run in Triton's interpreter."""

import os
from copy import deepcopy

import numpy as np
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

pytest.importorskip("triton")

from engines.layouts import clip_numbers
from engines.ops import kernels, reference
from engines.ops.kernels import audio, paths
from engines.whisper.alignment import first_frames
from engines.whisper.checkpoint import Checkpoint
from engines.whisper.choice import Chooser
from engines.whisper.choice_kernels import FusedChooser
from engines.whisper.search import Search
from engines.whisper.slots import Slots
from engines.whisper.tokenizer import Tokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3} | ({torch.bfloat16: 3e-2} if DEVICE == "cuda" else {})


@pytest.fixture(params=TOLERANCE, ids=str)
def random(request):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(*shape).to(DEVICE, request.param)


def assert_close(result, expected):
    assert (result.float() - expected).norm() / expected.norm() < TOLERANCE[result.dtype]


@pytest.mark.parametrize("width", [384, 1280])
def test_add_norm(random, width):
    stream, update, norm = random(2, 3, width) + 2, random(2, 3, width), torch.nn.LayerNorm(width)
    norm.weight.data, norm.bias.data = random(width), random(width)
    results = kernels.add_norm(stream, update, norm)
    for result, expected in zip(results, reference.add_norm(stream.float(), update.float(), norm.float()), strict=True):
        assert_close(result, expected)


@pytest.mark.parametrize("rows", [1, 2, 9])
@pytest.mark.parametrize("with_gelu", [False, True])
def test_linear(random, rows, with_gelu):
    x, weight, bias = random(rows, 384), random(50, 384) / 20, random(50)
    expected = reference.project(x.float(), weight.float(), bias.float(), with_gelu)
    assert_close(kernels.linear(x, weight, bias, with_gelu), expected)


@pytest.mark.parametrize("lanes", [2, 9])
def test_project_heads(random, lanes):
    weights = random(3, 64, 384)
    for x, matrices in ((random(lanes, 3, 384), weights), (random(lanes, 3, 64), weights.mT)):
        assert_close(kernels.project_heads(x, matrices), torch.einsum("lhi,hoi->lho", x.float(), matrices.float()))


@pytest.mark.parametrize("padding", [0, 30])
def test_attend_to_past(random, padding):
    # Three positions of one prompt, then lanes whose pasts lie all over the first three slots.
    slots = torch.tensor([3, 3, 3, 4, 5, 6, 7, *range(8, 8 + padding)], device=DEVICE)
    positions = torch.tensor([0, 1, 2, 31, 32, 130, 446, *[0] * padding], device=DEVICE)
    cache, qkv = random(8 + padding, 448, 2, 2, 64), random(len(slots), 3, 2, 64)
    cache[3:] = torch.nan
    origins = torch.randint(3, (len(slots), 448), device=DEVICE)
    origins[:3] = 3
    origins = torch.where(torch.arange(448, device=DEVICE) >= positions[:, None], slots[:, None], origins)
    expected_cache = cache.float().clone()
    expected = reference.attend_to_past(qkv.float(), expected_cache, slots, origins, positions)
    assert_close(kernels.attend_to_past(qkv, cache, slots, origins, positions), expected)
    assert torch.equal(cache.float().nan_to_num(), expected_cache.nan_to_num())


def check_attention(attend, random, heads, width, windows):
    states, query = random(3, 1500, width), random(len(windows), heads, width)
    windows = torch.tensor(windows, device=DEVICE)
    expected = reference.attend_to_audio(query.float(), states.float(), windows, 0.125)
    assert_close(attend(query, states, windows, 0.125)[windows >= 0], expected[windows >= 0])


@pytest.mark.parametrize(
    ("heads", "width", "windows"), [(20, 1280, [1]), (6, 384, [2, -1, 0]), (3, 256, [2, 2, *[-1] * 6, 0])]
)
def test_attend_to_audio_in_two_passes(random, heads, width, windows):
    check_attention(audio.attend_in_two_passes, random, heads, width, windows)


@pytest.mark.skipif(DEVICE == "cpu", reason="Gluon has no interpreter")
@pytest.mark.parametrize(("heads", "width"), [(20, 1280), (10, 1280), (8, 512)])
@pytest.mark.parametrize("windows", [[1], [-1, 2, 2, -1, 0], [0, 1, -1, 2] * 70, [-1] * 99 + [1]], ids=len)
def test_attend_to_audio_in_one_pass(random, heads, width, windows):
    from engines.ops.kernels import audio_once

    if not audio.fits_one_pass(heads, width, dtype := random(1).dtype):
        pytest.skip("not for this GPU and type")
    check_attention(audio_once.attend, random, heads, width, windows)
    assert audio._for_many_lanes(heads, width, dtype) is audio_once.attend


@pytest.mark.skipif(DEVICE == "cpu" or torch.cuda.get_device_capability() < (8, 9), reason="needs a GPU with FP8")
@pytest.mark.parametrize(("with_gelu", "gain"), [(False, None), (True, 4.0)])
@pytest.mark.parametrize(("rows", "outputs"), [(100, 400), (100, 384), (3000, 5120)])
def test_fp8_linear(with_gelu, gain, rows, outputs):
    x, weight, bias = (torch.randn(shape, device=DEVICE).half() for shape in ((rows, 1280), (outputs, 1280), outputs))
    assert torch.equal(kernels.to_fp8(x, 256.0).float(), reference.to_fp8(x, 256.0).float())
    inputs = (reference.to_fp8(x, 8), reference.to_fp8(weight, 2), torch.tensor(1e-3, device=DEVICE), bias)
    result, expected = (ops.fp8_linear(*inputs, with_gelu, gain) for ops in (kernels, reference))
    assert result.dtype == expected.dtype
    assert (result.float() - expected.float()).norm() / expected.float().norm() < (0.02 if gain else 0.004)


def test_best_paths():
    torch.manual_seed(0)
    shapes = [(1, 1), (9, 4), (6, 300)] + [(447, 1500)] * (DEVICE == "cuda")
    sizes = torch.tensor(shapes)
    maps = torch.randint(-999, 999, (len(shapes), *sizes.amax(0))) / 64  # Sums of these are exact.
    starts = paths.best_paths(maps.to(DEVICE), sizes.to(DEVICE))
    for row, expected, (tokens, _) in zip(starts, first_frames(maps, sizes), shapes, strict=True):
        assert row[:tokens].tolist() == expected[:tokens].tolist()


def test_the_fused_choice_is_that_of_the_rules():
    checkpoint, device = Checkpoint("openai/whisper-tiny"), torch.device(DEVICE)
    ids, random = Tokenizer(checkpoint), np.random.default_rng(0)
    choosers = [kind(ids, checkpoint.suppressed_tokens, device) for kind in (Chooser, FusedChooser)]
    favourites = [ids.end, choosers[0].rules.blank, checkpoint.suppressed_tokens[0], ids.no_speech, 500]
    timed = [ids.start, ids.start + 1, ids.transcribe]
    variants = [
        {"prompt": [*timed, ids.no_timestamps], "min_length": 8},
        {"prompt": [ids.previous, 7, *timed], "timestamps": True, "last_opening": ids.size},
        {"prompt": timed, "timestamps": True},
        {"prompt": timed, "timestamps": True, "temperature": 0.9, "seed": 2**32 + 5},
        {"prompt": timed, "beam_size": 2},
    ] * (40 if DEVICE == "cuda" else 1)
    shared = {"states": None, "frames": 1, "language_bias": random.normal(size=99), "min_length": 0, "max_length": 11}
    expected = Slots(len(variants), 448, ids, device)
    expected.assign([(Search(**shared | variant), [slot]) for slot, variant in enumerate(variants)])
    state = deepcopy(expected)
    for position in range(10):
        slots = (state.length[: state.idle] == 0).nonzero()[:, 0]
        logits = random.normal(size=(len(slots), ids.size))
        logits[:, ids.first_timestamp :] += random.uniform(-8, 1, (len(slots), 1))
        logits[:, favourites] += random.uniform(0, 4.5, (len(slots), len(favourites)))
        for choose, table in zip(choosers, (expected, state), strict=True):
            choose(torch.tensor(logits, device=device).float(), table, slots, torch.full_like(slots, position))
    for name in ("tokens", "length", "logprobs", "no_speech_prob"):
        torch.testing.assert_close(
            *(getattr(table, name)[: state.idle] for table in (state, expected)), atol=1e-5, rtol=1e-4
        )


def packed_clips():
    present = torch.zeros(3, 150, dtype=torch.bool, device=DEVICE)
    present[0] = present[1, :1] = present[1, 5:70] = present[1, 74:80] = present[1, 84:] = present[2, :20] = True
    return clip_numbers(present), present


def test_attend_by_distance(random):
    (clips, present), inputs = packed_clips(), (random(3, 150, 3, 2, 128), *random(2, 2, 128), random(319, 2, 128))
    result = kernels.attend_by_distance(*inputs, clips)
    assert_close(result[present], reference.attend_by_distance(*(each.float() for each in inputs), clips)[present])
    assert result.isfinite().all()


def test_convolve_clips(random):
    (clips, _), inputs = packed_clips(), (random(3, 150, 320), random(9, 320), random(320))
    expected = reference.convolve_clips(*(each.float() for each in inputs), clips)
    assert_close(kernels.convolve_clips(*inputs, clips), expected)


@pytest.mark.parametrize("with_stem", [False, True])
def test_halve(random, with_stem):
    x = random(2, 16, 80) if with_stem else random(2, 8, 40, 136)
    inputs = [x, (random(2, 8) > -0.5).to(x.dtype), random(9, 136), random(136), *[random(10, 136)] * with_stem]
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_close(kernels.halve(*inputs), reference.halve(*(each.float() for each in inputs)))
