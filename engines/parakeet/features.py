"""Parakeet's log-mel spectrogram, normalised over each clip."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from engines.device import upload
from engines.layouts import spans
from engines.mel import mel_filters
from engines.ops.linear import project

HOP = 160
_FRAME = 400
_FFT_SIZE = 512
_PRE_EMPHASIS = 0.97
_FLOOR = 2**-24


@cache
def _zeros(length: int) -> Tensor:
    return torch.zeros(length)


class NormalisedLogMel:
    """The clips are laid end to end, so none is padded to another's length, and none affects another."""

    def __init__(self, bands: int, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._filters = torch.tensor(mel_filters(bands, _FFT_SIZE), dtype=torch.float32, device=device).repeat(1, 2)
        # The transform is a matrix product, since cuFFT would plan anew for each number of frames.
        waves = torch.fft.rfft(torch.hann_window(_FRAME, False, dtype=torch.float64).diag(), _FFT_SIZE).T
        self._waves = torch.cat([waves.real, waves.imag]).to(device, torch.float32)

    def __call__(self, clips: Sequence[np.ndarray]) -> Sequence[Tensor]:
        frames, counts = self._frames(clips)
        power = project(project(frames, self._waves).square_(), self._filters)
        log_mel = (power + _FLOOR).log_()

        lengths = upload(counts, self._device)
        owners = upload(np.arange(len(clips)).repeat(counts), self._device)
        total = partial(torch.segment_reduce, reduce="sum", lengths=lengths, unsafe=True)
        centred = log_mel - (total(log_mel) / lengths[:, None])[owners]
        deviation = (total(centred.square()) / (lengths[:, None] - 1).clamp_(min=1)).sqrt_()
        normalised = (centred / (deviation + 1e-5)[owners]).to(self._dtype)
        return pad(normalised, (0, 1), value=1).split(counts.tolist())

    def _frames(self, clips: Sequence[np.ndarray]) -> tuple[Tensor, np.ndarray]:
        """All clips' frames after pre-emphasis, and how many each clip has."""
        lengths = np.array([len(clip) for clip in clips])
        counts = np.maximum(lengths // HOP, 1)
        room = counts + 3
        firsts, gaps = room.cumsum() - room, (room * HOP - lengths).tolist()
        staged = torch.empty(_FRAME // 2 + 1 + room.sum() * HOP, pin_memory=self._device.type == "cuda")
        parts = [part for clip, gap in zip(clips, gaps, strict=True) for part in (torch.from_numpy(clip), _zeros(gap))]
        torch.cat([_zeros(_FRAME // 2 + 1), *parts], out=staged)  # NumPy would wait for the GIL after each clip.

        samples = staged.to(self._device, non_blocking=True)
        emphasised = torch.sub(samples[1:], samples[:-1], alpha=_PRE_EMPHASIS)
        emphasised.index_fill_(0, upload(_FRAME // 2 + firsts * HOP + lengths, self._device), 0)
        return emphasised.unfold(0, _FRAME, HOP)[upload(spans(firsts, counts), self._device)], counts
