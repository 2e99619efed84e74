"""The models of one service: the default, whose settings are at the top level, and those under `models`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil
from typing import Any, Self

from engines.errors import ConfigError
from engines.machine import Gpu
from engines.settings import Scaling, Settings, merged

DEFAULT_MODEL = "whisper-1"
_INHERITED = ("device", "engine_cache", "ingress", "limits", "logical_gpus")
_SERVICE_WIDE = ("ingress", "gpus_per_node", "upload_mb", "queued_mb", "streams")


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
    def _on_gpus(self) -> dict[tuple[str, str], tuple[float, Scaling]]:
        """By stage and model: what a replica reserves, and the deployment's settings."""
        return {
            (stage, model): (gpus, scaling)
            for stage in ("ingress", "features", "encoder", "decoder")
            for model, settings in self.models.items()
            if (gpus := settings.gpus_of(scaling := getattr(settings, stage)))
            and (stage != "ingress" or model == DEFAULT_MODEL)
        }

    @property
    def seats(self) -> dict[tuple[str, str], int]:
        """By stage and model, the replicas that each GPU has room for beside one of every other deployment.

        Empty if all replicas fit on one GPU, or not even one of each does.
        """
        deployments, seats = self._on_gpus, {}
        spare = 1 + 1e-6 - sum(gpus for gpus, _ in deployments.values())
        if spare < 0:
            return {}
        for key, (gpus, scaling) in deployments.items():
            seats[key] = min(scaling.max_replicas, 1 + int(spare / gpus))
            spare -= (seats[key] - 1) * gpus
        return seats if any(seats[key] < scaling.max_replicas for key, (_, scaling) in deployments.items()) else {}

    @property
    def least_gpus(self) -> float:
        if seats := self.seats:
            return max(ceil(scaling.min_replicas / seats[key]) for key, (_, scaling) in self._on_gpus.items())
        return round(sum(gpus * scaling.min_replicas for gpus, scaling in self._on_gpus.values()), 4)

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
        for key in (*own, *(own["limits"] if isinstance(own.get("limits"), Mapping) else ())):
            if key in _SERVICE_WIDE:
                raise ConfigError(f"models.{name}: {key} is the whole service's, and belongs at the top level")
        asked[name] = merged(inherited, own)
    return asked
