"""Each kernel and loop against its torch reference. With no GPU, kernels run in Triton's interpreter."""

import os
from copy import deepcopy
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

pytest.importorskip("triton")

from engines.layouts import clip_numbers
from engines.ops import kernels, ops_for, reference
from engines.ops.fp8 import FP8
from engines.ops.kernels import audio, paths
from engines.ops.kernels.audio_shared import attend_in_bundles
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
        for ops in {kernels, ops_for(x)}:
            assert_close(ops.project_heads(x, matrices), torch.einsum("lhi,hoi->lho", x.float(), matrices.float()))


def test_open_lanes():
    slots, positions, lengths = torch.tensor([[2, 2, 0, 1, 4], [5, 6, 447, 448, 0], [0, 9, 0, 0, 0]], device=DEVICE)
    tokens, origins, windows = (torch.randint(999, shape, device=DEVICE) for shape in ((5, 448), (5, 448), (5,)))
    result, expected = (
        ops.open_lanes(slots, positions, 4, lengths, tokens, windows, origins.clone()) for ops in (kernels, reference)
    )
    assert result.slots.tolist() == [2, 2, 0, 4, 4]
    torch.testing.assert_close(result, expected)


@pytest.mark.parametrize("padding", [0, 30])
def test_attend_to_past(random, padding):
    # Three positions of one prompt, then lanes whose pasts lie all over the first three slots.
    slots = torch.tensor([3, 3, 3, 4, 5, 6, 7, *range(8, 8 + padding)], device=DEVICE)
    positions = torch.tensor([0, 1, 2, 31, 32, 130, 446, *[0] * padding], device=DEVICE)
    cache, qkv = random(8 + padding, 448, 2, 2, 64), random(len(slots), 3, 2, 64)
    cache[3:] = torch.nan
    origins = torch.randint(3, (len(cache), 448), device=DEVICE)
    origins[slots, positions] = slots
    expected_cache = cache.float().clone()
    expected = reference.attend_to_past(qkv.float(), expected_cache, slots, origins, positions)
    for ops in {kernels, ops_for(qkv)}:
        assert_close(ops.attend_to_past(qkv, written := cache.clone(), slots, origins, positions), expected)
        assert torch.equal(written.float().nan_to_num(), expected_cache.nan_to_num())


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
    assert audio._one_pass(heads, width, dtype) is audio_once.attend


@pytest.mark.parametrize("heads", [3, 20][: 1 + (DEVICE == "cuda")])
def test_attend_to_projected(random, heads):
    inputs = 4 * random(1, heads, 64), *random(2, 1500, heads, 64)
    assert_close(kernels.attend_to_projected(*inputs), reference.attend_to_projected(*(x.float() for x in inputs)))


def rounded_audio(ops, states):
    copy = reference.Bytes.like(states := states.clone())
    for window in zip(states, *copy, strict=True):
        ops.round_audio(*window)
    return states, copy


def test_round_audio(random):
    if random(1).dtype != torch.float16:
        pytest.skip("for fp16 only")
    exact = random(2, 1500, 32) * random(2, 1, 32) + 3 * random(2, 1, 32)
    exact[0, :, 0] = 7
    (states, copy), (_, expected) = rounded_audio(kernels, exact), rounded_audio(reference, exact)
    torch.testing.assert_close(copy.levels, expected.levels)
    step, middle = copy.levels.float()[:, :, None].unbind(1)
    restored = (torch.cat([copy.pairs & 255, copy.pairs >> 8 & 255], 1) - 128) * step + middle
    torch.testing.assert_close(states, restored.half())
    assert ((restored - exact).abs() <= 0.501 * step + 2**-11 * middle.abs()).all()


@pytest.mark.skipif(DEVICE == "cpu", reason="Gluon has no interpreter")
@pytest.mark.parametrize(("heads", "width"), [(20, 1280), (10, 1280), (8, 512)])
@pytest.mark.parametrize("windows", [[-1, 2, 2, -1, 0], [0, 1, -1, 2] * 70], ids=len)
def test_attend_to_bytes(heads, width, windows):
    from engines.ops.kernels import audio_once

    if not audio.fits_one_pass(heads, width, torch.float16):
        pytest.skip("not for this GPU")
    torch.manual_seed(0)
    shapes = (3, 1500, width), (3, 1, width), (3, 1, width), (len(windows), heads, width)
    noise, gains, offsets, query = (torch.randn(shape, device=DEVICE).half() for shape in shapes)
    (states, copy), windows = rounded_audio(kernels, noise * gains + offsets), torch.tensor(windows, device=DEVICE)
    expected = reference.attend_to_audio(query.float(), states.float(), windows, 0.125)
    assert_close(audio_once.attend(query, states * 0, windows, 0.125, copy)[windows >= 0], expected[windows >= 0])


@pytest.mark.parametrize(
    "windows",
    [[2] * 5 + [-1, 0, 0] + [1] * 45 + [0, 2, 2, 2], [0, 0, 0, 1, *[-1] * 60]]
    + [[window for window in (0, 1, -1, 2) * 20 for _ in range(5)]] * (DEVICE == "cuda"),
    ids=len,
)
def test_attend_to_audio_in_bundles(random, windows):
    if random(1).itemsize > 2:
        pytest.skip("for 16 bits only")
    if DEVICE == "cpu":
        check_attention(partial(attend_in_bundles, reference.attend_to_audio), random, 6, 128, windows)
    else:
        for heads, width in ((20, 1280), (10, 1280), (6, 384)):
            check_attention(kernels.attend_to_audio, random, heads, width, windows)


@pytest.mark.parametrize("width", [384, 1280])
def test_rounding_to_int8(random, width):
    x, norm = random(2, 3, width) * random(2, 3, 1), torch.nn.LayerNorm(width).to(DEVICE)
    norm.weight.data, norm.bias.data, x[0, 0] = random(width), random(width), 0
    rounded = kernels.to_int8(x), kernels.add_norm(x, x, norm, rounds=True)[1]
    exact = x.float(), reference.add_norm(x.float(), x.float(), norm.float())[1]
    for result, rows in zip(rounded, exact, strict=True):
        torch.testing.assert_close(result.steps, reference.to_int8(rows).steps)
        assert ((result.restored() - rows).abs() <= 0.501 * result.steps[..., None]).all()


@pytest.mark.skipif(DEVICE == "cpu" or torch.cuda.get_device_capability() < (8, 9), reason="needs a GPU with FP8")
@pytest.mark.parametrize(("rows", "outputs"), [(100, 400), (100, 384), (3000, 5120)])
def test_8_bit_products(rows, outputs):
    shapes = ((2, rows, 1280), (outputs, 1280), outputs)
    x, weight, bias = (torch.randn(shape, device=DEVICE).half() for shape in shapes)
    in_int8 = (reference.to_int8(x), reference.to_int8(weight / 20), bias)
    for name, inputs, tolerance in (
        ("int8_linear", (*in_int8, False, None), 0.001),
        ("int8_linear", (*in_int8, True, 4.0), 0.02),
        ("fp8_linear", (x.to(FP8), weight.to(FP8), torch.tensor(0.05, device=DEVICE), bias), 0.004),
    ):
        result, expected = (getattr(ops, name)(*inputs) for ops in (kernels, reference))
        assert result.dtype == expected.dtype
        assert (result.float() - expected.float()).norm() / expected.float().norm() < tolerance


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU takes its own path, above")
def test_int8_product_without_a_copy_engine(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(multi_processor_count=1, major=8))
    x, weight = reference.to_int8(torch.randn(2, 70, 384)), reference.to_int8(torch.randn(200, 384))
    inputs = (x, weight, torch.randn(200), False, None)
    assert_close(kernels.int8_linear(*inputs), reference.int8_linear(*inputs))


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
        {"prompt": timed, "timestamps": True, "beam_size": 8},
        {"prompt": [*timed, ids.no_timestamps], "beam_size": 8},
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
        torch.testing.assert_close(state.candidate_logprobs, expected.candidate_logprobs, atol=1e-5, rtol=1e-4)
        assert torch.equal(*(table.candidates[expected.candidate_logprobs.isfinite()] for table in (state, expected)))
        for table in (expected, state):
            beams = (table.beam_size > 1) & (table.prompt_length <= position + 1)
            table.tokens[beams, position + 1] = expected.candidates[beams, 1]
    for name in ("tokens", "length", "logprobs", "no_speech_prob"):
        torch.testing.assert_close(
            *(getattr(table, name)[: state.idle] for table in (state, expected)), atol=1e-5, rtol=1e-4
        )


def test_a_beams_candidates_differ_where_logits_tie():
    checkpoint, device = Checkpoint("openai/whisper-tiny"), torch.device(DEVICE)
    ids, slot = Tokenizer(checkpoint), torch.zeros(1, dtype=torch.int64, device=device)
    state, logits = Slots(1, 448, ids, device), torch.zeros(1, ids.size, dtype=torch.float16, device=device)
    state.assign([(Search(None, 1, [ids.start], np.zeros(99), 0, 9, beam_size=5), [0])])
    logits[0, [30000, 700, 600]], logits[0, [9000, 650, 40000]] = 2, 1
    FusedChooser(ids, checkpoint.suppressed_tokens, device)(logits, state, slot, slot)
    assert state.candidates[0, :6].tolist() == [ids.end, 600, 700, 30000, 650, 9000]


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
