"""All of the TensorRT-LLM backend that is ours. None of this runs TensorRT-LLM: test_nvidia.py does that."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.functional import gelu, layer_norm, linear, scaled_dot_product_attention

from engines.embedded import local_settings
from engines.errors import ConfigError, InputError
from engines.families import open_family
from engines.options import Options
from engines.parallel.world import World
from engines.whisper.checkpoint import Checkpoint
from engines.whisper.family import Whisper
from engines.whisper.search import DETECT
from engines.whisper.tokenizer import Tokenizer
from engines.whisper.trtllm.build import build_flags, convert
from engines.whisper.trtllm.decoder import RescoringDecoder

SETTINGS = local_settings({"model": "openai/whisper-tiny", "device": "cpu", "precision": "fp32"})
CPU = torch.device("cpu")


class Shards:
    """A converted checkpoint, read back by TensorRT-LLM's names and computed rank by rank as it does."""

    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.ranks = [
            load_file(folder / f"rank{rank}.safetensors") for rank in range(self.config["mapping"]["tp_size"])
        ]

    def logits(self, tokens, states):
        whole = self.ranks[-1]
        x = (
            whole["transformer.vocab_embedding.weight"][tokens]
            + whole["transformer.position_embedding.weight"][: len(tokens)]
        )
        for layer in range(self.config["num_hidden_layers"]):
            at = f"transformer.layers.{layer}"
            for block, source in ((f"{at}.self_attention", None), (f"{at}.cross_attention", states)):
                normed = self.norm(x, f"{block}_layernorm")
                x = x + self.summed(f"{block}.dense", [self.attend(rank, block, normed, source) for rank in self.ranks])
            normed = self.norm(x, f"{at}.mlp_layernorm")
            x = x + self.summed(
                f"{at}.mlp.proj", [gelu(self.apply(rank, f"{at}.mlp.fc", normed)) for rank in self.ranks]
            )
        return torch.cat([linear(self.norm(x, "transformer.ln_f"), rank["lm_head.weight"]) for rank in self.ranks], -1)

    def apply(self, rank, name, x):
        return linear(x, rank[f"{name}.weight"], rank[f"{name}.bias"])

    def norm(self, x, name):
        return layer_norm(x, x.shape[-1:], self.ranks[-1][f"{name}.weight"], self.ranks[-1][f"{name}.bias"])

    def attend(self, rank, block, x, states):
        def heads(source):
            return self.apply(rank, f"{block}.qkv", source).unflatten(-1, (3, -1, 64)).permute(1, 2, 0, 3)

        _, keys, values = heads(x if states is None else states)
        return (
            scaled_dot_product_attention(heads(x)[0], keys, values, is_causal=states is None).transpose(0, 1).flatten(1)
        )

    def summed(self, name, parts):
        total = sum(linear(part, rank[f"{name}.weight"]) for part, rank in zip(parts, self.ranks, strict=True))
        return total + self.ranks[-1][f"{name}.bias"]


class ShardSource:
    """Takes the likeliest token that `constrain` leaves, as the Executor is asked to."""

    def __init__(self, shards, end, constrain):
        self.shards, self.end, self.constrain, self.searches = shards, end, constrain, []
        self.add = self.searches.append

    def step(self):
        search = self.searches.pop()
        history = list(search.prompt)
        while len(history) < search.max_length and history[-1] != self.end:
            logits = self.shards.logits(history, search.states)[-1:]
            history.append(int(self.constrain([(search, history)], logits).argmax()))
        return [(search, [token for token in history[len(search.prompt) :] if token != self.end])]


@pytest.fixture(scope="module")
def checkpoint():
    return Checkpoint(SETTINGS.model)


@pytest.fixture(scope="module")
def search():
    return open_family(SETTINGS).clip_search(CPU, torch.float32)


def converted(checkpoint, ranks, folder):
    convert(checkpoint, torch.float32, ranks, folder)
    return Shards(folder)


def rescoring(checkpoint, shards):
    tokenizer = Tokenizer(checkpoint)
    return RescoringDecoder(
        checkpoint, tokenizer, SETTINGS, lambda constrain: ShardSource(shards, tokenizer.end, constrain)
    )


@pytest.mark.parametrize("ranks", [1, 2, 3, 6])
def test_the_shards_give_the_reference_logits(checkpoint, search, ranks, tmp_path):
    tokens = [*search.prompt, 50363, 634, 390, 406]
    reference = transformers.WhisperForConditionalGeneration.from_pretrained(SETTINGS.model).requires_grad_(False)
    expected = reference(encoder_outputs=(search.states[None],), decoder_input_ids=torch.tensor([tokens])).logits[0]
    logits = converted(checkpoint, ranks, tmp_path).logits(tokens, search.states)
    assert logits.shape[1] == -(-51865 // ranks) * ranks
    torch.testing.assert_close(logits[:, :51865], expected, atol=1e-3, rtol=0)


def test_tokens_alone_become_what_the_torch_decoder_gives(checkpoint, search, tmp_path):
    def hypothesis(decoder, search):
        decoder.add(search)
        ((ended, result),) = next(filter(None, iter(decoder.step, None)))
        assert ended is search
        return result

    ours, reference = (
        rescoring(checkpoint, converted(checkpoint, 2, tmp_path)),
        open_family(SETTINGS).stepping_decoder(World()),
    )
    start, _, task = search.prompt
    prompted = [50361, 634, 390, start, DETECT, task, 50363]
    for change in ({}, {"prompt": prompted, "timestamps": False, "temperature": 0.8, "seed": 3, "max_length": 14}):
        result, expected = (hypothesis(decoder, replace(search, **change)) for decoder in (ours, reference))
        assert (result.prompt, result.tokens) == (expected.prompt, expected.tokens)
        assert result.no_speech_prob == pytest.approx(expected.no_speech_prob, abs=1e-4)
        np.testing.assert_allclose(result.logprobs, expected.logprobs, atol=1e-3)
        assert np.median(np.abs(np.subtract(result.frames, expected.frames))) == 0


def test_the_start_up_check_catches_wrong_shards(checkpoint, search, tmp_path):
    shards = converted(checkpoint, 2, tmp_path)
    decoder = rescoring(checkpoint, shards)
    decoder.check(search)
    shards.ranks.reverse()
    with pytest.raises(ConfigError, match="less likely than torch's"):
        decoder.check(search)


def test_the_engine_has_room_for_the_longest_prompt_and_the_full_context(checkpoint):
    flags = build_flags(checkpoint.shape, SETTINGS)
    assert (flags["max_seq_len"], flags["max_input_len"]) == (448, 1 + 223 + 4)


def test_beams_with_segment_times_are_refused_by_name():
    family = Whisper(local_settings({"model": SETTINGS.model, "device": "cuda", "decoder_backend": "tensorrt_llm"}))
    family.abilities.check(Options(beam_size=5))
    with pytest.raises(InputError, match="beam_size"):
        family.abilities.check(Options(beam_size=5, segment_times=True))
