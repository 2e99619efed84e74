"""What encoder and decoder layers share."""

from torch import Tensor, nn
from torch.nn.functional import conv2d, scaled_dot_product_attention

EPSILON = 1e-12
_HIDDEN = -3e4
"""Added to a score, it leaves no share. It is finite, since some fused kernels turn a block of -inf into NaN."""


class Memory(nn.Conv1d):
    """FSMN: each channel of (rows, length, width) plus a filter of it over time. Padding counts as zeros."""

    def __init__(self, width: int, taps: int, looks_back: int) -> None:
        super().__init__(width, width, taps, groups=width, bias=False)
        self._reach = reach(taps, looks_back)
        self._first = self._reach - looks_back

    def forward(self, x: Tensor, present: Tensor) -> Tensor:  # type: ignore[override]
        x = x * present[..., None]
        # As an image with its channels last, which needs no copy on the way in or out.
        image = x[:, None].permute(0, 3, 1, 2)
        filtered = conv2d(image, self.weight[:, :, None], padding=(0, self._reach), groups=self.groups)
        return x + filtered[:, :, 0, self._first : self._first + x.shape[1]].mT


def reach(taps: int, looks_back: int) -> int:
    """How far a memory sees, in the direction in which it sees further."""
    return max(looks_back, taps - 1 - looks_back)


def attention_bias(visible: Tensor, like: Tensor) -> Tensor:
    """From a mask of (rows, queries, keys). Attention would otherwise convert the mask in every layer."""
    return (~visible[:, None]).to(like.dtype) * _HIDDEN


def attend(query: Tensor, key: Tensor, value: Tensor, heads: int, bias: Tensor) -> Tensor:
    """Each is (rows, length, width)."""
    query, key, value = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (query, key, value))
    return scaled_dot_product_attention(query, key, value, bias).transpose(1, 2).flatten(2)
