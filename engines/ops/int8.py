"""Matrix products in int8 on a CPU. No two windows or lanes share a step, so no request affects another.

A few of Whisper's channels are so large that the rest would round to nothing. So both sides of a product are
first rotated, in blocks of channels. That spreads an outlier over its block and leaves the product as it was.
"""

from itertools import product

import numpy as np
import torch
from torch import Tensor, nn

from engines.ops.attention import FullAttention
from engines.ops.linear import GeluLinear, is_plain_linear, swap_modules
from engines.ops.ort import Kernel
from engines.ops.reference import lanes_by_window
from engines.ops.threads import side_by_side

_HADAMARD = torch.kron(0.5 - torch.eye(4), 0.5 - torch.eye(4))
"""Orthogonal, with all entries of one size."""
_ROWS = 250
"""So many rows at a time stay in a core's cache from rounding to activation."""
_QUERIES = 500
_WEIGHTS = 1 << 23
"""A larger matrix is cut by its outputs, so that threads can share even one row's product."""

_EACH_ROW, _ALL_ROWS = [1], [0, 1]

_PRODUCT = """
    tiny = Constant<value_float = 1e-20>()
    one = Constant<value_float = 1.0>()
    most = Constant<value_float = 127.0>()
    zero = Constant<value = uint8 {128}>()

    shape = Shape(x)
    blocked = Reshape(x, blocks)
    turned = MatMul(blocked, rotation)
    rotated = Reshape(turned, shape)

    sizes = Abs(rotated)
    largest = ReduceMax(sizes, step_for)
    bound = Add(largest, tiny)
    gain = Div(most, bound)
    step = Div(bound, most)
    scaled = Mul(rotated, gain)
    rounded = QuantizeLinear(scaled, one, zero)
    product = com.microsoft.MatMulIntegerToFloat(rounded, weight, step, weight_step, zero)
"""

_LINEAR = f"linear (float[M, K] x) => (float[M, N] y) {{ {_PRODUCT} y = Add(product, bias) }}"
_GELU_LINEAR = f"linear (float[M, K] x) => (float[M, N] y) {{ {_PRODUCT} y = com.microsoft.FastGelu(product, bias) }}"

_ATTENTION = f"""
attention (
    float[M, K] x, int8[K, N] weight, float[N] weight_step, int8[N, K] values, float[K] value_step, float[K] mean
) => (float[M, K] y) {{
    {_PRODUCT}
    row = Constant<value_ints = [1]>()
    levels = Constant<value_float = 255.0>()

    shares = Softmax(product)
    peak = ReduceMax<keepdims = 0>(shares, row)
    share_step = Div(peak, levels)
    share_steps = Unsqueeze(share_step, row)
    rounded_shares = QuantizeLinear<axis = 0>(shares, share_step)
    mixed = com.microsoft.MatMulIntegerToFloat(rounded_shares, values, share_steps, value_step)
    y = Add(mixed, mean)
}}"""


def _rotation(width: int) -> Tensor:
    return torch.eye(1) if width % len(_HADAMARD) else _HADAMARD


def _rotated(x: Tensor) -> Tensor:
    rotation = _rotation(x.shape[-1])
    return (x.reshape(-1, len(rotation)) @ rotation).view(x.shape)


def _kernel(graph: str, width: int, step_for: list[int], **constants: np.ndarray | Tensor) -> Kernel:
    rotation = _rotation(width)
    return Kernel(graph, rotation=rotation, blocks=[-1, len(rotation)], step_for=step_for, **constants)


def _rounded(weight: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Matrices of (..., inputs, outputs) in int8, and the step of each output.

    Without VNNI, x86 adds each two neighbouring products in 16 bits. They cannot overflow if the two weights
    also add up to at most 128.
    """
    pairs = weight[..., :-1:2, :] + weight[..., 1::2, :]
    step = torch.maximum(weight.abs().amax(-2), pairs.abs_().amax(-2)).clamp_(min=1e-20) / 127
    return (weight / step[..., None, :]).round_().to(torch.int8).contiguous().numpy(), step.numpy()


def _attended(keys: Tensor, values: Tensor) -> dict[str, np.ndarray]:
    """The attention kernel's inputs for keys and values of (..., frames, width).

    Both lose their mean. The keys' makes no difference to a softmax. The values' is added back whole, and so
    stands in for the frames whose share rounds to nothing.
    """
    mean = values.mean(-2)
    weight, weight_step = _rounded(_rotated(keys - keys.mean(-2, keepdim=True)).mT)
    rounded, step = _rounded(values - mean[..., None, :])
    return {"weight": weight, "weight_step": weight_step, "values": rounded, "value_step": step, "mean": mean.numpy()}


class Int8Linear(nn.Module):
    def __init__(self, source: nn.Linear) -> None:
        super().__init__()
        graph = _GELU_LINEAR if isinstance(source, GeluLinear) else _LINEAR
        self._outputs, width = source.weight.shape
        bias = torch.zeros(self._outputs) if source.bias is None else source.bias
        self._blocks = []
        for outputs in _slices(self._outputs, _WEIGHTS // width):
            weight, step = _rounded(_rotated(source.weight[outputs]).T)
            kernel = _kernel(graph, width, _EACH_ROW, weight=weight, weight_step=step, bias=bias[outputs])
            self._blocks.append((outputs, kernel))

    def forward(self, x: Tensor) -> Tensor:
        def compute(tile: tuple[slice, tuple[slice, Kernel]]) -> None:
            rows, (outputs, kernel) = tile
            result[rows, outputs] = kernel(x=inputs[rows])

        inputs = x.numpy().reshape(-1, x.shape[-1])
        if len(inputs) <= _ROWS and len(self._blocks) == 1:
            result = self._blocks[0][1](x=inputs)
        else:
            result = np.empty((len(inputs), self._outputs), np.float32)
            side_by_side(compute, product(_slices(len(inputs), _ROWS), self._blocks))
        return torch.from_numpy(result.reshape(*x.shape[:-1], -1))


class Int8FullAttention(nn.Module):
    """A block of one head's queries shares a step, which saves a pass over the scores."""

    def __init__(self, head_dim: int) -> None:
        super().__init__()
        self._kernel = _kernel(_ATTENTION, head_dim, _ALL_ROWS)

    def forward(self, qkv: Tensor) -> Tensor:
        def compute(at: tuple[int, int, slice]) -> None:
            window, head, rows = at
            inputs = {name: array[window, head] for name, array in attended.items()}
            result[window, rows, head] = self._kernel(x=queries[window, head, rows] * head_dim**-0.5, **inputs)

        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        windows, heads, frames, head_dim = query.shape
        queries, attended = query.numpy(), _attended(key, value)
        result = np.empty((windows, frames, heads, head_dim), np.float32)
        side_by_side(compute, product(range(windows), range(heads), _slices(frames, _QUERIES)))
        return torch.from_numpy(result).flatten(2)


class Int8Audio:
    """Windows of encoder output, each packed once as the keys and values of all its decoder steps."""

    def __init__(self) -> None:
        self._kernels: dict[int, Kernel] = {}

    def admit(self, window: int, states: Tensor) -> None:
        self._kernels[window] = _kernel(_ATTENTION, states.shape[1], _EACH_ROW, **_attended(states, states))

    def attend(self, query: Tensor, windows: Tensor, scale: float) -> Tensor:
        """As `reference.attend_to_audio`."""

        def compute(run: tuple[int, slice]) -> None:
            window, lanes = run
            rows = queries[lanes].reshape(-1, queries.shape[-1])
            result[lanes].reshape(rows.shape)[:] = self._kernels[window](x=rows)

        queries, result = query.numpy() * scale, np.zeros(query.shape, np.float32)
        side_by_side(compute, lanes_by_window(windows))
        return torch.from_numpy(result)


def _slices(length: int, most: int) -> list[slice]:
    return [slice(start, start + most) for start in range(0, length, most)]


def round_to_int8(network: nn.Module) -> None:
    def rounded(module: nn.Module) -> nn.Module:
        if isinstance(module, FullAttention):
            return Int8FullAttention(module.head_dim)
        return Int8Linear(module) if is_plain_linear(module) else module

    swap_modules(network, rounded)
