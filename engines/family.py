"""What a model family supplies. The stages and the deployments know no more of a model than this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from engines.abilities import Abilities
from engines.audio.window import Window
from engines.decoding.loop import SteppingDecoder
from engines.errors import ConfigError
from engines.layouts import Layout
from engines.options import Job
from engines.parallel.world import World
from engines.settings import Settings
from engines.transcript import Decoded

type Extract = Callable[[Sequence[np.ndarray]], Sequence[Tensor]]
"""From clips to the features of each."""


class WindowDecoder(Protocol):
    async def __call__(self, states: Tensor, job: Job, more_in: float = 0) -> Decoded:
        """Turn one window's encoder output into segments. Concurrent calls share a batch.

        `more_in` is the seconds for which an encoder on the same device will be at work on further windows.
        """

    def check_health(self) -> None:
        """Raise if no more windows can be decoded."""

    def close(self) -> None: ...


class Family(ABC):
    """Making one downloads the model if need be and reads its configuration. Each stage loads its own weights."""

    abilities: Abilities
    layout: Layout

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @property
    def window_samples(self) -> int:
        return self.abilities.window_samples

    @property
    @abstractmethod
    def weights_digest(self) -> str: ...

    @abstractmethod
    def feature_extractor(self, device: torch.device, dtype: torch.dtype) -> Extract: ...

    @abstractmethod
    def encoder(self, device: torch.device, dtype: torch.dtype) -> nn.Module: ...

    @abstractmethod
    def decoder(self) -> WindowDecoder:
        """Loaded and warmed up."""

    def framings(self, window: Window) -> Iterator[Window]:
        """The forms in which the model hears a window. They are tried in turn until one gives words."""
        yield window

    def round_to_fp8(self, encoder: nn.Module) -> None:
        """Swap the encoder's large matrix products for 8-bit ones."""
        raise NotImplementedError

    def stepping_decoder(self, world: World) -> SteppingDecoder[Any, Any]:
        """The part of the decoder that runs on one rank."""
        raise NotImplementedError

    def build_decoder(self) -> Path:
        """The decoder backend's engine, from the cache or built into it."""
        raise NotImplementedError

    def check_settings(self) -> None:
        """Refuse, before any replica starts, what needs one of the three methods above that the family lacks."""
        settings = self._settings
        for asked, method, setting in (
            (settings.precision == "fp8", "round_to_fp8", "precision fp8"),
            (settings.decoder_backend == "tensorrt_llm", "build_decoder", "decoder_backend tensorrt_llm"),
            (settings.tensor_parallel > 1, "stepping_decoder", "tensor_parallel above 1"),
        ):
            if asked and getattr(type(self), method) is getattr(Family, method):
                raise ConfigError(f"{setting} is not for {self.abilities.family} models, such as {settings.model}")
