"""The SANM encoder, for rows that hold several clips. Attribute names are those of the checkpoint."""

from math import log

import torch
from torch import Tensor, nn

from engines.layouts import clip_numbers
from engines.ops.norm import AddNorm
from engines.paraformer.config import Config, EncoderStack
from engines.paraformer.layers import EPSILON, Memory, attend, attention_bias

STREAM_GAIN = 1 / 32
"""The residual stream of a trained model can pass fp16's range. Only norms read it, so it is kept smaller."""


def with_stream_gain(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights with all that adds to the stream scaled: values, and the end of each branch."""

    def scaled(name: str, weight: Tensor) -> Tensor:
        if ".linear_q_k_v." in name:
            query, key, value = weight.chunk(3)
            return torch.cat([query, key, value.float() * STREAM_GAIN])
        return weight.float() * STREAM_GAIN if ".w_2." in name or name.endswith("linear_out.bias") else weight

    return {name: scaled(name, weight) for name, weight in weights.items()}


class SelfAttention(nn.Module):
    def __init__(self, inputs: int, stack: EncoderStack) -> None:
        super().__init__()
        width, self._heads = stack.output_size, stack.attention_heads
        self.linear_q_k_v = nn.Linear(inputs, 3 * width)
        self.fsmn_block = Memory(width, stack.kernel_size, stack.looks_back)
        self.linear_out = nn.Linear(width, width)

    def forward(self, x: Tensor, present: Tensor, bias: Tensor) -> Tensor:
        query, key, value = self.linear_q_k_v(x).chunk(3, -1)
        return self.fsmn_block(value, present) + self.linear_out(attend(query, key, value, self._heads, bias))


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.w_1, self.w_2 = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.w_2(self.w_1(x).relu())


class EncoderLayer(nn.Module):
    """Takes and returns the residual stream and an update that is yet to be added to it."""

    def __init__(self, inputs: int, stack: EncoderStack) -> None:
        super().__init__()
        self.norm1 = AddNorm(inputs, EPSILON)
        self.self_attn = SelfAttention(inputs, stack)
        self.norm2 = AddNorm(stack.output_size, EPSILON)
        self.feed_forward = FeedForward(stack.output_size, stack.linear_units)

    def forward(self, stream: Tensor, update: Tensor, present: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        stream, x = self.norm1(stream, update)
        mixed = self.self_attn(x, present, bias)
        # A layer that changes the width starts the stream anew.
        stream, x = self.norm2(stream if stream.shape[-1] == mixed.shape[-1] else torch.zeros_like(mixed), mixed)
        return stream, self.feed_forward(x)


class Encoder(nn.Module):
    """From packed features (rows, frames, columns + 1) to states (rows, frames, width), with zeros for padding."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        stack, self._input_gain = config.encoder_conf, config.width**0.5 * STREAM_GAIN
        self.encoders0 = nn.ModuleList([EncoderLayer(config.frontend_conf.columns, stack)])
        self.encoders = nn.ModuleList(EncoderLayer(config.width, stack) for _ in range(stack.num_blocks - 1))
        self.after_norm = AddNorm(config.width, EPSILON)

    def forward(self, features: Tensor) -> Tensor:
        stream, present = features[..., :-1] * self._input_gain, features[..., -1]
        numbers, frames = clip_numbers(present > 0), torch.arange(features.shape[1], device=features.device)
        # Padding is a clip of its own, so every frame has something to attend to.
        together = numbers[:, :, None] == numbers[:, None]
        positions = (together & (frames <= frames[:, None])).float().sum(-1)
        update = (_sinusoids(positions, stream.shape[-1]) * STREAM_GAIN).to(stream.dtype)
        bias = attention_bias(together, stream)
        for layer in (*self.encoders0, *self.encoders):
            stream, update = layer(stream, update, present, bias)
        return self.after_norm(stream, update).normed * present[..., None]


def _sinusoids(positions: Tensor, width: int) -> Tensor:
    """Positions count from 1. In fp32, since fp16 would round the angles by up to an eighth of a radian."""
    steps = torch.arange(width // 2, dtype=torch.float32, device=positions.device)
    angles = positions[..., None] * torch.exp(steps * (-log(10000) / (width // 2 - 1)))
    return torch.cat([angles.sin(), angles.cos()], -1)
