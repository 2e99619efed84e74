"""Paraformer's features: filter bank frames, stacked to a low frame rate and normalised."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from engines.device import upload
from engines.paraformer.config import Frontend
from engines.paraformer.fbank import open_fbank

_FULL_SCALE = 1 << 15


class StackedFbank:
    """Each clip's (frames, columns), with the last column of ones that a packed layout needs."""

    def __init__(self, frontend: Frontend, cmvn: np.ndarray, device: torch.device, dtype: torch.dtype) -> None:
        self._frontend, self._dtype = frontend, dtype
        self._fbank = open_fbank(frontend, device)
        self._shift, self._scale = torch.from_numpy(cmvn).to(device)

    def __call__(self, clips: Sequence[np.ndarray]) -> Sequence[Tensor]:
        least = self._frontend.frame_samples
        frames, counts = self._fbank([np.pad(clip, (0, max(0, least - len(clip)))) * _FULL_SCALE for clip in clips])
        firsts = np.cumsum(counts) - counts
        stacks = [first + self._stacks(count) for first, count in zip(firsts, counts, strict=True)]
        stacked = frames[upload(np.concatenate(stacks), frames.device)].flatten(1)
        features = pad((stacked + self._shift) * self._scale, (0, 1), value=1)
        return features.to(self._dtype).split([len(each) for each in stacks])

    def _stacks(self, count: int) -> np.ndarray:
        """For every lfr_n-th of a clip's frames, the lfr_m around it. The first and last stand in for those beyond."""
        size, step = self._frontend.lfr_m, self._frontend.lfr_n
        return (np.arange(0, count, step)[:, None] + np.arange(size) - (size - 1) // 2).clip(0, count - 1)
