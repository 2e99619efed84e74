"""Reads Rayscribe's settings out of a Serve config file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from engines.embedded import local_lineup, local_settings
from engines.errors import ConfigError
from engines.lineup import Lineup
from engines.settings import Settings

BUILDER = "deployments.app:build"


def read_config(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            config = yaml.safe_load(file)
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    if not isinstance(config, dict):
        raise ConfigError(f"{path}: not a Serve config, which is a mapping with the key 'applications'")
    return config


def chosen_settings(config: Path | None, model: str | None = None) -> Settings:
    """A command's settings. A `model` that the config does not serve takes the place of its default."""
    given = {} if model is None else {"model": model}
    if not config:
        return local_settings(given)
    lineup = read_lineup(config)
    if model in lineup.names:
        return lineup.models[lineup.names[model]]
    return read_lineup(config, given).default


def read_lineup(path: Path, overrides: Mapping[str, Any] | None = None) -> Lineup:
    """The settings of the file's Rayscribe application, as they come out on this machine."""
    for application in read_config(path).get("applications") or []:
        if isinstance(application, dict) and application.get("import_path") == BUILDER:
            try:
                return local_lineup({**(application.get("args") or {}), **(overrides or {})})
            except (ConfigError, TypeError) as error:
                raise ConfigError(f"{path}: {error}") from None
    raise ConfigError(f"{path}: no entry under 'applications' has import_path {BUILDER}")
