"""Whisper's log-mel spectrogram."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from engines.audio import RATE

FFT_SIZE = 400
HOP = 160


def mel_filters(bands: int) -> np.ndarray:
    """Triangles of equal area on Slaney's mel scale: linear to 1 kHz (15 mels), logarithmic above."""
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / log_step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * log_step))
    bins = np.fft.rfftfreq(FFT_SIZE, 1 / RATE)
    triangles = [edges[band : band + 3] for band in range(bands)]
    return np.stack([np.interp(bins, hz, [0, 2 / (hz[2] - hz[0]), 0]) for hz in triangles])


class LogMel:
    """Each clip is padded with silence to a full window, so batch mates never affect it."""

    def __init__(self, bands: int, window_samples: int, device: torch.device, dtype: torch.dtype) -> None:
        self._window_samples, self._dtype = window_samples, dtype
        self._filters = torch.tensor(mel_filters(bands), dtype=torch.float32, device=device)
        self._taper = torch.hann_window(FFT_SIZE, device=device)

    def __call__(self, clips: Sequence[np.ndarray]) -> Sequence[Tensor]:
        staged = torch.empty(len(clips), self._window_samples, pin_memory=self._taper.is_cuda)
        for row, clip in zip(staged.numpy(), clips, strict=True):
            row[: len(clip)], row[len(clip) :] = clip, 0
        samples = staged.to(self._taper.device, non_blocking=True)
        spectrum = torch.stft(samples, FFT_SIZE, HOP, window=self._taper, return_complex=True)[..., :-1]
        log_mel = (self._filters @ (spectrum.real**2 + spectrum.imag**2)).clamp_(min=1e-10).log10_()
        floor = log_mel.amax((1, 2), keepdim=True) - 8
        return ((torch.maximum(log_mel, floor) + 4) / 4).to(self._dtype).unbind()
