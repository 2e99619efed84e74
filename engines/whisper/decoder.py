"""Whisper's decoder network, one step at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from engines.ops import ops_for
from engines.ops.fp8 import RoundedAudio
from engines.ops.int8 import Int8Audio
from engines.ops.linear import embedding
from engines.ops.norm import AddNorm
from engines.ops.reference import Lanes
from engines.whisper.checkpoint import Shape
from engines.whisper.layers import Layer


class Projected(NamedTuple):
    """One layer's view of one window."""

    keys: Tensor
    values: Tensor


type Audio = Tensor | Int8Audio | RoundedAudio | Projected


class Folded(nn.Linear):
    """A projection whose weights are applied head by head, and so must stay a plain matrix."""


def _move_value_bias(_: nn.Module, weights: dict[str, Tensor], at: str, *_rest: object) -> None:
    """Attention's weights sum to one, so the values' bias comes through whole and can join the output's."""
    value_bias, bias = weights.pop(f"{at}v_proj.bias"), weights[f"{at}out_proj.bias"]
    weights[f"{at}out_proj.bias"] = torch.addmv(bias, weights[f"{at}out_proj.weight"], value_bias)


class CrossAttention(nn.Module):
    """Attends to the encoder output itself, so no keys or values need be projected or stored.

    Keys and values are linear in the encoder output X. So q·(X Wkᵀ)ᵀ = (q Wk)·Xᵀ, and p·(X Wvᵀ) = (p·X) Wvᵀ.
    A large-v3 window then takes 3.8 MB of cache instead of 246 MB.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_dim = width // heads
        self.scale = self.head_dim**-0.5
        self.q_proj = nn.Linear(width, width)
        self.k_proj = Folded(width, width, bias=False)
        self.v_proj = Folded(width, width, bias=False)
        self.out_proj = nn.Linear(width, width)
        self.register_load_state_dict_pre_hook(_move_value_bias)

    @property
    def key_weights(self) -> Tensor:
        """(heads, head_dim, width)"""
        return self.k_proj.weight.unflatten(0, (-1, self.head_dim))

    def forward(self, x: Tensor, audio: Audio, windows: Tensor) -> tuple[Tensor, Tensor]:
        ops, query = ops_for(x), self.q_proj(x).unflatten(-1, (-1, self.head_dim))
        if isinstance(audio, Projected):
            return self.out_proj(ops.attend_to_projected(query, *audio).flatten(1)), query
        folded = ops.project_heads(query, self.key_weights.mT)
        if isinstance(audio, Tensor):
            mixed = ops.attend_to_audio(folded, audio, windows, self.scale)
        else:
            mixed = audio.attend(folded, windows, self.scale)
        values = ops.project_heads(mixed, self.v_proj.weight.unflatten(0, (-1, self.head_dim)))
        return self.out_proj(values.flatten(1)), query


class DecoderLayer(Layer):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__(width, heads, hidden)
        self.encoder_attn_layer_norm = AddNorm(width)
        self.encoder_attn = CrossAttention(width, heads)

    def forward(
        self, stream: Tensor, update: Tensor, lanes: Lanes, past: Tensor, audio: Audio
    ) -> tuple[Tensor, Tensor, Tensor]:
        stream, x = self.self_attn_layer_norm(stream, update)
        qkv = self.self_attn.project(x)
        mixed = ops_for(x).attend_to_past(qkv, past, lanes.slots, lanes.origins, lanes.positions).flatten(1)
        stream, x = self.encoder_attn_layer_norm(stream, self.self_attn.out_proj(mixed))
        update, query = self.encoder_attn(x, audio, lanes.windows)
        stream, x = self.final_layer_norm(stream, update)
        return stream, self.feed_forward(x), query


class Decoder(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width = shape.d_model
        self.embed_tokens = embedding(shape.vocab_size, width)
        self.embed_positions = embedding(shape.max_target_positions, width)
        self.layers = nn.ModuleList(
            DecoderLayer(width, shape.decoder_attention_heads, shape.decoder_ffn_dim)
            for _ in range(shape.decoder_layers)
        )
        self.layer_norm = AddNorm(width)

    def tie_output(self) -> None:
        """Score tokens with their embeddings, padded because fast matrix kernels need aligned rows."""
        table = self.embed_tokens.weight
        table.data = pad(table.data, (0, 0, 0, -len(table) % 64))
        self.output = nn.Linear(table.shape[1], len(table), bias=False, device="meta")
        self.output.weight = table

    def even_out_output(self) -> None:
        """The same probabilities from smaller numbers, which round better.

        The embeddings lose their mean, which adds alike to all logits, and take over the last norm's uneven gains.
        """
        norm, table = self.layer_norm, self.output.weight - self.output.weight.mean(0)
        self.output.bias = nn.Parameter(table @ norm.bias, requires_grad=False)
        self.output.weight = nn.Parameter(table.mul_(norm.weight), requires_grad=False)
        norm.weight.data, norm.bias.data = torch.ones_like(norm.weight), torch.zeros_like(norm.bias)

    @property
    def cross_attentions(self) -> list[CrossAttention]:
        return [module for module in self.modules() if isinstance(module, CrossAttention)]

    def forward(self, lanes: Lanes, past: Tensor, audio: Sequence[Audio]) -> tuple[Tensor, list[Tensor]]:
        """The logits for each lane's next token, and each layer's cross-attention queries.

        The lanes' keys and values are written to `past`: (layers, slots, context, 2, heads, head_dim).
        """
        stream, update = self.embed_tokens(lanes.tokens), self.embed_positions(lanes.positions)
        queries = []
        for layer, layer_past, layer_audio in zip(self.layers, past, audio, strict=True):
            stream, update, query = layer(stream, update, lanes, layer_past, layer_audio)
            queries.append(query)
        _, x = self.layer_norm(stream, update)
        return self.output(x)[:, : self.embed_tokens.num_embeddings], queries
