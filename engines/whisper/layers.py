"""What encoder and decoder layers share. Attribute names are those of the checkpoint."""

from torch import Tensor, nn

from engines.ops.linear import GeluLinear
from engines.ops.norm import AddNorm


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
