"""Continuous integrate-and-fire. Each frame has a weight, and a token fires whenever their total passes a whole number.

It runs in fp32 at any precision, since an error in one frame's weight moves every later token.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from engines.ops.linear import project
from engines.paraformer.config import Config

_FIRES_LATE = 1.5
_LONGEST_TOKEN = 12
"""Both in frames, and as in FunASR's timestamps."""


class Predictor(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self._cif = cif = config.predictor_conf
        self.cif_conv1d = nn.Conv1d(config.width, config.width, cif.l_order + 1 + cif.r_order)
        self.cif_output = nn.Linear(config.width, 1)

    def forward(self, states: Tensor, lengths: Tensor) -> Tensor:
        """The running total of the weights, (clips, frames). `states` ends each clip with at least one frame of zeros.

        The first of those has a fixed weight, which fires a last token that was nearly whole.
        """
        cif, conv = self._cif, self.cif_conv1d
        # As a matrix product, because cuDNN would round to TF32.
        around = pad(states, (0, 0, cif.l_order, cif.r_order)).unfold(1, conv.kernel_size[0], 1).flatten(2)
        scores = self.cif_output(project(around, conv.weight.flatten(1), conv.bias).relu())[..., 0]
        weights = (scores.sigmoid() * cif.smooth_factor - cif.noise_threshold).relu()
        past_end = torch.arange(states.shape[1], device=states.device) - lengths[:, None]
        weights = torch.where(past_end < 0, weights, (past_end == 0) * cif.tail_threshold)
        return weights.cumsum(1, dtype=torch.float64).float()


def integrate(states: Tensor, totals: Tensor, tokens: int) -> Tensor:
    """(clips, tokens, width). Token n takes the part of each frame's weight that lies between totals n and n + 1."""
    filled = (pad(totals, (1, 0))[:, None] - torch.arange(tokens, device=totals.device)[:, None]).clamp(0, 1)
    return filled.diff() @ states


def token_frames(totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each of one clip's tokens starts and ends. A trained model fires early in a token, not at its end."""
    starts = totals.searchsorted(np.arange(1, int(totals[-1]) + 1)) - _FIRES_LATE
    return starts, np.minimum(starts + _LONGEST_TOKEN, np.append(starts, np.inf)[1:])
