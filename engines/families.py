"""Tells from a model's files which family it belongs to."""

from importlib import import_module

from engines.backends import require_all
from engines.errors import ConfigError
from engines.family import Family
from engines.hub import fetch, read_json
from engines.settings import Settings

_MODEL_TYPES = {"whisper": "Whisper", "parakeet_tdt": "Parakeet"}


def open_family(settings: Settings) -> Family:
    require_all(settings)
    name = _family_name(settings.model)
    family: Family = getattr(import_module(f"engines.{name.lower()}.family"), name)(settings)
    family.check_settings()
    return family


def _family_name(model: str) -> str:
    folder = fetch(model, ["config.json", "config.yaml"])
    if name := _MODEL_TYPES.get(str(read_json(folder / "config.json").get("model_type"))):
        return name
    if (folder / "config.yaml").exists():
        return "Paraformer"
    raise ConfigError(
        f"model: '{model}' is not a Whisper or Parakeet TDT checkpoint, which has a config.json of model_type "
        "'whisper' or 'parakeet_tdt', and not a Paraformer, which has a config.yaml"
    )
