"""What encoder and decoder layers share. Attribute names are those of the checkpoint."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from engines.ops import ops_for
from engines.ops.linear import GeluLinear


class Normed(NamedTuple):
    stream: Tensor
    normed: Tensor


def embedding(rows: int, width: int) -> nn.Embedding:
    """Without random values. Drawing them on the meta device imports torch's compiler, which takes a second."""
    return nn.Embedding.from_pretrained(torch.empty(rows, width))


class AddNorm(nn.LayerNorm):
    normed_dtype: torch.dtype | None = None

    def forward(self, stream: Tensor, update: Tensor) -> Normed:  # type: ignore[override]
        return Normed(*ops_for(stream).add_norm(stream, update, self, self.normed_dtype))


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_dim = width // heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out_proj = nn.Linear(width, width)

    def project(self, x: Tensor) -> Tensor:
        """Queries, keys and values: (..., 3, heads, head_dim)."""
        return self.qkv(x).unflatten(-1, (3, -1, self.head_dim))


class Layer(nn.Module):
    """A layer takes and returns the residual stream and an update that is yet to be added to it.

    That lets each addition run in one kernel with the norm that follows it.
    """

    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.self_attn_layer_norm = AddNorm(width)
        self.self_attn = SelfAttention(width, heads)
        self.final_layer_norm = AddNorm(width)
        self.fc1 = GeluLinear(width, hidden)
        self.fc2 = nn.Linear(hidden, width)

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.fc1(x))
