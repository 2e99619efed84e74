"""The prediction network and the joiner, and one greedy step of many clips that never asks the host anything."""

import re

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from engines.ops.linear import embedding
from engines.parakeet.checkpoint import Shape, Weights
from engines.parakeet.encoder import MOST_STATES

_ALIGNMENT = 16
"""The joiner's outputs are padded to a multiple of this, which a GPU's fast matrix products need."""


class Transducer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, outputs = shape.decoder_hidden_size, shape.vocab_size + len(shape.durations)
        self.embedding = embedding(shape.vocab_size, width)
        self.lstm = nn.ModuleList(nn.LSTMCell(width, width) for _ in range(shape.num_decoder_layers))
        self.decoder_projector = nn.Linear(width, width)
        self.head = nn.Linear(width, outputs + -outputs % _ALIGNMENT)

    def predict(self, tokens: Tensor, memory: Tensor) -> Tensor:
        """The memory after these tokens: each LSTM layer's two states, then the prediction. (planes, clips, width)."""
        x = self.embedding(tokens)
        planes: list[Tensor] = []
        for index, cell in enumerate(self.lstm):
            x, kept = cell(x, (memory[2 * index], memory[2 * index + 1]))
            planes += x, kept
        return torch.stack([*planes, self.decoder_projector(x)])

    def join(self, states: Tensor, memory: Tensor) -> Tensor:
        """The logits of each token, then of each duration."""
        return self.head((states + memory[-1]).relu_())


def arranged(stored: Weights) -> Weights:
    weights = {re.sub(r"(\w+)_l(\d+)$", r"\2.\1", name.partition(".")[2]): tensor for name, tensor in stored.items()}
    padding = -len(weights["head.bias"]) % _ALIGNMENT
    weights["head.weight"] = pad(weights["head.weight"], (0, 0, 0, padding))
    weights["head.bias"] = pad(weights["head.bias"], (0, padding))
    return weights


class Slots:
    """Where each clip's search stands. A step works on the first so many slots, in use or not."""

    def __init__(self, network: Transducer, shape: Shape, count: int) -> None:
        self._network, self._shape, like = network, shape, network.embedding.weight
        self._states = like.new_zeros(count * MOST_STATES, like.shape[1])
        self._memory = like.new_zeros(2 * len(network.lstm) + 1, count, like.shape[1])
        self._origins = torch.arange(count, device=like.device) * MOST_STATES
        self._durations = torch.tensor(shape.durations, device=like.device)
        self._frames, self._repeats = torch.zeros(2, count, dtype=torch.int64, device=like.device)
        self._fresh = network.predict(self._frames.new_full([1], shape.blank_token_id), self._memory[:, :1])

    def admit(self, slots: Tensor, places: Tensor, states: Tensor) -> None:
        self._states.index_copy_(0, places, states)
        self._memory[:, slots] = self._fresh
        self._frames.index_fill_(0, slots, 0)
        self._repeats.index_fill_(0, slots, 0)

    def join(self, count: int) -> tuple[Tensor, Tensor]:
        """Each slot's token, and rows of its id, log-probability, first frame and next frame."""
        shape, frames, repeats = self._shape, self._frames[:count], self._repeats[:count]
        states = self._states.index_select(0, self._origins[:count] + frames.clamp(max=MOST_STATES - 1))
        logits = self._network.join(states, self._memory[:, :count])
        logprobs, tokens = logits[:, : shape.vocab_size].log_softmax(1, torch.float32).max(1)
        durations = self._durations[logits[:, shape.vocab_size :][:, : len(self._durations)].argmax(1)]

        # A blank always moves on, and so does a frame that has had its most tokens.
        repeats += 1
        durations = torch.maximum(durations, (tokens == shape.blank_token_id) | (repeats == shape.max_symbols_per_step))
        repeats *= durations == 0
        found = torch.stack([tokens, logprobs, frames, frames + durations])
        frames += durations
        return tokens, found

    def predict(self, tokens: Tensor) -> None:
        memory = self._memory[:, : len(tokens)]
        blank = (tokens == self._shape.blank_token_id)[:, None]
        torch.where(blank, memory, self._network.predict(tokens, memory), out=memory)
