"""Reading a Parakeet TDT checkpoint in the Hugging Face layout."""

import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property

import torch
from safetensors import safe_open
from torch import Tensor, nn

from engines.cache import digest
from engines.errors import ConfigError
from engines.hub import check_safetensors, fetch, read_json

_FILES = ("config.json", "tokenizer.json", "model.safetensors")
_FIXED = {
    "attention_bias": False,
    "convolution_bias": False,
    "scale_input": False,
    "hidden_act": "silu",
    "subsampling_factor": 8,
    "subsampling_conv_kernel_size": 3,
}
"""What the encoder here takes for granted."""

type Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Shape:
    """The sizes in config.json, under its names."""

    num_mel_bins: int
    subsampling_conv_channels: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_hidden_layers: int
    conv_kernel_size: int
    decoder_hidden_size: int
    num_decoder_layers: int
    vocab_size: int
    blank_token_id: int
    durations: list[int]
    max_symbols_per_step: int


class Checkpoint:
    def __init__(self, model: str) -> None:
        self._folder = fetch(model, _FILES)
        for name in _FILES:
            if not (self._folder / name).exists():
                raise ConfigError(f"model: '{model}' has no {name}")
        check_safetensors(self._folder / "model.safetensors")
        config = read_json(self._folder / "config.json")
        config |= config.get("encoder_config", {})
        for key, value in _FIXED.items():
            if config.get(key) != value:
                raise ConfigError(f"model: '{model}' has {key} {config.get(key)}, and only {value} is supported")
        try:
            self.shape = Shape(**{field.name: config[field.name] for field in fields(Shape)})
        except KeyError as error:
            raise ConfigError(f"model: the config.json of '{model}' lacks {error}") from None

    @cached_property
    def spellings(self) -> list[bytes]:
        """Each token's UTF-8. A control token such as <unk> has none."""
        spellings = [b""] * self.shape.vocab_size
        for piece, id in read_json(self._folder / "tokenizer.json")["model"]["vocab"].items():
            spellings[id] = b"" if re.fullmatch("<.+>", piece) else piece.replace("▁", " ").encode()
        return spellings

    @cached_property
    def digest(self) -> str:
        return digest(self._folder / name for name in _FILES)

    def load[Module: nn.Module](
        self,
        kind: Callable[[Shape], Module],
        prefixes: tuple[str, ...],
        arrange: Callable[[Weights], Weights],
        device: torch.device,
        dtype: torch.dtype,
    ) -> Module:
        """Build `kind` from the weights whose names have one of the prefixes. They are arranged in fp32."""
        with torch.device("meta"):
            module = kind(self.shape)
        if device.type != "meta":
            file = safe_open(self._folder / "model.safetensors", "pt")
            names = [name for name in file.keys() if name.startswith(prefixes)]  # noqa: SIM118
            weights = arrange({name: file.get_tensor(name).to(device).float() for name in names})
            module.load_state_dict(weights, assign=True)
        return module.to(dtype).requires_grad_(False).eval()
