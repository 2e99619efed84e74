"""Paraformer's files, precisions, runtimes and recordings, on seeded weights."""

import asyncio
import json
import os
import shutil
from itertools import pairwise

import kaldialign
import numpy as np
import pytest
import torch
import yaml
from seeded_paraformer import CONFIG, PIECES, save
from speech import AUDIO, HAS_TENSORRT, SAMPLES, run_command, silence, transcribe

from engines.audio import RATE
from engines.decoding.clips import Clip
from engines.embedded import Embedded, local_settings
from engines.errors import ConfigError, InputError
from engines.families import open_family
from engines.options import Job, Options
from engines.paraformer.text import Vocabulary
from engines.runtimes import encoders
from engines.runtimes.differences import difference
from engines.runtimes.taps import OUTPUT
from engines.transcript import Transcript

CPU = torch.device("cpu")
CLIPS = [*AUDIO, AUDIO[0][:400], AUDIO[0][:RATE], np.concatenate(AUDIO)[: 20 * RATE]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("paraformer"))


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    """Exporting takes seconds for each layer."""
    return save(
        tmp_path_factory.mktemp("shallow"), CONFIG | {"encoder_conf": CONFIG["encoder_conf"] | {"num_blocks": 2}}
    )


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


@pytest.fixture(scope="module")
def exact(folder):
    with Embedded(settings_for(folder)) as pipeline:
        yield pipeline


def settings_for(folder, **changes):
    return local_settings({"model": str(folder), "device": "cpu", "precision": "fp32"} | changes)


def job_for(clip):
    return Job(Options(), len(clip) / RATE, 0, False, 0)


def decode(pipeline, clips):
    async def together():
        return await asyncio.gather(*(pipeline.run_stages(clip, job_for(clip)) for clip in clips))

    return [Transcript(decoded.segments, times=decoded.times) for decoded in asyncio.run(together())]


def share_changed(expected, found):
    ids = ([token.id for each in transcripts for token in each.tokens] for transcripts in (expected, found))
    return kaldialign.edit_distance(*ids)["err_rate"]


def states_of(folder, dtype=torch.float32):
    family = open_family(settings_for(folder))
    features = family.feature_extractor(CPU, dtype)(AUDIO[:2])
    return torch.cat(family.layout.encode(family.encoder(CPU, dtype), features))


def test_a_long_recording_has_timed_words_throughout(exact):
    recording = np.concatenate([*AUDIO, silence(10), *AUDIO])
    half, seconds = sum(map(len, AUDIO)) / RATE, len(recording) / RATE
    transcript = transcribe(exact, recording)
    words = transcript.words
    assert len({segment.window_start for segment in transcript.segments}) >= 4
    assert "".join(word.text for word in words).strip() == transcript.text
    assert all(0 <= word.start <= word.end <= seconds and 0 < word.probability < 1 for word in words)
    pauses = [(earlier.end, later.start) for earlier, later in pairwise(words)]
    assert all(end <= start for end, start in pauses)
    assert [pause for pause in pauses if pause[1] - pause[0] > 4] == [pytest.approx((half, half + 10), abs=2)]
    assert (words[0].start < 2, words[-1].end > seconds - 2) == (True, True)
    assert all(transcript.times.seconds[stage] > 0 for stage in ("features", "encoder", "decoder"))


def test_clips_shorter_than_a_frame_decode(exact):
    *short, whole = decode(exact, [*(AUDIO[0][:length] for length in (0, 1, 399)), AUDIO[1]])
    assert all(len(each.tokens) <= 1 for each in short)
    assert whole.text == decode(exact, [AUDIO[1]])[0].text != ""


def test_a_decoder_batch_is_as_each_clip_alone_and_a_bad_one_fails_alone(folder):
    states, decoder = states_of(folder), open_family(settings_for(folder)).decoder()
    clips = [states[:length] for length in (160, 1, 16, 47)]
    alone = [asyncio.run(decoder(clip, job_for(AUDIO[0]))) for clip in clips]
    decoder.close()
    stepping = decoder._loop._decoder
    left, *requests = (Clip(each, job_for(AUDIO[0])) for each in (states, *clips, states * torch.nan))
    for request in (left, *requests):
        stepping.add(request)
    stepping.abort(left)
    results = dict(stepping.step())
    assert (results.keys(), stepping.step()) == (set(requests), [])
    assert isinstance(results[requests[-1]], FloatingPointError)
    for request, expected in zip(requests, alone, strict=False):
        assert results[request].times.batch["decoder"] == 5
        found, wanted = (Transcript(each.segments).words for each in (results[request], expected))
        assert [(word.text, word.start, word.end) for word in found] == [(w.text, w.start, w.end) for w in wanted]


def test_words_and_language_come_from_the_tokens():
    def read(text, *languages):
        pieces = text.split()
        ids = list(range(len(pieces)))
        (segment,) = Vocabulary(pieces, []).segments(ids, [0.0] * len(ids), ids, [id + 1 for id in ids], languages)
        return [(word.text, word.start, word.end) for word in segment.words], segment.language

    assert read("我 用 g p u 了 </s>") == ([("我", 0, 1), ("用", 1, 2), ("GPU", 2, 5), ("了", 5, 6)], "zh")
    assert read("good mor@@ ning 啊") == ([(" good", 0, 1), (" morning", 1, 3), ("啊", 3, 4)], "en")
    assert (read("hello", "zh")[1], read("hello", "zh", "en")[1]) == ("zh", "en")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"languages": ("fr",)}, "French"),
        ({"prompt": "Hello."}, "prompt"),
        ({"keywords": ("Ray",)}, "keywords"),
        ({"temperature": 0.5}, "temperature"),
        ({"beam_size": 2}, "beam_size"),
        ({"task": "translate"}, "translate"),
    ],
)
def test_what_it_cannot_do_is_refused(exact, options, cause):
    with pytest.raises(InputError, match=cause):
        transcribe(exact, AUDIO[1], **options)


@pytest.mark.parametrize(("precision", "error", "most"), [("int8", 0.05, 0.5), ("fp16", 0.005, 0.15)])
def test_a_lower_precision_stays_near_fp32(folder, exact, precision, error, most):
    """Seeded weights leave many tokens all but tied, so a small error changes a large share."""
    settings = settings_for(folder, precision=precision)
    family = open_family(settings)
    run = encoders.runner(family, settings, "torch", [OUTPUT])
    assert encoders.compare(family, settings, run, [OUTPUT], AUDIO[0])[0].within(error)
    with Embedded(settings) as pipeline:
        assert share_changed(decode(exact, AUDIO), decode(pipeline, AUDIO)) < most


def test_fp16_holds_a_stream_that_is_past_its_range(copy):
    weights = torch.load(copy / "model.pt")
    weights["encoder.encoders.0.feed_forward.w_2.bias"][:2] = torch.tensor([5e5, -2e5])
    torch.save(weights, copy / "model.pt")
    assert difference(OUTPUT, states_of(copy, torch.float16), states_of(copy)).within(0.01)


def test_the_onnx_graph_matches_torch_on_packed_rows(shallow):
    settings = settings_for(shallow)
    family = open_family(settings)
    names = list(encoders.markable(family))
    assert {"encoders0.0.self_attn.fsmn_block", "encoders.0.norm2.stream"} < set(names)
    graph, module = (encoders.runner(family, settings, backend, names) for backend in ("onnx", "torch"))
    features = family.layout.batch(family.feature_extractor(CPU, torch.float32)(CLIPS))
    for rows in (features, features[:1]):
        results = graph(rows)
        assert all(difference(name, results[name], expected).within(1e-4) for name, expected in module(rows).items())


@pytest.mark.skipif(not HAS_TENSORRT, reason="needs TensorRT or TensorRT-RTX")
def test_a_tensorrt_engine_builds(shallow, tmp_path):
    settings = settings_for(shallow, device="cuda", precision="fp16", encoder_backend="tensorrt", engine_cache=tmp_path)
    described = json.loads(encoders.tensorrt_engine(open_family(settings), settings).with_suffix(".json").read_text())
    assert (described["input"], described["outputs"]) == ([-1, 336, 561], {OUTPUT: "HALF"})


def test_compare_and_eval_take_it(folder):
    compared = run_command("compare", "--model", folder, "--precision", "fp16", "--mark", "*.w_2")
    assert (compared.exit_code, compared.stdout.count(".w_2")) == (0, 3)
    assert "WER" in run_command("eval", SAMPLES, "--model", folder).stdout


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("changes", "most"),
    [({"precision": "fp32"}, 0.02), ({"precision": "fp16"}, 0.15), ({"precision": "fp16", "features.gpu": 0}, 0.15)],
    ids=str,
)
def test_a_gpu_gives_the_cpus_tokens(folder, exact, changes, most):
    expected = decode(exact, CLIPS)
    with Embedded(settings_for(folder, device="cuda", **changes)) as pipeline:
        assert share_changed(expected, [decode(pipeline, [clip])[0] for clip in CLIPS]) <= most
        assert share_changed(expected * 20, decode(pipeline, CLIPS * 20)) <= most


@pytest.mark.skipif(torch.__version__ < "2.16", reason="an older torch reads them")
def test_weights_in_the_format_before_torch_1_6_are_named(copy):
    torch.save(torch.load(copy / "model.pt", mmap=False), copy / "model.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(ConfigError, match=r"before torch 1\.6"):
        open_family(settings_for(copy))


@pytest.mark.parametrize(("wrapper", "with_ids"), [("state_dict", True), ("model_state_dict", False), ("model", True)])
def test_other_layouts_of_the_files_read_the_same(exact, copy, wrapper, with_ids):
    weights = {f"module.{name}": weight for name, weight in torch.load(copy / "model.pt").items()}
    torch.save({wrapper: weights, "epoch": 3}, copy / "model.pt")
    old_names = {"model": "paraformer", "encoder": "sanm", "predictor": "cif_predictor_v2", "frontend": "wav_frontend"}
    (copy / "config.yaml").write_text(yaml.safe_dump(CONFIG | old_names))
    (copy / "tokens.json").unlink()
    lines = (f"{piece} {id}\n" if with_ids else f"{piece}\n" for id, piece in enumerate(PIECES))
    (copy / "tokens.txt").write_text("".join(lines), "utf-8")
    for path in (copy / "config.yaml", copy / "tokens.txt", copy / "am.mvn"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    with Embedded(settings_for(copy)) as pipeline:
        assert decode(pipeline, AUDIO[:1])[0].text == decode(exact, AUDIO[:1])[0].text


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("model", "SenseVoiceSmall", "model is 'SenseVoiceSmall'"),
        ("model", "paraformer_online", "model is 'paraformer_online'"),
        ("predictor", "CifPredictorV3", "predictor is 'CifPredictorV3'"),
        ("normalize", "GlobalMVN", "normalize is 'GlobalMVN'"),
        ("frontend_conf", {"fs": 8000}, "frontend_conf.fs is 8000"),
        ("frontend_conf", {"window": "kaiser"}, "frontend_conf.window is 'kaiser'"),
        ("frontend_conf", {"lfr_m": 5}, "am.mvn needs 400 numbers"),
        ("encoder_conf", {"input_layer": "conv2d"}, "encoder_conf.input_layer is 'conv2d'"),
        ("encoder_conf", {"attention_heads": 5}, "attention_heads 5 does not divide"),
        ("encoder_conf", {"num_blocks": 2}, r"encoder.encoders.1.* call for none"),
        ("decoder_conf", {"num_blocks": 3}, r"decoder.decoders2.0.* is missing"),
        ("decoder_conf", {"sanm_shfit": 6}, "sanm_shfit 6 is too large"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused(copy, key, value, cause):
    changed = CONFIG[key] | value if isinstance(value, dict) else value
    (copy / "config.yaml").write_text(yaml.safe_dump(CONFIG | {key: changed}))
    with pytest.raises(ConfigError, match=cause):
        open_family(settings_for(copy))


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("model.pt", None, "has no model.pt"),
        ("model.pt", lambda data: data[: len(data) // 2], "model.pt is damaged"),
        ("model.pt", lambda _: b"version https://git-lfs", "model.pt is damaged"),
        ("am.mvn", None, "has no am.mvn"),
        ("am.mvn", lambda data: data[:-100], "am.mvn needs 560 numbers under <Rescale>"),
        ("am.mvn", lambda data: data.replace(b"-14.", b"x"), "am.mvn needs 560 numbers under <AddShift>"),
        ("am.mvn", lambda _: b"\0B\xff", "am.mvn could not be read"),
        ("tokens.json", None, "has no tokens.json or tokens.txt"),
        ("tokens.json", lambda data: data[:-9], "tokens.json is not valid JSON"),
        ("tokens.json", lambda _: b'{"a": 0}', "tokens.json is not a list of tokens"),
        ("tokens.json", lambda _: b'["a", "b"]', "output_layer.weight .* the 2 tokens"),
        ("config.yaml", lambda _: b"", "its content is None"),
        ("config.yaml", lambda _: b"model: Paraformer", "it has no frontend"),
        ("config.yaml", lambda data: data + b"date: 2024-13-45", "could not be read as plain YAML"),
        ("config.yaml", lambda _: b"model: [", "could not be read as plain YAML"),
    ],
)
def test_a_missing_or_damaged_file_is_named(copy, name, spoil, cause):
    path = copy / name
    path.write_bytes(spoil(path.read_bytes())) if spoil else path.unlink()
    with pytest.raises(ConfigError, match=cause):
        open_family(settings_for(copy))


def test_no_file_runs_code(copy):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(made),)

    made = copy / "made"
    torch.save({"state_dict": MakesFolder()}, copy / "model.pt")
    with pytest.raises(ConfigError, match=r"model\.pt is not safe to load.*mkdir"):
        open_family(settings_for(copy))
    (copy / "config.yaml").write_text(f"model: !!python/object/apply:os.mkdir ['{made}']")
    with pytest.raises(ConfigError, match=r"plain YAML.*os\.mkdir"):
        open_family(settings_for(copy))
    assert not made.exists()
