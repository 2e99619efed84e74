"""Reads Rayscribe's settings out of a Serve config file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from engines.embedded import local_settings
from engines.errors import ConfigError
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


def chosen_settings(config: Path | None, **overrides: Any) -> Settings:
    """A command's settings: the config file's or the defaults, under the options that were given."""
    given = {key: value for key, value in overrides.items() if value is not None}
    return read_settings(config, given) if config else local_settings(given)


def read_settings(path: Path, overrides: Mapping[str, Any] | None = None) -> Settings:
    """The settings of the file's Rayscribe application, as they come out on this machine."""
    for application in read_config(path).get("applications") or []:
        if isinstance(application, dict) and application.get("import_path") == BUILDER:
            try:
                return local_settings({**(application.get("args") or {}), **(overrides or {})})
            except (ConfigError, TypeError) as error:
                raise ConfigError(f"{path}: {error}") from None
    raise ConfigError(f"{path}: no entry under 'applications' has import_path {BUILDER}")
