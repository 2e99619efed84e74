"""Whisper's log-mel spectrogram."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from engines.layouts import Encode
from engines.mel import mel_filters
from engines.runtimes.graphed import in_graphs

FFT_SIZE = 400
HOP = 160
_CLIPS_A_GRAPH = 4


class LogMel:
    """Each clip is padded with silence to a full window, so batch mates never affect it."""

    def __init__(self, bands: int, window_samples: int, device: torch.device, dtype: torch.dtype) -> None:
        self._window_samples, self._dtype = window_samples, dtype
        self._filters = torch.tensor(mel_filters(bands, FFT_SIZE), dtype=torch.float32, device=device)
        self._taper = torch.hann_window(FFT_SIZE, device=device)
        self._compute: Encode = self._log_mel
        if device.type == "cuda":
            self._compute = in_graphs(self._log_mel, torch.zeros(_CLIPS_A_GRAPH, window_samples, device=device))

    def __call__(self, clips: Sequence[np.ndarray]) -> Sequence[Tensor]:
        staged = torch.empty(len(clips), self._window_samples, pin_memory=self._taper.is_cuda)
        for row, clip in zip(staged.numpy(), clips, strict=True):
            row[: len(clip)], row[len(clip) :] = clip, 0
        return self._compute(staged).unbind()

    def _log_mel(self, samples: Tensor) -> Tensor:
        spectrum = torch.stft(samples, FFT_SIZE, HOP, window=self._taper, return_complex=True)[..., :-1]
        log_mel = (self._filters @ (spectrum.real**2 + spectrum.imag**2)).clamp_(min=1e-10).log10_()
        floor = log_mel.amax((1, 2), keepdim=True) - 8
        return ((torch.maximum(log_mel, floor) + 4) / 4).to(self._dtype)
