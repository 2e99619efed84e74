"""The ONNX graph, TensorRT, the engine cache and `rayscribe compare`.

With no GPU, the engines are built by TensorRT-RTX's real parser and builder, and are not run.
"""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from speech import HAS_TENSORRT, run_command
from torch import nn

from engines import backends
from engines.cache import EngineCache
from engines.embedded import local_settings
from engines.errors import ConfigError
from engines.families import open_family
from engines.runtimes import encoders, tensorrt
from engines.runtimes.differences import difference
from engines.runtimes.onnx import OnnxGraph, Profile, export
from engines.runtimes.taps import OUTPUT, Tapped

TINY = {"model": "openai/whisper-tiny", "encoder.batch_size": 3}
MARKED = ["conv2", "layers.1.fc1", "layers.3.final_layer_norm.normed", OUTPUT]
needs_tensorrt = pytest.mark.skipif(not HAS_TENSORRT, reason="needs TensorRT or TensorRT-RTX")


def described(engine):
    return tuple(json.loads(engine.with_suffix(".json").read_text()).values())


def any_length_encoder():
    return nn.Sequential(nn.Conv1d(8, 16, 3, stride=2), nn.GELU(), nn.Conv1d(16, 4, 3)).requires_grad_(False)


def test_the_graph_matches_torch_at_each_batch_size():
    settings = local_settings(TINY | {"device": "cpu", "precision": "fp32"})
    family = open_family(settings)
    graph, module = (encoders.runner(family, settings, backend, MARKED) for backend in ("onnx", "torch"))
    for batch in (1, 2, 3):
        features = torch.randn(batch, 80, 3000) / 2
        results = graph(features)
        assert list(results) == MARKED
        assert all(
            difference(name, results[name], expected).within(1e-3) for name, expected in module(features).items()
        )


def test_the_graph_matches_torch_at_each_length(tmp_path):
    module, names = any_length_encoder(), ["1", OUTPUT]
    export(module, Profile((1, 8, 10), (4, 8, 200)), names, tmp_path / "graph.onnx")
    for shape in ((1, 8, 10), (2, 8, 77), (4, 8, 200)):
        features = torch.randn(shape)
        results = OnnxGraph(tmp_path / "graph.onnx")(features)
        torch.testing.assert_close(tuple(results.values()), Tapped(module, names)(features))


@needs_tensorrt
def test_an_engine_covers_every_length(tmp_path):
    profile = Profile((1, 8, 10), (4, 8, 200))
    export(any_length_encoder().half(), profile, [OUTPUT], tmp_path / "graph.onnx")
    tensorrt.build(tmp_path / "graph.onnx", profile, *(tmp_path / name for name in ("engine", "in", "out")))
    assert described(tmp_path / "engine") == ([-1, 8, -1], [[1, 8, 10], [4, 8, 200], [4, 8, 200]], {OUTPUT: "HALF"})


@needs_tensorrt
def test_an_engine_is_built_with_its_profile_and_marks_and_then_found_in_the_cache(tmp_path, monkeypatch):
    settings = local_settings(TINY | {"device": "cuda", "encoder_backend": "tensorrt", "engine_cache": tmp_path})
    family = open_family(settings)
    path = encoders.tensorrt_engine(family, settings, MARKED)
    assert described(path) == ([-1, 80, 3000], [[size, 80, 3000] for size in (1, 3, 3)], dict.fromkeys(MARKED, "HALF"))
    assert path.stat().st_size > 14e6, "it holds the weights"

    monkeypatch.setattr(encoders, "export", lambda *_: 1 / 0)
    assert encoders.tensorrt_engine(open_family(settings), settings, MARKED) == path
    for change in ({"model": "openai/whisper-tiny.en"}, {"precision": "fp32"}, {"encoder": local_settings({}).encoder}):
        other = settings.model_copy(update=change)
        with pytest.raises(ZeroDivisionError):
            encoders.tensorrt_engine(open_family(other), other, MARKED)


def test_replicas_that_start_together_build_once(tmp_path):
    def build(folder):
        builds.append(folder)
        time.sleep(0.2)
        (folder / "engine").write_text("whole")

    builds = []
    with ThreadPoolExecutor(4) as pool:
        folders = set(pool.map(lambda _: EngineCache(tmp_path).get("encoder", {"a": 1}, build), range(4)))
    assert (len(builds), [(folder / "engine").read_text() for folder in folders]) == (1, ["whole"])


@pytest.mark.parametrize(
    ("name", "content"), [("engine", "wh0le"), ("engine", None), ("manifest.json", "{"), ("manifest.json", None)]
)
def test_a_damaged_entry_is_rebuilt(tmp_path, name, content):
    def build(folder):
        builds.append((folder / "engine").write_text("whole"))

    builds, cache = [], EngineCache(tmp_path)
    path = cache.get("encoder", {}, build) / name
    path.write_text(content) if content else path.unlink()
    assert (cache.get("encoder", {}, build) / "engine").read_text() == "whole"
    assert len(builds) == 2


def test_a_build_that_is_cut_off_leaves_no_entry(tmp_path):
    def cut_off(folder):
        (folder / "half").write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        EngineCache(tmp_path).get("encoder", {}, cut_off)
    assert os.listdir(EngineCache(tmp_path).get("encoder", {}, lambda _: None)) == ["manifest.json"]


def test_timings_pass_from_one_build_to_the_next(tmp_path):
    with EngineCache(tmp_path).timings({"gpu": "a"}) as (old, new):
        assert not old.exists()
        new.write_text("timed")
    with (
        EngineCache(tmp_path).timings({"gpu": "a"}) as (same, _),
        EngineCache(tmp_path).timings({"gpu": "b"}) as (other, _),
    ):
        assert (same.read_text(), other.exists()) == ("timed", False)


def test_a_backend_that_disagrees_with_torch_refuses_to_serve():
    settings = local_settings(TINY | {"precision": "fp32"})
    family = open_family(settings)
    run = encoders.runner(family, settings, "torch", [OUTPUT])
    encoders.check(family, settings, run)
    for spoil in (lambda states: states * 1.1, lambda states: states * torch.nan):
        with pytest.raises(ConfigError, match="differs from fp32 torch"):
            encoders.check(family, settings, lambda features, spoil=spoil: {OUTPUT: spoil(run(features)[OUTPUT])})


@pytest.mark.parametrize(("setting", "backend"), [("encoder_backend", "tensorrt"), ("decoder_backend", "tensorrt_llm")])
def test_a_missing_backend_says_how_to_install_it(monkeypatch, setting, backend):
    monkeypatch.setattr(backends, "find_spec", lambda _: None)
    with pytest.raises(ConfigError, match=rf"{setting}: {backend} needs .*pip install '\.\[tensorrt"):
        open_family(local_settings({"device": "cuda", setting: backend}))
    with pytest.raises(ConfigError, match="needs an NVIDIA GPU"):
        local_settings({"device": "cpu", setting: backend})


def test_nan_and_overflow_are_counted():
    found = difference("x", torch.tensor([torch.nan, torch.inf, 65504, 1]).half(), torch.tensor([1, 1, 7e4, 1]))
    assert (found.nans, found.overflows, found.within(1e9)) == (1, 2, False)


def test_compare_names_the_first_tensor_past_the_tolerance():
    tiny = ("compare", "--model", TINY["model"])
    assert "layers.3.self_attn.qkv" in run_command(*tiny, "--list").stdout
    result = run_command(*tiny, "--precision", "fp32", "--precision", "bf16", "--mark", "*.fc2", "--tolerance", 1e-3)
    exact, rounded, _ = result.stdout.split("\n\n")
    assert (exact.count(".fc2"), exact.splitlines()[-1]) == (4, "All within 0.001.")
    assert (rounded.splitlines()[-1], result.exit_code) == ("First past 0.001: layers.0.fc2", 1)
    assert "No tensor matches" in run_command(*tiny, "--mark", "nothing").stderr
