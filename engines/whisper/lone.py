"""Keys and values for the one window of a decoder that has no other.

A step of one lane is bound by its number of kernels, and with these cross-attention takes two in place of six.
"""

import torch
from torch import Tensor

from engines.whisper.decoder import CrossAttention, Projected


class LoneWindow:
    def __init__(self, attentions: list[CrossAttention], frames: int) -> None:
        self._weights = [(each.k_proj.weight, each.v_proj.weight) for each in attentions]
        like = attentions[0].key_weights
        self._projected = like.new_zeros(len(attentions), 2, frames, *like.shape[:2])
        self.layers, self.nbytes = list(map(Projected._make, self._projected)), self._projected.nbytes
        self._held = -1

    def hold(self, states: Tensor, number: int) -> None:
        """`number` tells one window from another."""
        if number != self._held:
            for weights, layer in zip(self._weights, self.layers, strict=True):
                for weight, result in zip(weights, layer, strict=True):
                    torch.mm(states, weight.T, out=result.flatten(1))
        self._held = number
