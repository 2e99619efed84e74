"""Reading a Whisper checkpoint in the Hugging Face layout."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from engines.cache import digest
from engines.errors import ConfigError
from engines.hub import check_safetensors, fetch, read_json

_METADATA = ("config.json", "generation_config.json", "tokenizer.json", "vocab.json", "added_tokens.json")
_WEIGHT_FORMATS = (("model.safetensors", "model-*.safetensors"), ("pytorch_model.bin", "pytorch_model-*.bin"))


@dataclass(frozen=True)
class Shape:
    """The sizes in config.json, under its names."""

    d_model: int
    num_mel_bins: int
    vocab_size: int
    encoder_layers: int
    encoder_attention_heads: int
    encoder_ffn_dim: int
    decoder_layers: int
    decoder_attention_heads: int
    decoder_ffn_dim: int
    max_source_positions: int
    max_target_positions: int


class Checkpoint:
    def __init__(self, model: str) -> None:
        for patterns in _WEIGHT_FORMATS:
            self.folder = fetch(model, [*_METADATA, *patterns])
            self._weight_files = [path for pattern in patterns for path in self.folder.glob(pattern)]
            if self._weight_files:
                break
        config = self.read("config.json")
        if not self._weight_files:
            raise ConfigError(f"model: '{model}' has no model.safetensors")
        for path in self.folder.glob("model*.safetensors"):
            check_safetensors(path)
        self.shape = Shape(**{field.name: config[field.name] for field in fields(Shape)})
        self._generation = config | self.read("generation_config.json")

    def read(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name)

    @property
    def suppressed_tokens(self) -> list[int]:
        return self._generation.get("suppress_tokens") or []

    @property
    def alignment_heads(self) -> list[tuple[int, int]]:
        """The (layer, head) pairs whose attention follows the audio: those listed, or the upper half."""
        layers, heads = self.shape.decoder_layers, self.shape.decoder_attention_heads
        listed = [(layer, head) for layer, head in self._generation.get("alignment_heads") or []]
        if listed and all(layer < layers for layer, _ in listed):
            return sorted(listed)
        return [(layer, head) for layer in range(layers // 2, layers) for head in range(heads)]

    def load[Module: nn.Module](
        self, kind: type[Module], part: str, device: torch.device, dtype: torch.dtype
    ) -> Module:
        """Build `kind` from the weights of `part`, which is "encoder" or "decoder"."""
        with torch.device("meta"):
            module = kind(self.shape)
        module.load_state_dict(self.weights(part, device, dtype), assign=True)
        return module.requires_grad_(False).eval()

    def weights(self, part: str, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        weights = {name: tensor.to(device, dtype) for name, tensor in self._tensors(f"{part}.")}
        fuse_attention(weights, "self_attn")
        return weights

    @cached_property
    def digest(self) -> str:
        return digest([*self._weight_files, self.folder / "config.json"])

    def _tensors(self, prefix: str) -> Iterator[tuple[str, Tensor]]:
        for path in self._weight_files:
            if path.suffix == ".safetensors":
                file = safe_open(path, "pt")
                names, get = file.keys(), file.get_tensor
            else:
                tensors = torch.load(path, "cpu", weights_only=True, mmap=True)
                names, get = list(tensors), tensors.get
            for name in names:
                if (short := name.removeprefix("model.")).startswith(prefix):
                    yield short.removeprefix(prefix), get(name)


def fuse_attention(weights: dict[str, Tensor], kind: str) -> None:
    """Make one projection of the query, key and value. Whisper's keys have no bias."""
    for name in [name for name in weights if name.endswith(f"{kind}.q_proj.weight")]:
        at = name.removesuffix("q_proj.weight")
        weights[f"{at}qkv.weight"] = torch.cat([weights.pop(f"{at}{part}_proj.weight") for part in "qkv"])
        query_bias, value_bias = weights.pop(f"{at}q_proj.bias"), weights.pop(f"{at}v_proj.bias")
        weights[f"{at}qkv.bias"] = torch.cat([query_bias, torch.zeros_like(query_bias), value_bias])
