"""What a model family supplies. The stages and the deployments know no more of a model than this."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from engines.options import Job, Options
from engines.settings import Settings
from engines.transcript import Decoded
from engines.whisper.family import Whisper


class WindowDecoder(Protocol):
    async def __call__(self, states: Tensor, job: Job) -> Decoded:
        """Turn one window's encoder output into segments. Concurrent calls share a batch."""

    def check_health(self) -> None:
        """Raise if no more windows can be decoded."""

    def close(self) -> None: ...


class Family(Protocol):
    @property
    def window_samples(self) -> int:
        """The longest input that the encoder takes."""

    @property
    def feature_shape(self) -> tuple[int, ...]: ...

    def check(self, options: Options) -> None:
        """Raise InputError if the model cannot honour an option."""

    def feature_extractor(self, device: torch.device) -> Callable[[Sequence[np.ndarray]], Tensor]: ...

    def encoder(self, device: torch.device, dtype: torch.dtype) -> nn.Module: ...

    def decoder(self) -> WindowDecoder:
        """Loaded and warmed up."""


def open_family(settings: Settings) -> Family:
    """Download the model if need be and read its configuration. Each stage loads its own weights."""
    return Whisper(settings)
