"""Whisper's parts, as the stages ask for them."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from torch import nn

from engines import clip
from engines.abilities import Abilities, Option
from engines.audio.window import Window
from engines.decoding.loop import StepLoop, SteppingDecoder
from engines.device import dtype_of, open_device
from engines.errors import ConfigError
from engines.family import Family
from engines.layouts import Layout
from engines.parallel.group import RankGroup
from engines.parallel.world import World
from engines.settings import Settings
from engines.whisper.attempts import WhisperDecoder
from engines.whisper.checkpoint import Checkpoint
from engines.whisper.encoder import Encoder
from engines.whisper.engine import TorchDecoder
from engines.whisper.features import HOP, LogMel
from engines.whisper.fp8 import round_to_fp8
from engines.whisper.search import Hypothesis, Search
from engines.whisper.tokenizer import Tokenizer
from engines.whisper.trtllm.build import engine_folder
from engines.whisper.trtllm.decoder import Follower, RescoringDecoder
from engines.whisper.trtllm.executor import Executor


class Whisper(Family):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._checkpoint = Checkpoint(settings.model)
        self._tokenizer = Tokenizer(self._checkpoint)
        shape = self._checkpoint.shape
        self.layout = Layout((shape.num_mel_bins, 2 * shape.max_source_positions))
        self.abilities = Abilities(
            settings.model,
            "Whisper",
            tuple(self._tokenizer.languages),
            self.layout.shape[1] * HOP,
            get_args(Option),
            # Turbo and the distilled models, which have cut-down decoders, were trained only to transcribe.
            translates=self._tokenizer.multilingual and shape.decoder_layers >= shape.encoder_layers,
            times_beams=settings.decoder_backend == "torch",
        )
        if (heads := shape.decoder_attention_heads) % settings.tensor_parallel:
            fitting = ", ".join(str(size) for size in range(1, heads + 1) if not heads % size)
            raise ConfigError(
                f"tensor_parallel: {settings.tensor_parallel} does not divide the {heads} attention heads "
                f"of {settings.model}. Use one of {fitting}."
            )

    @property
    def weights_digest(self) -> str:
        return self._checkpoint.digest

    def framings(self, window: Window) -> Iterator[Window]:
        yield window.with_lead_in()

    def feature_extractor(self, device: torch.device, dtype: torch.dtype) -> LogMel:
        return LogMel(self.layout.shape[0], self.window_samples, device, dtype)

    def encoder(self, device: torch.device, dtype: torch.dtype) -> Encoder:
        return self._checkpoint.load(Encoder, "encoder", device, dtype)

    def round_to_fp8(self, encoder: nn.Module) -> None:
        round_to_fp8(encoder)

    def decoder(self) -> WhisperDecoder:
        settings, shape = self._settings, self._checkpoint.shape
        if settings.decoder_backend == "tensorrt_llm":
            self.build_decoder()  # Once, and outside MPI, before the ranks look for it.
        stepping: SteppingDecoder[Search, Hypothesis]
        stepping = RankGroup(settings) if settings.uses_ranks else self.stepping_decoder(World())
        # On a CPU the wait is long, and saves little if the decoder is small beside the encoder.
        share = 3 / 4 if settings.device == "cuda" else 3 / 8 * shape.decoder_layers / shape.encoder_layers
        loop = StepLoop(stepping, worth_a_step=int(settings.decoder.batch_size * share))
        return WhisperDecoder(loop, self._tokenizer, shape.max_target_positions, settings.benchmark_tokens)

    def build_decoder(self) -> Path:
        return engine_folder(self._checkpoint, self._settings)

    def stepping_decoder(self, world: World) -> SteppingDecoder[Search, Hypothesis]:
        settings, checkpoint, tokenizer = self._settings, self._checkpoint, self._tokenizer
        if settings.decoder_backend == "torch":
            return TorchDecoder(checkpoint, tokenizer, settings, world)
        executor = partial(Executor, self.build_decoder(), settings.decoder.gpu, tokenizer.end, world)
        if world.rank:
            return Follower(executor(lambda _, logits: logits))
        decoder = RescoringDecoder(checkpoint, tokenizer, settings, executor)
        decoder.check(self.clip_search(open_device(settings.device), dtype_of(settings)))
        return decoder

    def clip_search(self, device: torch.device, dtype: torch.dtype) -> Search:
        """A greedy search, with timestamps, on the built-in clip."""
        tokenizer, features = self._tokenizer, self.feature_extractor(device, dtype)([clip.samples()])
        states = self.encoder(device, dtype)(self.layout.batch(features))[0].cpu()
        torch.cuda.empty_cache()
        prompt = [tokenizer.start, *[tokenizer.languages["en"], tokenizer.transcribe] * tokenizer.multilingual]
        no_bias = np.zeros(len(tokenizer.language_ids), np.float32)
        return Search(states, len(states), prompt, no_bias, min_length=0, max_length=32, timestamps=True)
