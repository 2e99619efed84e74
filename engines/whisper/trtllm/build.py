"""Converts the decoder to a TensorRT-LLM checkpoint, and builds its engines."""

import json
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad

from engines.cache import EngineCache, platform
from engines.device import dtype_of
from engines.errors import ConfigError
from engines.options import MAX_BEAM_SIZE
from engines.settings import Settings
from engines.whisper.checkpoint import Checkpoint, Shape, fuse_attention
from engines.whisper.sharding import shard

_RENAMES = {
    "embed_tokens": "vocab_embedding",
    "embed_positions": "position_embedding",
    "layer_norm": "ln_f",
    "self_attn": "self_attention",
    "encoder_attn": "cross_attention",
    "self_attn_layer_norm": "self_attention_layernorm",
    "encoder_attn_layer_norm": "cross_attention_layernorm",
    "final_layer_norm": "mlp_layernorm",
    "out_proj": "dense",
    "fc1": "mlp.fc",
    "fc2": "mlp.proj",
}


def engine_folder(checkpoint: Checkpoint, settings: Settings) -> Path:
    """From the cache, or built into it."""
    cache, built_on = EngineCache(settings.engine_cache), platform(f"tensorrt_llm {version('tensorrt_llm')}")
    dtype, flags = dtype_of(settings), build_flags(checkpoint.shape, settings)

    def build(folder: Path) -> None:
        with TemporaryDirectory() as converted, cache.timings(built_on) as (timings_in, timings_out):
            convert(checkpoint, dtype, settings.tensor_parallel, Path(converted))
            paths = {"checkpoint_dir": converted, "output_dir": folder}
            paths |= {"input_timing_cache": timings_in, "output_timing_cache": timings_out}
            arguments = [f"--{name}={value}" for name, value in (flags | paths).items()]
            if subprocess.run([sys.executable, "-m", "tensorrt_llm.commands.build", *arguments]).returncode:
                raise ConfigError("TensorRT-LLM could not build the decoder. Its messages are above.")

    key = {"weights": checkpoint.digest, "ranks": settings.tensor_parallel}
    return cache.get("decoder", key | flags | built_on, build)


def build_flags(shape: Shape, settings: Settings) -> dict[str, Any]:
    context, dtype = shape.max_target_positions, _type_name(dtype_of(settings))
    return {
        "max_batch_size": settings.decoder.batch_size,
        "max_beam_width": MAX_BEAM_SIZE,
        "max_seq_len": context,
        "max_input_len": context // 2 + 4,  # The longest prompt, and the control tokens after it.
        "max_encoder_input_len": shape.max_source_positions,
        "max_num_tokens": 8192,
        "kv_cache_type": "paged",
        "remove_input_padding": "enable",
        "gpt_attention_plugin": dtype,
        "gemm_plugin": dtype,
        "moe_plugin": "disable",
    }


def convert(checkpoint: Checkpoint, dtype: torch.dtype, ranks: int, folder: Path) -> None:
    weights = checkpoint.weights("decoder", torch.device("cpu"), dtype)
    fuse_attention(weights, "encoder_attn")
    embedding = weights["embed_tokens.weight"]
    scorers = pad(embedding, (0, 0, 0, -len(embedding) % ranks)).chunk(ranks)
    for rank in range(ranks):
        tensors: dict[str, Tensor] = {
            _renamed(name): shard(name, weight, rank, ranks) for name, weight in weights.items()
        }
        save_file(tensors | {"lm_head.weight": scorers[rank].clone()}, folder / f"rank{rank}.safetensors")
    (folder / "config.json").write_text(json.dumps(_config(checkpoint.shape, dtype, ranks), indent=2))


def _renamed(name: str) -> str:
    return "transformer." + re.sub(r"\w+", lambda part: _RENAMES.get(part[0], part[0]), name)


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _config(shape: Shape, dtype: torch.dtype, ranks: int) -> dict[str, Any]:
    present = ("position_embedding", "attention_qkvo_bias", "mlp_bias", "model_final_layernorm")
    return {
        "architecture": "DecoderModel",
        "model_type": "whisper",
        "dtype": _type_name(dtype),
        "logits_dtype": "float32",
        "mapping": {"world_size": ranks, "tp_size": ranks, "pp_size": 1},
        "vocab_size": shape.vocab_size,
        "max_position_embeddings": shape.max_target_positions,
        "num_hidden_layers": shape.decoder_layers,
        "num_attention_heads": shape.decoder_attention_heads,
        "hidden_size": shape.d_model,
        "intermediate_size": shape.decoder_ffn_dim,
        "encoder_hidden_size": shape.d_model,
        "encoder_num_heads": shape.decoder_attention_heads,
        "hidden_act": "gelu",
        "norm_epsilon": 1e-5,
        "q_scaling": 1.0,
        "layernorm_type": 0,  # LayerNorm
        "layernorm_position": 0,  # before each block
        "max_distance": 0,
        "num_buckets": 0,
        "has_embedding_layernorm": False,
        "has_embedding_scale": False,
        **{f"has_{part}": True for part in present},
    }
