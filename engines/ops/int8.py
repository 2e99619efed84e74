"""Matrix products in int8 on a CPU. No two windows or lanes share a step, so no request affects another.

A few of Whisper's channels are so large that the rest would round to nothing. So both sides of a product are
first rotated, in blocks of channels. That spreads an outlier over its block and leaves the product as it was.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from itertools import product
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from engines.ops.attention import FullAttention
from engines.ops.linear import GeluLinear, is_plain_linear, swap_modules
from engines.ops.ort import Kernel
from engines.ops.reference import lanes_by_window
from engines.ops.threads import side_by_side

_ROWS = 250
"""So many rows at a time stay in a core's cache from rounding to activation."""
_WEIGHTS = 1 << 23
"""A larger matrix is cut by its outputs, so that threads can share even one row's product."""

_PRODUCT = "product (uint8[M, K] x, int8[K, N] weight) => (int32[M, N] y) { y = MatMulInteger(x, weight, zero) }"


@cache
def _loops() -> ModuleType:
    """Numba is slow to import."""
    return import_module("engines.ops.loops.int8")


@cache
def _unpacked(zero: int) -> Kernel:
    return Kernel(_PRODUCT, zero=np.uint8(zero))


def _rotated_columns(rows: np.ndarray) -> np.ndarray:
    """The rows, rotated and transposed. As one long row the columns are rotated alike, and in far longer loops."""
    columns = np.ascontiguousarray(rows.T)
    return columns if len(columns) % 16 else _loops().rotated(columns.reshape(1, -1)).reshape(columns.shape)


class _Matrix:
    """(inputs, outputs) in int8, with a step for each output. It multiplies bytes in which `zero` stands for 0."""

    def __init__(self, weight: np.ndarray, zero: int, lasting: bool = True) -> None:
        """One that is `lasting` is packed once, and not at each product."""
        rounded, self.steps = _loops().round_columns(weight)
        kernel = Kernel(_PRODUCT, zero=np.uint8(zero), weight=rounded) if lasting else _unpacked(zero)
        self.sums: Callable[..., np.ndarray] = kernel if lasting else partial(kernel, weight=rounded)


class Int8Linear(nn.Module):
    def __init__(self, source: nn.Linear) -> None:
        super().__init__()
        self._with_gelu, (self._outputs, width) = isinstance(source, GeluLinear), source.weight.shape
        self._bias = np.zeros(self._outputs, np.float32) if source.bias is None else source.bias.numpy()
        self._blocks = [
            (outputs, _Matrix(_rotated_columns(source.weight[outputs].numpy()), _loops().ZERO))
            for outputs in _slices(self._outputs, _WEIGHTS // width)
        ]

    def forward(self, x: Tensor) -> Tensor:
        def compute(tile: tuple[slice, tuple[slice, _Matrix]]) -> None:
            rows, (outputs, matrix) = tile
            rounded, steps = _loops().rotate_and_round(inputs[rows])
            sums, bias = matrix.sums(x=rounded), self._bias[outputs]
            _loops().restore(sums, steps, matrix.steps, bias, self._with_gelu, result[rows], outputs.start)

        inputs = x.contiguous().numpy().reshape(-1, x.shape[-1])
        result = np.empty((len(inputs), self._outputs), np.float32)
        side_by_side(compute, product(_slices(len(inputs), _ROWS), self._blocks))
        return torch.from_numpy(result.reshape(*x.shape[:-1], -1))


class _Attended:
    """Keys and values of (frames, width).

    Both lose their mean. The keys' makes no difference to a softmax. The values' is added back whole, and so
    stands in for the frames whose share rounds to nothing.
    """

    def __init__(self, keys: np.ndarray, values: np.ndarray, lasting: bool) -> None:
        (keys, _), (values, self._mean) = _loops().centred(keys), _loops().centred(values)
        self._keys, self._values = _Matrix(_rotated_columns(keys), _loops().ZERO, lasting), _Matrix(values, 0, lasting)

    def attend(self, queries: np.ndarray, scale: float, result: np.ndarray, column: int = 0) -> None:
        loops, keys, values = _loops(), self._keys, self._values
        rounded, steps = loops.rotate_and_round(queries)
        shares, steps = loops.round_softmax(keys.sums(x=rounded), steps * scale, keys.steps)
        loops.restore(values.sums(x=shares), steps, values.steps, self._mean, False, result, column)


class Int8FullAttention(nn.Module):
    def forward(self, qkv: Tensor) -> Tensor:
        def compute(at: tuple[int, int]) -> None:
            window, head = at
            queries, keys, values = qkv[window, :, :, head].numpy().swapaxes(0, 1).copy()
            attended = _Attended(keys, values, lasting=False)
            for rows in _slices(frames, 2 * _ROWS):
                attended.attend(queries[rows], head_dim**-0.5, result[window, rows], head * head_dim)

        windows, frames, _, heads, head_dim = qkv.shape
        result = np.empty((windows, frames, heads * head_dim), np.float32)
        side_by_side(compute, product(range(windows), range(heads)))
        return torch.from_numpy(result)


class Int8Audio:
    """Windows of encoder output, each packed once as the keys and values of all its decoder steps."""

    def __init__(self) -> None:
        self._windows: dict[int, _Attended] = {}

    def admit(self, window: int, states: Tensor) -> None:
        self._windows[window] = _Attended(states.numpy(), states.numpy(), lasting=True)

    def attend(self, query: Tensor, windows: Tensor, scale: float) -> Tensor:
        """As `reference.attend_to_audio`."""

        def compute(run: tuple[int, slice]) -> None:
            window, lanes = run
            self._windows[window].attend(queries[lanes].reshape(-1, width), scale, result[lanes].reshape(-1, width))

        queries, result, width = query.contiguous().numpy(), np.zeros(query.shape, np.float32), query.shape[2]
        side_by_side(compute, lanes_by_window(windows))
        return torch.from_numpy(result)


def _slices(length: int, most: int) -> list[slice]:
    return [slice(start, start + most) for start in range(0, length, most)]


def round_to_int8(network: nn.Module) -> None:
    def rounded(module: nn.Module) -> nn.Module:
        if isinstance(module, FullAttention):
            return Int8FullAttention()
        return Int8Linear(module) if is_plain_linear(module) else module

    swap_modules(network, rounded)
