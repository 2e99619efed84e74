"""The int8 kernels against plain torch, at the shapes of whisper-base and of turbo."""

import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from engines.ops import int8, reference
from engines.ops.attention import FullAttention
from engines.ops.linear import GeluLinear
from engines.ops.threads import side_by_side


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def worst_row(result, expected):
    assert result.shape == expected.shape
    return ((result - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "bias", "rows"),
    [
        (nn.Linear, 512, 1536, True, (2, 300)),
        (GeluLinear, 1280, 5120, True, (3,)),
        (nn.Linear, 5120, 1280, True, (1,)),
        (nn.Linear, 512, 51865, False, (5,)),
        (nn.Linear, 37, 50, True, (7,)),
    ],
)
def test_linear(kind, inputs, outputs, bias, rows):
    source, x = kind(inputs, outputs, bias).requires_grad_(False), torch.randn(*rows, inputs)
    assert worst_row(int8.Int8Linear(source)(x), source(x)) < 0.025


def test_an_outlier_leaves_room_for_the_other_channels():
    source, x = nn.Linear(512, 512).requires_grad_(False), torch.randn(4, 512)
    x[:, 7], source.weight[:, 7] = 60, 0
    assert worst_row(int8.Int8Linear(source)(x), source(x)) < 0.06


@pytest.mark.parametrize("rows", [1, 2, 9])
@pytest.mark.parametrize("signs", [(1, 1), (-1, -1), (1, -1), (1, 1, 1, -1)])
def test_sums_of_the_largest_values_do_not_saturate(rows, signs):
    source = nn.Linear(5120, 32, bias=False).requires_grad_(False)
    pattern = torch.tensor(signs, dtype=torch.float32).repeat(5120 // len(signs))
    source.weight[:] = torch.from_numpy(int8._rotated_columns(pattern[None].numpy()).T)
    x = source.weight[:1].repeat(rows, 1)
    assert worst_row(int8.Int8Linear(source)(x), source(x)) < 0.01


def test_a_row_depends_on_no_other():
    linear, x = int8.Int8Linear(GeluLinear(512, 2048).requires_grad_(False)), torch.randn(260, 512)
    x[1], x[2], x[3] = 1e6, 0, torch.nan
    together = linear(x)
    assert together[2].isfinite().all()
    for row in (0, 2, 4, 259):
        torch.testing.assert_close(together[row], linear(x[row : row + 1])[0], atol=1e-6, rtol=0)


@pytest.mark.parametrize(("frames", "heads", "head_dim"), [(1500, 2, 64), (77, 20, 64), (31, 4, 6)])
def test_full_attention(frames, heads, head_dim):
    qkv = torch.randn(2, frames, 3, heads, head_dim) + torch.randn(3, heads, head_dim)
    attend = int8.Int8FullAttention()
    result = attend(qkv)
    assert worst_row(result, FullAttention(head_dim)(qkv)) < 0.05
    assert torch.equal(result[1:], attend(qkv[1:]))


@pytest.mark.parametrize(("heads", "width"), [(8, 512), (20, 1280)])
def test_attention_to_audio(heads, width):
    audio, query = torch.randn(3, 1500, width) + torch.randn(width), torch.randn(6, heads, width)
    windows, scale = torch.tensor([2, 2, -1, 0, 1, 2]), 3 * width**-0.5
    rounded = int8.Int8Audio()
    for window, states in [(0, audio[1]), *enumerate(audio)]:
        rounded.admit(window, states)
    result, busy = rounded.attend(query, windows, scale), windows >= 0
    assert worst_row(result[busy], reference.attend_to_audio(query, audio, windows, scale)[busy]) < 0.06
    assert result.isfinite().all()
    torch.testing.assert_close(result[1:2], rounded.attend(query[1:2], windows[1:2], scale))


def test_nested_work_from_several_threads_keeps_its_order():
    def table(_):
        return side_by_side(lambda row: side_by_side(lambda column: (row, column), range(20)), range(20))

    with ThreadPoolExecutor(4) as callers:
        tables = list(callers.map(table, range(20)))
    assert tables == [[[(row, column) for column in range(20)] for row in range(20)]] * 20


def test_a_part_that_fails_fails_the_whole():
    with pytest.raises(ZeroDivisionError):
        side_by_side(lambda part: 1 / part, [3, 2, 1, 0])


def test_helpers_that_never_started_hold_no_tensors():
    def used_tensor(_):
        tensor = torch.zeros(1)
        side_by_side(tensor.add, [1, 2])
        return weakref.ref(tensor)

    def outer(_):
        return sum(each() is not None for each in [used_tensor(index) for index in range(200)])

    threads = torch.get_num_threads()
    assert max(side_by_side(outer, range(threads))) <= threads


def test_onnx_runtime_is_first_imported_with_its_telemetry_off():
    program = (
        "import os, sys, deployments.app, engines.whisper.family, rayscribe.cli, engines.backends;"
        "assert 'onnxruntime' not in sys.modules; engines.backends.onnxruntime();"
        "assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'"
    )
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"ORT_DISABLE_TELEMETRY": "0"})
