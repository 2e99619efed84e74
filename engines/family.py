"""What a model family supplies. The stages and the deployments know no more of a model than this."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from engines.backends import require_all
from engines.decoding.loop import SteppingDecoder
from engines.options import Job, Options
from engines.parallel.world import World
from engines.settings import Settings
from engines.transcript import Decoded
from engines.whisper.family import Whisper


class WindowDecoder(Protocol):
    async def __call__(self, states: Tensor, job: Job, more_in: float = 0) -> Decoded:
        """Turn one window's encoder output into segments. Concurrent calls share a batch.

        `more_in` is the seconds for which an encoder on the same device will be at work on further windows.
        """

    def check_health(self) -> None:
        """Raise if no more windows can be decoded."""

    def close(self) -> None: ...


class Family(Protocol):
    @property
    def window_samples(self) -> int:
        """The longest input that the encoder takes."""

    @property
    def feature_shape(self) -> tuple[int, ...]:
        """Of the longest window."""

    @property
    def shortest_feature_shape(self) -> tuple[int, ...]: ...

    @property
    def weights_digest(self) -> str: ...

    def check(self, options: Options) -> None:
        """Raise InputError if the model cannot honour an option."""

    def feature_extractor(self, device: torch.device) -> Callable[[Sequence[np.ndarray]], Tensor]: ...

    def encoder(self, device: torch.device, dtype: torch.dtype) -> nn.Module: ...

    def round_to_fp8(self, encoder: nn.Module) -> None:
        """Swap the encoder's large matrix products for FP8 ones."""

    def decoder(self) -> WindowDecoder:
        """Loaded and warmed up."""

    def stepping_decoder(self, world: World) -> SteppingDecoder[Any, Any]:
        """The part of the decoder that runs on one rank."""

    def build_decoder(self) -> Path:
        """The decoder backend's engine, from the cache or built into it."""


def open_family(settings: Settings) -> Family:
    """Download the model if need be and read its configuration. Each stage loads its own weights."""
    require_all(settings)
    return Whisper(settings)
