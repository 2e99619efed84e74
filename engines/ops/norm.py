"""A residual addition and the norm that follows it, as one module."""

from typing import NamedTuple

from torch import Tensor, nn

from engines.ops import ops_for


class Normed(NamedTuple):
    stream: Tensor
    normed: Tensor


class AddNorm(nn.LayerNorm):
    rounds = False
    """Whether `normed` is `Rounded`, for a layer that takes that."""

    def forward(self, stream: Tensor, update: Tensor) -> Normed:  # type: ignore[override]
        return Normed(*ops_for(stream).add_norm(stream, update, self, self.rounds))
