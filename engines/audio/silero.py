"""Silero VAD's network, from the weights in its package, arranged to score many frames at once.

Its convolutions see only four steps a frame, which runtimes handle badly. As one matrix product for each step,
over all frames, they take a quarter of the time.
"""

from collections.abc import Sequence
from importlib.metadata import distribution

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

from engines.ops.linear import pack_linears

State = np.ndarray | None

_FRESH = np.zeros((2, 1, 128), np.float32)
_FFT_SIZE = 256
_STRIDES = {"conv1": 1, "conv2": 2, "conv3": 2, "conv4": 1}


class _Convolution(nn.Module):
    """Three steps wide, padded, and with a ReLU, on inputs that are flattened step by step."""

    def __init__(self, weight: Tensor, bias: Tensor, steps: int, stride: int) -> None:
        super().__init__()
        self._columns, self._products = [], nn.ModuleList()
        for middle in range(0, steps, stride):
            first, stop = max(middle - 1, 0), min(middle + 2, steps)
            taps = weight[..., first - middle + 1 : stop - middle + 1].mT.flatten(1).contiguous()
            product = nn.Linear(taps.shape[1], len(taps), device="meta")
            product.load_state_dict({"weight": taps, "bias": bias}, assign=True)
            self._products.append(product.requires_grad_(False))
            self._columns.append(slice(first * weight.shape[1], stop * weight.shape[1]))

    def forward(self, x: Tensor) -> Tensor:
        steps = [product(x[:, columns]) for product, columns in zip(self._products, self._columns, strict=True)]
        return torch.cat(steps, 1).relu_()


class Silero:
    def __init__(self) -> None:
        # Found by path, because importing silero_vad sets torch to one thread.
        weights = load_file(str(distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k.safetensors")))
        self._taper = torch.hann_window(_FFT_SIZE)
        self._encoder, steps = nn.Sequential(), 4
        for name, stride in _STRIDES.items():
            self._encoder.append(_Convolution(weights[f"{name}.weight"], weights[f"{name}.bias"], steps, stride))
            steps //= stride
        pack_linears(self._encoder, rows=256)
        self._memory = nn.LSTM(128, 128)
        self._memory.load_state_dict({name: weights[f"lstm_cell.{name[:-3]}"] for name in self._memory.state_dict()})
        self._verdict = weights["final_conv.weight"].flatten(), weights["final_conv.bias"]

    @torch.inference_mode()
    def __call__(self, frames: np.ndarray, state: State) -> tuple[np.ndarray, State]:
        """Each frame's probability of speech. frames: (count, 576), each 512 samples after the 64 before them."""
        outputs, after = self._memory(self._encoded(frames), None if state is None else tuple(torch.from_numpy(state)))
        return self._probabilities(outputs), torch.stack(after).numpy()

    @torch.inference_mode()
    def side_by_side(self, frames: Sequence[np.ndarray], states: Sequence[State]) -> list[tuple[np.ndarray, State]]:
        """The same, for a few frames of each of many streams."""
        counts = [len(each) for each in frames]
        before = torch.from_numpy(np.stack([_FRESH if state is None else state for state in states], 2))
        packed = pack_sequence(list(self._encoded(np.concatenate(frames)).split(counts)), enforce_sorted=False)
        outputs, after = self._memory(packed, tuple(before))
        rows, afters = (
            self._probabilities(pad_packed_sequence(outputs, batch_first=True)[0]),
            torch.stack(after).numpy(),
        )
        return [(rows[index, :count], afters[:, :, index]) for index, count in enumerate(counts)]

    def _encoded(self, frames: np.ndarray) -> Tensor:
        reflected = torch.from_numpy(np.concatenate([frames, frames[:, -2:-66:-1]], 1))
        spectrum = torch.fft.rfft(reflected.unfold(1, _FFT_SIZE, _FFT_SIZE // 2) * self._taper)
        return self._encoder(torch.from_numpy(np.abs(spectrum.numpy())).flatten(1))

    def _probabilities(self, outputs: Tensor) -> np.ndarray:
        weight, bias = self._verdict
        return ((outputs.relu() * weight).sum(-1) + bias).sigmoid().numpy()
