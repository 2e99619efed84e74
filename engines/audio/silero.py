"""Silero VAD's network, from the weights in its package, arranged to score many frames at once.

Its convolutions see only four steps a frame, which runtimes handle badly. As one matrix product for each step,
over all frames, they take a quarter of the time.
"""

from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import distribution
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load_file

from engines.ops.ort import Kernel

type State = np.ndarray | None

_FRESH = np.zeros((2, 128), np.float32)
_FFT_SIZE = 256
_STEPS = 4
_STRIDES = {"conv1": 1, "conv2": 2, "conv3": 2, "conv4": 1}

_ENCODER = "encoder (float[M, 516] spectra) => (float[M, 128] conv4) {{ {convolutions} }}"

_SCORER = """
scorer (float[T, N, 128] encoded, int32[N] counts, float[1, N, 128] h, float[1, N, 128] c)
=> (float[T, 1, N, 1] speech, float[1, N, 128] last_h, float[1, N, 128] last_c) {
    outputs, last_h, last_c = LSTM<hidden_size = 128>(encoded, inputs, recurrent, biases, counts, h, c)
    positive = Relu(outputs)
    product = MatMul(positive, verdict)
    logits = Add(product, verdict_bias)
    speech = Sigmoid(logits)
}"""

_STEP = """
    {step}_seen = Slice({source}, {step}_first, {step}_stop, columns)
    {step} = com.microsoft.FusedGemm<activation = "Relu">({step}_seen, {step}_taps, {name}_bias)
"""


def _convolutions(weights: dict[str, np.ndarray]) -> tuple[str, dict[str, Any]]:
    """Nodes and their constants. Each is three steps wide and padded, on inputs that are flattened step by step."""
    nodes, source, steps = "", "spectra", _STEPS
    constants: dict[str, Any] = {"columns": [1]}
    for name, stride in _STRIDES.items():
        weight, constants[f"{name}_bias"] = weights[f"{name}.weight"], weights[f"{name}.bias"]
        middles = {f"{name}_{middle}": middle for middle in range(0, steps, stride)}
        for step, middle in middles.items():
            first, stop = max(middle - 1, 0), min(middle + 2, steps)
            constants[f"{step}_first"], constants[f"{step}_stop"] = np.array([[first], [stop]]) * weight.shape[1]
            constants[f"{step}_taps"] = np.concatenate(weight.T[first - middle + 1 : stop - middle + 1])
            nodes += _STEP.format(step=step, source=source, name=name)
        nodes += f"{name} = Concat<axis = 1>({', '.join(middles)})"
        source, steps = name, len(middles)
    return nodes, constants


class Silero:
    def __init__(self) -> None:
        def gates(name: str) -> np.ndarray:
            """From torch's order to ONNX's."""
            return np.concatenate([np.split(weights[f"lstm_cell.{name}"], 4)[gate] for gate in (0, 3, 1, 2)])[None]

        # Found by path, because importing silero_vad sets torch to one thread.
        weights = load_file(str(distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k.safetensors")))
        convolutions, constants = _convolutions(weights)
        self._taper = torch.hann_window(_FFT_SIZE)
        self._encoder = Kernel(_ENCODER.format(convolutions=convolutions), **constants)
        self._scorer = Kernel(
            _SCORER,
            inputs=gates("weight_ih"),
            recurrent=gates("weight_hh"),
            biases=np.hstack([gates("bias_ih"), gates("bias_hh")]),
            verdict=weights["final_conv.weight"][0],
            verdict_bias=weights["final_conv.bias"],
        )

    def encode(self, frames: np.ndarray) -> np.ndarray:
        """The part that needs no state. frames: (count, 576), each 512 samples after the 64 before them."""
        reflected = np.concatenate([frames, frames[:, -2:-66:-1]], 1)
        steps = torch.from_numpy(reflected).unfold(1, _FFT_SIZE, _FFT_SIZE // 2) * self._taper
        return self._encoder(spectra=np.abs(torch.fft.rfft(steps).numpy()).reshape(len(frames), -1))

    def score(self, encoded: Sequence[np.ndarray], states: Sequence[State]) -> list[tuple[np.ndarray, State]]:
        """For each stream, its frames' probabilities of speech. Streams of about one length go in step."""
        by_length = defaultdict(list)
        results: dict[int, tuple[np.ndarray, State]] = {}
        for stream, own in enumerate(encoded):
            by_length[(len(own) - 1).bit_length()].append(stream)
        for streams in by_length.values():
            scored = self._in_step([encoded[each] for each in streams], [states[each] for each in streams])
            results.update(zip(streams, scored, strict=True))
        return [results[stream] for stream in range(len(encoded))]

    def _in_step(self, encoded: Sequence[np.ndarray], states: Sequence[State]) -> list[tuple[np.ndarray, State]]:
        counts = np.array(list(map(len, encoded)), np.int32)
        padded = np.zeros((counts.max(), len(counts), 128), np.float32)
        for stream, own in enumerate(encoded):
            padded[: len(own), stream] = own
        h, c = np.stack([_FRESH if state is None else state for state in states], 1)[:, None]
        speech, *after = self._scorer.outputs(encoded=padded, counts=counts, h=h, c=c)
        rows = zip(speech[:, 0, :, 0].T, counts, np.stack(after, 2)[0], strict=True)
        return [(probabilities[:count], state) for probabilities, count, state in rows]
