"""Attention of every frame to every other."""

from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

_FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


class FullAttention(nn.Module):
    """A module, so that it can be swapped for a kernel."""

    def __init__(self, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim

    def forward(self, qkv: Tensor) -> Tensor:
        """From (batch, frames, 3, heads, head_dim) to (batch, frames, width)."""
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        with sdpa_kernel(_FASTEST_FIRST, set_priority=True):
            return scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
