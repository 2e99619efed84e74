"""Our Whisper against transformers and against OpenAI's own implementation, on the same weights."""

import asyncio
import re
import shutil
from importlib.metadata import distribution
from statistics import median

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
import whisper
from safetensors.torch import load_file
from speech import AUDIO, reading, transcribe

from benchmarks.workload import save_random_model
from engines.audio.silero import Silero
from engines.embedded import Embedded, local_settings
from engines.hub import fetch
from engines.languages import NAMES
from engines.options import Job, Options
from engines.whisper.checkpoint import Checkpoint
from engines.whisper.features import LogMel
from engines.whisper.tokenizer import Tokenizer

ENGLISH = ("en",)
RENAMES = {
    r"^model\.": "",
    r"layers\.": "blocks.",
    r"self_attn_layer_norm": "attn_ln",
    r"encoder_attn_layer_norm": "cross_attn_ln",
    r"final_layer_norm": "mlp_ln",
    r"self_attn": "attn",
    r"encoder_attn": "cross_attn",
    r"q_proj": "query",
    r"k_proj": "key",
    r"v_proj": "value",
    r"out_proj": "out",
    r"fc1": "mlp.0",
    r"fc2": "mlp.2",
    r"encoder\.layer_norm": "encoder.ln_post",
    r"decoder\.layer_norm": "decoder.ln",
    r"embed_positions\.weight": "positional_embedding",
    r"embed_tokens": "token_embedding",
}


@pytest.fixture(scope="module")
def original():
    checkpoint = Checkpoint("openai/whisper-base")
    weights = load_file(checkpoint.folder / "model.safetensors")
    for pattern, replacement in RENAMES.items():
        weights = {re.sub(pattern, replacement, name): tensor for name, tensor in weights.items()}
    model = whisper.Whisper(whisper.ModelDimensions(80, 1500, 512, 8, 6, 51865, 448, 512, 8, 6))
    model.load_state_dict(weights)
    model.set_alignment_heads(whisper._ALIGNMENT_HEADS["base"])
    return model.eval()


@pytest.fixture(scope="module")
def turbo_shaped(tmp_path_factory):
    """large-v3's 128 bands and 100 languages, in a small network with random weights."""
    sizes = {"d_model": 128, "encoder_layers": 2, "decoder_layers": 2, "init_std": 0.1}
    sizes |= {
        f"{part}_{name}": size
        for part in ("encoder", "decoder")
        for name, size in (("attention_heads", 2), ("ffn_dim", 256))
    }
    return save_random_model(tmp_path_factory.mktemp("turbo"), **sizes)


def embedded(model, **settings):
    return Embedded(local_settings({"model": str(model), "precision": "fp32", "decoder.batch_size": 8, **settings}))


def mel(samples):
    return whisper.log_mel_spectrogram(whisper.pad_or_trim(samples))


def decode(pipeline, samples, **options):
    """One window, exactly as given."""
    job = Job(Options(**options), len(samples) / 16000, speech_end=0, doubtful=False, seed=0)
    return asyncio.run(pipeline.run_stages(samples, job)).segments


def ids(segments):
    return [token.id for segment in segments for token in segment.tokens]


def generate(model, clips, **options):
    features = transformers.WhisperFeatureExtractor.from_pretrained(model)(
        clips, sampling_rate=16000, return_tensors="pt"
    )
    network = transformers.WhisperForConditionalGeneration.from_pretrained(model, dtype=torch.float32)
    rows = network.generate(features.input_features, force_unique_generate_call=True, **options)
    return [[id for id in row if id < network.config.eos_token_id] for row in rows.tolist()]


@pytest.mark.parametrize("bands", [80, 128])
def test_log_mel(bands):
    expected = transformers.WhisperFeatureExtractor(bands)(AUDIO, sampling_rate=16000, return_tensors="pt")
    torch.testing.assert_close(
        torch.stack(LogMel(bands, 480_000, torch.device("cpu"), torch.float32)(AUDIO)),
        expected.input_features,
        atol=2e-4,
        rtol=0,
    )


def test_speech_probabilities_equal_sileros_own_graph():
    graph = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")
    frames = np.lib.stride_tricks.sliding_window_view(reading([0, 1])[0], 576)[::512].copy()
    fresh = np.zeros((1, 1, 128), np.float32)
    expected = onnxruntime.InferenceSession(str(graph)).run(["speech_probs"], {"input": frames, "h": fresh, "c": fresh})
    encoded = (silero := Silero()).encode(frames)
    (first, state), _ = silero.score([encoded[:100], encoded[-120:]], [None, None])
    [(rest, _)] = silero.score([encoded[100:]], [state])
    np.testing.assert_allclose(np.r_[first, rest], expected[0].ravel(), atol=1e-4)


def test_tokenizer(turbo_shaped):
    text = " Naïve café: 1,234 dollars\n\nisn't 甚至出现 Привет 🙂"
    for model, languages in (("openai/whisper-base", 99), (str(turbo_shaped), 100), ("openai/whisper-tiny.en", 1)):
        ours, theirs = Tokenizer(Checkpoint(model)), transformers.AutoTokenizer.from_pretrained(model)
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False)
        assert b"".join(map(ours.utf8, ours.encode(text))).decode() == text
        assert len(ours.languages) == languages
        names = ["<|endoftext|>", "<|transcribe|>", "<|startofprev|>", "<|notimestamps|>"]
        assert [ours.end, ours.transcribe, ours.previous, ours.no_timestamps] == theirs.convert_tokens_to_ids(names)
    assert NAMES == whisper.tokenizer.LANGUAGES


def test_greedy_tokens_equal_transformers(exact):
    assert [ids(transcribe(exact, clip).segments) for clip in AUDIO] == generate(
        "openai/whisper-base", AUDIO, language="en"
    )


def test_english_only_model():
    with embedded("openai/whisper-tiny.en") as pipeline:
        assert [ids(transcribe(pipeline, clip).segments) for clip in AUDIO] == generate("openai/whisper-tiny.en", AUDIO)


def test_large_v3_layout_decodes_to_the_full_context(turbo_shaped):
    with embedded(turbo_shaped, benchmark_tokens=[1000, 1000]) as pipeline:
        ours = ids(decode(pipeline, AUDIO[0], languages=("yue",)))
    special = list(range(50257, 51866))
    suppressed = Checkpoint(str(turbo_shaped)).suppressed_tokens + special
    assert len(ours) == 448 - 4
    assert [ours] == generate(turbo_shaped, AUDIO[:1], language="yue", suppress_tokens=suppressed)


def test_a_fine_tune_saved_the_old_way(tmp_path):
    """Pickled weights, a slow tokenizer's files, and no generation config."""
    source = fetch("openai/whisper-tiny.en", ["*.json", "model.safetensors"])
    torch.save(load_file(source / "model.safetensors"), tmp_path / "pytorch_model.bin")
    for name in ("config.json", "vocab.json", "added_tokens.json"):
        shutil.copyfile(source / name, tmp_path / name)
    with embedded(tmp_path) as pipeline:
        assert "young man" in transcribe(pipeline, AUDIO[1]).text


@pytest.mark.parametrize("beam_size", [1, 5])
def test_segments_and_beams_equal_the_original(exact, original, beam_size):
    first_timestamp = whisper.tokenizer.get_tokenizer(True).timestamp_begin
    for samples in (AUDIO[3], reading([0, 1, 2, 4])[0]):
        options = whisper.DecodingOptions(language="en", fp16=False, beam_size=beam_size if beam_size > 1 else None)
        expected = whisper.decode(original, mel(samples), options)
        segments = decode(exact, samples, languages=ENGLISH, segment_times=True, beam_size=beam_size)
        ours = [
            id
            for segment in segments
            for id in (
                first_timestamp + round(segment.start * 50),
                *ids([segment]),
                first_timestamp + round(segment.end * 50),
            )
        ]
        assert ours == expected.tokens
        assert segments[0].avg_logprob == pytest.approx(expected.avg_logprob, abs=0.01)
        assert segments[0].no_speech_prob == pytest.approx(expected.no_speech_prob, abs=1e-3)


def test_a_prompt_equals_the_original(exact, original):
    prompt = " ".join(f"Mr. Jon Dashwud owned {number} farms." for number in range(40))
    options = whisper.DecodingOptions(language="en", fp16=False, without_timestamps=True, prompt=prompt.strip())
    assert ids(decode(exact, AUDIO[0], prompt=prompt)) == whisper.decode(original, mel(AUDIO[0]), options).tokens


@pytest.mark.parametrize("options", [{}, {"segment_times": True}, {"segment_times": True, "beam_size": 3}], ids=str)
def test_word_times_are_near_the_originals(exact, original, options):
    samples, _ = reading(range(5))
    transcript = transcribe(exact, samples, **options)
    tokenizer = whisper.tokenizer.get_tokenizer(True, language="en", task="transcribe")
    aligned = whisper.timing.find_alignment(
        original, tokenizer, ids(transcript.segments), mel(samples), len(samples) // 160
    )
    whisper.timing.merge_punctuations(aligned, "\"'([{-", "\"'.,!?:)]}")
    by_first_token = dict(zip(np.cumsum([0] + [len(word.tokens) for word in aligned]), aligned, strict=False))
    firsts = np.cumsum([0] + [len(word.tokens) for word in transcript.words])
    pairs = [(word, by_first_token[first]) for word, first in zip(transcript.words, firsts, strict=False)]
    assert len(pairs) > 60
    assert median(abs(ours.start - theirs.start) for ours, theirs in pairs) <= 0.1
    assert median(abs(ours.end - theirs.end) for ours, theirs in pairs) <= 0.1
