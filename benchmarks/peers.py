"""The peers, at their best: engine only, from features that are already on the device, all of one length."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

from benchmarks.results import Run, report
from benchmarks.workload import MEAN_TOKENS, speech_windows
from engines.audio import RATE

type Generate = Callable[[torch.Tensor], int]
"""Decodes a batch of features, and returns how many tokens the first window got."""


def transformers(run: Run) -> None:
    from transformers import WhisperForConditionalGeneration, logging

    logging.set_verbosity_error()
    dtype = torch.float16 if run.device == "cuda" else torch.float32
    model = WhisperForConditionalGeneration.from_pretrained(run.model, dtype=dtype).to(run.device).eval()
    lengths = {"min_new_tokens": MEAN_TOKENS, "max_new_tokens": MEAN_TOKENS}

    def generate(features: torch.Tensor) -> int:
        tokens = model.generate(features, language="en", force_unique_generate_call=True, **lengths)
        return len(tokens[0].tolist()) - 4

    _measure("transformers", run, generate, dtype)


def ctranslate2(run: Run) -> None:
    import ctranslate2
    from transformers import AutoTokenizer

    precision = "float16" if run.device == "cuda" else "int8"
    with TemporaryDirectory() as folder:
        converter = ctranslate2.converters.TransformersConverter(run.model, load_as_float16=run.device == "cuda")
        converted = converter.convert(str(Path(folder, "model")), quantization=precision)
        model = ctranslate2.models.Whisper(
            converted, run.device, compute_type=precision, intra_threads=torch.get_num_threads()
        )
    tokenizer = AutoTokenizer.from_pretrained(run.model)
    prompt = tokenizer.convert_tokens_to_ids(["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"])
    # It has no minimum length, so the end token is suppressed. It generates half of max_length.
    options = {"beam_size": 1, "max_length": 2 * MEAN_TOKENS, "suppress_tokens": [-1, tokenizer.eos_token_id]}

    def generate(features: torch.Tensor) -> int:
        view = ctranslate2.StorageView.from_array(features if features.is_cuda else features.numpy())
        return len(model.generate(view, [prompt] * len(features), **options)[0].sequences_ids[0])

    _measure("ctranslate2", run, generate, torch.float16 if run.device == "cuda" else torch.float32)


def _measure(peer: str, run: Run, generate: Generate, dtype: torch.dtype) -> None:
    from transformers import WhisperFeatureExtractor

    extractor = WhisperFeatureExtractor.from_pretrained(run.model)
    windows = speech_windows(run.speech, run.peer_batch)
    features = (
        extractor(windows, sampling_rate=RATE, return_tensors="pt").input_features.to(run.device, dtype).contiguous()
    )

    def seconds(batch: torch.Tensor) -> float:
        start = time.perf_counter()
        tokens = generate(batch)
        assert tokens == MEAN_TOKENS, f"the peer made {tokens} tokens"
        return time.perf_counter() - start

    alone = median([seconds(features[:1]) for _ in range(4)][1:])
    rate = len(features) / min(seconds(features) for _ in range(2))
    report(peer, "throughput", f"{rate:.4g} windows/s", f"batch {len(features)}")
    report(peer, "alone", f"{alone * 1000:.0f} ms")
