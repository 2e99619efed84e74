"""Whisper's parts, as the stages ask for them."""

import torch

from engines.decoding.loop import StepLoop
from engines.device import DTYPES, open_device
from engines.errors import InputError
from engines.languages import NAMES
from engines.options import Options
from engines.settings import Settings
from engines.whisper.attempts import WhisperDecoder
from engines.whisper.checkpoint import Checkpoint
from engines.whisper.encoder import Encoder
from engines.whisper.engine import TorchDecoder
from engines.whisper.features import HOP, LogMel
from engines.whisper.tokenizer import Tokenizer


class Whisper:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._checkpoint = Checkpoint(settings.model)
        self._tokenizer = Tokenizer(self._checkpoint)
        shape = self._checkpoint.shape
        self.feature_shape = (shape.num_mel_bins, 2 * shape.max_source_positions)
        self.window_samples = self.feature_shape[1] * HOP

    def check(self, options: Options) -> None:
        model, shape = self._settings.model, self._checkpoint.shape
        # Turbo and the distilled models, which have cut-down decoders, were trained only to transcribe.
        translates = self._tokenizer.multilingual and shape.decoder_layers >= shape.encoder_layers
        if options.task == "translate" and not translates:
            raise InputError(
                f"{model} was not trained to translate. Start the server with the `model` setting "
                "naming one that was, such as openai/whisper-large-v3.",
                "model",
            )
        for code in options.languages:
            if code not in self._tokenizer.languages:
                raise InputError(f"{model} does not know {NAMES[code].title()}.", "language")

    def feature_extractor(self, device: torch.device) -> LogMel:
        return LogMel(self.feature_shape[0], self.window_samples, device)

    def encoder(self, device: torch.device, dtype: torch.dtype) -> Encoder:
        return self._checkpoint.load(Encoder, "encoder", device, dtype)

    def decoder(self) -> WhisperDecoder:
        settings, checkpoint = self._settings, self._checkpoint
        device, dtype = open_device(settings.device), DTYPES[settings.precision]
        loop = StepLoop(TorchDecoder(checkpoint, self._tokenizer, settings.decoder, device, dtype))
        return WhisperDecoder(loop, self._tokenizer, checkpoint.shape.max_target_positions, settings.benchmark_tokens)
