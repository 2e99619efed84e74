"""Paraformer's parts, as the stages ask for them."""

from math import ceil

import torch
from torch import Tensor, nn

from engines.abilities import Abilities
from engines.audio import RATE
from engines.decoding.clips import ClipDecoder
from engines.decoding.loop import StepLoop
from engines.device import dtype_of, open_device
from engines.family import Family
from engines.layouts import Packed
from engines.ops.int8 import round_to_int8
from engines.ops.linear import pack_linears
from engines.paraformer.checkpoint import Checkpoint
from engines.paraformer.cif import Predictor
from engines.paraformer.decoder import Decoder
from engines.paraformer.encoder import Encoder, with_stream_gain
from engines.paraformer.engine import OnePassDecoder, padded
from engines.paraformer.features import StackedFbank
from engines.paraformer.layers import reach
from engines.paraformer.text import Vocabulary
from engines.settings import Settings

_WINDOW_SECONDS = 20
"""The longest input that the model's makers advise."""
_CLIPS_A_STEP = 64
"""Enough to fill a GPU. More would add padding, and memory for their logits."""


class Paraformer(Family):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._checkpoint = Checkpoint(settings.model)
        self._config = config = self._checkpoint.config
        frontend, stack = config.frontend_conf, config.encoder_conf
        shape = padded(ceil(_WINDOW_SECONDS / frontend.state_seconds)), frontend.columns + 1
        self.layout = Packed(shape, stride=1, gap=max(1, reach(stack.kernel_size, stack.looks_back)))
        self.abilities = Abilities(settings.model, "Paraformer", ("zh", "en"), _WINDOW_SECONDS * RATE, ("language",))
        encoder, predictor, decoder = self._empty_parts()
        self._checkpoint.weights(encoder=encoder, predictor=predictor, decoder=decoder)  # A bad file fails here.

    @property
    def weights_digest(self) -> str:
        return self._checkpoint.digest

    def feature_extractor(self, device: torch.device, dtype: torch.dtype) -> StackedFbank:
        return StackedFbank(self._config.frontend_conf, self._checkpoint.cmvn, device, dtype)

    def encoder(self, device: torch.device, dtype: torch.dtype) -> Encoder:
        encoder, _, _ = self._empty_parts()
        return _filled(encoder, with_stream_gain(self._checkpoint.weights(encoder=encoder)["encoder"]), device, dtype)

    def decoder(self) -> ClipDecoder:
        settings, config, (_, predictor, decoder) = self._settings, self._config, self._empty_parts()
        device, weights = open_device(settings.device), self._checkpoint.weights(predictor=predictor, decoder=decoder)
        _filled(predictor, weights["predictor"], device, torch.float32)
        _filled(decoder, weights["decoder"], device, dtype_of(settings))
        if settings.precision == "int8":
            round_to_int8(decoder)
        pack_linears(decoder, rows=256)
        vocabulary = Vocabulary(self._checkpoint.pieces, list(config.model_conf.model_dump().values()))
        batch_size = min(settings.decoder.batch_size, _CLIPS_A_STEP)
        stepping = OnePassDecoder(predictor, decoder, vocabulary, config.frontend_conf.state_seconds, batch_size)
        return ClipDecoder(StepLoop(stepping, worth_a_step=batch_size // 2 if settings.device == "cuda" else 1))

    def _empty_parts(self) -> tuple[Encoder, Predictor, Decoder]:
        with torch.device("meta"):
            return Encoder(self._config), Predictor(self._config), Decoder(self._config, len(self._checkpoint.pieces))


def _filled[Module: nn.Module](
    module: Module, weights: dict[str, Tensor], device: torch.device, dtype: torch.dtype
) -> Module:
    module.load_state_dict({name: weight.to(device, dtype) for name, weight in weights.items()}, assign=True)
    return module.requires_grad_(False).eval()
