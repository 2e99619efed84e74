"""The models of one service: the default, whose settings are at the top level, and those under `models`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from engines.errors import ConfigError
from engines.machine import Gpu
from engines.settings import Settings, merged

DEFAULT_MODEL = "whisper-1"
_INHERITED = ("device", "engine_cache", "ingress", "limits")


@dataclass(frozen=True)
class Lineup:
    models: Mapping[str, Settings]
    """By short name. The default comes first."""

    @property
    def default(self) -> Settings:
        return self.models[DEFAULT_MODEL]

    @property
    def names(self) -> dict[str, str]:
        """The short name for each name that a request may use. A checkpoint that is served twice means its first."""
        names: dict[str, str] = {}
        for name, settings in self.models.items():
            names.setdefault(settings.model, name)
            names[name] = name
        return names

    @property
    def least_gpus(self) -> float:
        ingress = self.default.gpus_of(self.default.ingress) * self.default.ingress.min_replicas
        return round(ingress + sum(settings.least_gpus for settings in self.models.values()), 4)

    @classmethod
    def resolve(cls, given: Mapping[str, Any], *, gpu: Gpu | None, cpus: int) -> Self:
        """Each model has the defaults that it would have alone, but those on a GPU share it equally."""

        def resolve_one(name: str, share: float) -> Settings:
            try:
                return Settings.resolve(asked[name], gpu=gpu, cpus=cpus, share=share)
            except ConfigError as error:
                raise ConfigError(error if name == DEFAULT_MODEL else f"models.{name}: {error}") from None

        asked = _split(given)
        on_gpu = sum(resolve_one(name, 1).device == "cuda" for name in asked)
        return cls({name: resolve_one(name, 1 / max(1, on_gpu)) for name in asked})


def _split(given: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    listed = given.get("models") or {}
    if not isinstance(listed, Mapping):
        raise ConfigError("models: give a mapping from each model's short name to its settings")
    for name in listed:
        if name == DEFAULT_MODEL:
            raise ConfigError(f"models: {name} is the default model, whose settings are at the top level")
        if not re.fullmatch(r"[\w-]+", str(name), re.ASCII):
            raise ConfigError(f"models: {name!r} cannot be a short name. Use letters, digits, - and _")
    default = merged({}, {**given, "models": listed})
    asked = {DEFAULT_MODEL: default}
    inherited = {key: default[key] for key in _INHERITED if key in default}
    for name, own in default.pop("models").items():
        if not isinstance(own, Mapping) or own.get("model") in (None, "auto"):
            raise ConfigError(f"models.{name}.model is required: a hub name or a folder")
        if "ingress" in own or (isinstance(own.get("limits"), Mapping) and "upload_mb" in own["limits"]):
            raise ConfigError(f"models.{name}: ingress and limits.upload_mb belong at the top level")
        asked[name] = merged(inherited, own)
    return asked
