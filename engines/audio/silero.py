"""Silero VAD's network, from the weights in its package, arranged to score many frames at once.

Its convolutions see only four steps a frame, which runtimes handle badly. As dense matrices over all
frames they take a third of the time.
"""

from importlib.metadata import distribution

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import conv1d, pad

from engines.ops.linear import pack_linears

State = tuple[Tensor, Tensor] | None

_FFT_SIZE = 256
_STRIDES = {"conv1": 1, "conv2": 2, "conv3": 2, "conv4": 1}


def _dense(weight: Tensor, bias: Tensor, steps: int, stride: int) -> nn.Linear:
    """A padded convolution as one matrix, on inputs that are flattened step by step."""
    basis = torch.eye(steps * weight.shape[1]).unflatten(1, (steps, -1)).mT
    response = conv1d(basis, weight, stride=stride, padding=1).mT
    layer = nn.Linear(len(basis), response[0].numel(), device="meta")
    layer.load_state_dict(
        {"weight": response.flatten(1).T.contiguous(), "bias": bias.repeat(response.shape[1])}, assign=True
    )
    return layer.requires_grad_(False)


class Silero:
    def __init__(self) -> None:
        # Found by path, because importing silero_vad sets torch to one thread.
        weights = load_file(str(distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k.safetensors")))
        self._taper = torch.hann_window(_FFT_SIZE)
        self._encoder, steps = nn.Sequential(), 4
        for name, stride in _STRIDES.items():
            self._encoder.extend([_dense(weights[f"{name}.weight"], weights[f"{name}.bias"], steps, stride), nn.ReLU()])
            steps //= stride
        pack_linears(self._encoder, rows=256)
        self._memory = nn.LSTM(128, 128)
        self._memory.load_state_dict({name: weights[f"lstm_cell.{name[:-3]}"] for name in self._memory.state_dict()})
        self._verdict = weights["final_conv.weight"].flatten(), weights["final_conv.bias"]

    @torch.no_grad()
    def __call__(self, frames: np.ndarray, state: State) -> tuple[np.ndarray, State]:
        """Each frame's probability of speech. frames: (count, 576), each 512 samples after the 64 before them."""
        pieces = pad(torch.from_numpy(frames), (0, 64), "reflect").unfold(1, _FFT_SIZE, _FFT_SIZE // 2)
        spectrum = torch.fft.rfft(pieces * self._taper)
        magnitudes = (spectrum.real.square() + spectrum.imag.square()).sqrt()
        outputs, state = self._memory(self._encoder(magnitudes.flatten(1)), state)
        weight, bias = self._verdict
        return (outputs.relu() @ weight + bias).sigmoid().numpy(), state
