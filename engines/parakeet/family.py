"""Parakeet's parts, as the stages ask for them."""

from collections.abc import Iterator

import torch

from engines.abilities import Abilities
from engines.audio.window import FRAME_SECONDS, Window
from engines.decoding.clips import ClipDecoder
from engines.decoding.loop import StepLoop
from engines.device import dtype_of, open_device
from engines.family import Family
from engines.layouts import Packed
from engines.ops.linear import pack_linears
from engines.parakeet import encoder, transducer
from engines.parakeet.checkpoint import Checkpoint
from engines.parakeet.decoder import GreedyDecoder
from engines.parakeet.encoder import MOST_STATES, STRIDE, Encoder
from engines.parakeet.features import HOP, NormalisedLogMel
from engines.parakeet.transducer import Transducer
from engines.settings import Settings

_TIGHT_MARGINS = ((0.1, 0), (0.3, 0.3))
"""Seconds kept before and after the speech."""
_V3_LANGUAGES = "bg cs da de el en es et fi fr hr hu it lt lv mt nl pl pt ro ru sk sl sv uk"
"""No file lists them. The earlier models, which know only English, have no Cyrillic tokens."""


class Parakeet(Family):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._checkpoint = Checkpoint(settings.model)
        shape = self._checkpoint.shape
        self.layout = Packed((MOST_STATES * STRIDE, shape.num_mel_bins + 1), STRIDE, gap=shape.conv_kernel_size // 2)
        languages = _V3_LANGUAGES if "я".encode() in self._checkpoint.spellings else "en"
        self.abilities = Abilities(settings.model, "Parakeet", tuple(languages.split()), MOST_STATES * STRIDE * HOP)

    @property
    def weights_digest(self) -> str:
        return self._checkpoint.digest

    def framings(self, window: Window) -> Iterator[Window]:
        """Silence enters the statistics of a clip's features, and around a few words it can leave the model mute."""
        yield (window := window.without_dead_air())
        if not window.doubtful:
            speech = window.speech_between(window.start, window.end)
            for before, after in _TIGHT_MARGINS:
                tight = window.between(speech[0] - before, speech[-1] + FRAME_SECONDS + after)
                if tight.seconds < window.seconds:
                    yield tight

    def feature_extractor(self, device: torch.device, dtype: torch.dtype) -> NormalisedLogMel:
        return NormalisedLogMel(self._checkpoint.shape.num_mel_bins, device, dtype)

    def encoder(self, device: torch.device, dtype: torch.dtype) -> Encoder:
        return self._checkpoint.load(Encoder, ("encoder",), encoder.arranged, device, dtype)

    def decoder(self) -> ClipDecoder:
        settings, slots = self._settings, self._settings.decoder.batch_size
        device, dtype = open_device(settings.device), dtype_of(settings)
        network = self._checkpoint.load(Transducer, ("decoder", "joint"), transducer.arranged, device, dtype)
        if device.type == "cpu":
            pack_linears(network, rows=slots)
        stepping = GreedyDecoder(network, self._checkpoint, slots)
        return ClipDecoder(StepLoop(stepping, worth_a_step=slots // 3 if device.type == "cuda" else 1))
