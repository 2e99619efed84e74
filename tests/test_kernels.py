"""Each Triton kernel against its torch reference. With no GPU they run in Triton's interpreter."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

pytest.importorskip("triton")

from engines.ops import kernels, reference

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


def test_attend_to_past(random):
    cache, query = random(4, 448, 2, 3, 64), random(5, 3, 3, 64)[:, 0]
    positions = torch.tensor([0, 31, 32, 100, 446], device=DEVICE)
    origins = torch.randint(3, (5, 448), device=DEVICE)
    cache[3] = torch.nan
    origins[torch.arange(448, device=DEVICE) > positions[:, None]] = 3
    expected = reference.attend_to_past(query.float(), cache.float(), origins, positions)
    assert_close(kernels.attend_to_past(query, cache, origins, positions), expected)


@pytest.mark.parametrize(("heads", "width", "windows"), [(20, 1280, [1]), (6, 384, [2, 2, -1, 0, 1])])
def test_attend_to_audio(random, heads, width, windows):
    audio, query = random(3, 1500, width), random(heads, len(windows), width)
    windows = torch.tensor(windows, device=DEVICE)
    expected = reference.attend_to_audio(query.float(), audio.float(), windows, 0.125)
    result = kernels.attend_to_audio(query, audio, windows, 0.125)
    assert_close(result[:, windows >= 0], expected[:, windows >= 0])
