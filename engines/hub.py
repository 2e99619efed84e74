"""Finding a model's files, in a folder or on the Hugging Face hub."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download
from safetensors import SafetensorError, safe_open
from tqdm.asyncio import tqdm

from engines.errors import ConfigError

constants.HF_HUB_DISABLE_TELEMETRY = True
# httpcore2 2.19 crashes on a timeout of over 24 days, which is how an environment asks for none.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)

_LAYOUT: dict[str, Any] = {"prefix": "Downloading the model", "bar_format": None, "ncols": 100}


class _LineBar(tqdm):
    """A progress bar that prints a line per update, since Ray forwards a worker's output by lines."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("name", None)
        kwargs.update(mininterval=1, leave=False)
        super().__init__(*args, **kwargs)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None and self.unit == "B" and self.n and self.total:
            print(self.format_meter(**{**self.format_dict, **_LAYOUT}), file=sys.stderr, flush=True)


def fetch(model: str, patterns: Sequence[str]) -> Path:
    """The folder that holds `model`. Files that match `patterns` are downloaded if need be."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    try:
        return Path(snapshot_download(model, allow_patterns=list(patterns), tqdm_class=_LineBar))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ConfigError(f"model: '{model}' is no folder, and could not be downloaded: {reason}") from None


def read_json(path: Path) -> Any:
    """The file's content, or an empty mapping if the model lacks the file."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ConfigError(f"model: {path} is not valid JSON: {error}") from None


def check_safetensors(path: Path) -> None:
    try:
        safe_open(path, "pt")
    except SafetensorError as error:
        raise ConfigError(f"model: {path} is damaged, or was not downloaded whole: {error}") from None
