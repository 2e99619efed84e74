import os
import random
import shutil
from pathlib import Path

import pytest
from pydantic import BaseModel

from deployments.config import chosen_settings, read_config, read_lineup
from deployments.launch import serving
from deployments.placement import reservation
from engines.errors import ConfigError
from engines.families import open_family
from engines.lineup import Lineup
from engines.machine import Gpu, local_gpu
from engines.settings import Settings
from engines.whisper.checkpoint import Checkpoint

CONFIG = Path(__file__).parent.parent / "serve_config.yaml"
ARGS = read_config(CONFIG)["applications"][0]["args"]


def resolve(given, has_gpu=False):
    return Lineup.resolve(given, gpu=Gpu() if has_gpu else None, cpus=16).default


@pytest.mark.parametrize(
    ("has_gpu", "model"), [(False, "openai/whisper-base"), (True, "openai/whisper-large-v3-turbo")]
)
def test_the_shipped_config_is_the_defaults_for_either_machine(has_gpu, model):
    settings = resolve(ARGS, has_gpu)
    assert settings == resolve({}, has_gpu)
    assert settings.model == model
    assert sum(stage.gpu * stage.max_replicas for stage in (settings.features, settings.encoder, settings.decoder)) <= 1


@pytest.mark.parametrize(
    ("given", "gpu", "precision"),
    [
        ({}, None, "int8"),
        ({"model": "my/fine-tune"}, None, "fp32"),
        (ARGS, Gpu(140, True), "fp8"),
        ({}, Gpu(80, False), "fp16"),
        ({"device": "cuda"}, None, "fp16"),
        ({"model": "openai/whisper-base"}, Gpu(140, True), "fp16"),
        ({"encoder_backend": "tensorrt"}, Gpu(140, True), "fp16"),
        ({"precision": "bf16"}, Gpu(140, True), "bf16"),
    ],
)
def test_eight_bits_are_the_default_only_where_they_are_known_to_be_accurate(given, gpu, precision):
    assert Lineup.resolve(given, gpu=gpu, cpus=16).default.precision == precision


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        ("81559, 10.0\n15360, 7.5", ("fp16", 0, 64)),
        ("81559, 9.0", ("fp8", 0.02, 384)),
        ("183359, 10.0", ("fp16", 0.02, 384)),
    ],
)
def test_the_defaults_fit_the_least_gpu(tmp_path, monkeypatch, gpus, expected):
    (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{gpus}'")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    settings = Settings.resolve({}, gpu=local_gpu.__wrapped__(), cpus=16)
    assert (settings.precision, settings.features.gpu, settings.decoder.batch_size) == expected


def test_the_shipped_config_shows_every_setting():
    for name, value in resolve({}):
        if isinstance(value, BaseModel):
            assert ARGS[name].keys() == type(value).model_fields.keys()
    assert Settings.model_fields.keys() - ARGS.keys() == {"benchmark_tokens", "logical_gpus"}


def test_chosen_replicas_stay_within_a_given_maximum():
    assert resolve({"ingress.max_replicas": "2"}, has_gpu=True).ingress.min_replicas == 2


def test_dotted_keys_from_the_command_line():
    assert resolve({"encoder.batch_size": "2"}).encoder.batch_size == 2


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"modle": "auto"}, "unknown setting 'modle'"),
        ({"encoder": {"batchsize": 3}}, "unknown setting 'encoder.batchsize'"),
        ({"precision": "fp64"}, "precision: .*'fp64'"),
        ({"device": "cuda", "precision": "int8"}, "precision int8 needs device cpu"),
        ({"decoder": {"min_replicas": 3}}, "decoder: min_replicas"),
        ({"device": "cuda", "decoder": {"gpu": 0}}, r"decoder\.gpu"),
        ({"models": ["a"]}, "models: give a mapping"),
        ({"models": {"tiny.en": {"model": "a"}}}, r"'tiny\.en' cannot be a short name"),
        ({"models": {"a": {"precision": "fp32"}}}, r"models\.a\.model is required"),
        ({"models.a.model": "b", "models.a.ingress.gpu": 1}, r"models\.a: ingress"),
        ({"models.a.model": "b", "models.a.limits.streams": 1}, r"models\.a: streams"),
        ({"models.a.model": "b", "models.a.encoder.size": 1}, r"models\.a: unknown setting 'encoder\.size'"),
    ],
)
def test_a_bad_setting_is_named(given, named):
    with pytest.raises(ConfigError, match=named):
        resolve(given)


def test_a_config_saved_on_windows(tmp_path):
    (path := tmp_path / "é.yaml").write_text(CONFIG.read_text(), "utf-8-sig", newline="\r\n")
    assert read_lineup(path) == read_lineup(CONFIG)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("precision:", "precison:", "precison"),
        ("port: 8000", "port: many", r"http_options\.port"),
        ("  host", "\thost", "line"),
    ],
)
def test_a_config_error_names_the_file_and_the_key(tmp_path, old, new, named):
    (path := tmp_path / "mine.yaml").write_text(CONFIG.read_text().replace(old, new))
    with pytest.raises(ConfigError, match=rf"(?s)mine\.yaml: .*{named}"), serving(path):
        pass


def test_weights_that_were_cut_short(tmp_path):
    shutil.copytree(Checkpoint("openai/whisper-tiny").folder, tmp_path, dirs_exist_ok=True)
    os.truncate(tmp_path / "model.safetensors", 1000)
    with pytest.raises(ConfigError, match=r"model\.safetensors is damaged"):
        open_family(resolve({"model": str(tmp_path)}))


def test_a_folder_that_is_no_checkpoint(tmp_path):
    with pytest.raises(ConfigError, match="not a Whisper or Parakeet"):
        open_family(resolve({"model": str(tmp_path)}))


@pytest.mark.parametrize("count", range(1, 12))
def test_the_default_fractions_of_any_number_of_models_fit_one_gpu(count):
    further = {f"m{index}": {"model": f"my/model-{index}"} for index in range(1, count)}
    models = Lineup.resolve(ARGS | {"models": further}, gpu=Gpu(140, True), cpus=64).models.values()
    stages = [stage for each in models for stage in (each.features, each.encoder, each.decoder)]
    assert 0.85 < sum(stage.gpu * stage.max_replicas for stage in stages) <= 1
    assert [each.precision for each in models] == ["fp8", *["fp16"] * (count - 1)]


def test_a_further_model_inherits_only_the_device_the_cache_and_the_limits():
    given = {"device": "cpu", "precision": "bf16", "limits.audio_hours": 1, "decoder.batch_size": 9}
    further = Lineup.resolve(given | {"models.b.model": "openai/whisper-base"}, gpu=Gpu(), cpus=2).models["b"]
    assert further == resolve({"device": "cpu", "limits.audio_hours": 1})


def test_a_command_picks_one_of_a_configs_models_by_either_name():
    config = CONFIG.parent / "configs/several_models.yaml"
    assert chosen_settings(config, "paraformer") == chosen_settings(config, "funasr/paraformer-zh")
    assert chosen_settings(config, "paraformer").encoder.min_replicas == 0
    assert chosen_settings(config, "whisper-1") == chosen_settings(config)
    assert chosen_settings(config, "my/fine-tune").model == "my/fine-tune"


@pytest.mark.parametrize("gpus", [1, 2, 3, 8])
@pytest.mark.parametrize("models", [1, 3])
def test_a_replica_for_each_gpu_fits_in_whatever_order_ray_packs_them(gpus, models):
    scaled = {"encoder.max_replicas": 9, "decoder.max_replicas": 9}
    further = {f"m{index}": {"model": "my/model", **scaled} for index in range(1, models)}
    lineup = Lineup.resolve(scaled | {"models": further}, gpu=Gpu(), cpus=16)
    asked = []
    for (stage, model), seats in lineup.seats.items():
        fraction, most, _ = reservation(stage.title(), getattr(lineup.models[model], stage).gpu, seats, gpus)
        assert most >= gpus
        asked += [round(fraction * 1e4)] * most
    assert sum(getattr(lineup.models[model], stage).gpu * seats for (stage, model), seats in lineup.seats.items()) <= 1
    for seed in range(200):
        free = [10_000] * gpus
        for units in random.Random(seed).sample(asked, len(asked)):
            free[free.index(min(room for room in free if room >= units))] -= units


def test_ray_places_a_service_that_fits_one_gpu_or_splits_its_decoder():
    for given in ({}, {"tensor_parallel": 2, "encoder.max_replicas": 4}):
        assert not Lineup.resolve(given, gpu=Gpu(), cpus=16).seats
    assert Lineup.resolve({"encoder": {"min_replicas": 3, "max_replicas": 3}}, gpu=Gpu(), cpus=16).least_gpus == 3
