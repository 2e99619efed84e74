"""Reading a model in FunASR's layout. No file can run code."""

import re
from functools import cached_property
from pathlib import Path
from zipfile import is_zipfile

import numpy as np
import torch
from torch import Tensor, nn

from engines.cache import digest
from engines.errors import ConfigError
from engines.hub import fetch, read_json
from engines.paraformer.config import read_config

_FILES = ("config.yaml", "model.pt", "am.mvn", "tokens.json", "tokens.txt")
_ONLY_FOR_TRAINING = "decoder.embed."


class Checkpoint:
    def __init__(self, model: str) -> None:
        self._model = model
        # First, so that the weights of another kind of model are never downloaded.
        self.config = read_config(fetch(model, ["config.yaml"]) / "config.yaml")
        self._folder = fetch(model, _FILES)
        self.pieces = _read_pieces(self._file("tokens.json", "tokens.txt"))
        self.cmvn = _read_cmvn(self._file("am.mvn"), self.config.frontend_conf.columns)

    @cached_property
    def digest(self) -> str:
        return digest([self._file("model.pt"), self._file("config.yaml")])

    def weights(self, **parts: nn.Module) -> dict[str, dict[str, Tensor]]:
        """The weights for each module, which is named as in the file. They must be just those that it has."""
        path = self._file("model.pt")
        tensors, weights = _read_tensors(path), {}
        for part, module in parts.items():
            found = {name: tensor for name, tensor in tensors.items() if name.startswith(f"{part}.")}
            given = {name: tuple(tensor.shape) for name, tensor in found.items()}
            wanted = {name: tuple(tensor.shape) for name, tensor in module.state_dict(prefix=f"{part}.").items()}
            for name in wanted | given:
                if given.get(name) != wanted.get(name):
                    raise ConfigError(
                        f"model: {name} is {given.get(name, 'missing')} in {path}, but config.yaml and "
                        f"the {len(self.pieces)} tokens call for {wanted.get(name, 'none')}"
                    )
            weights[part] = {name.removeprefix(f"{part}."): tensor for name, tensor in found.items()}
        return weights

    def _file(self, *names: str) -> Path:
        for name in names:
            if (self._folder / name).is_file():
                return self._folder / name
        raise ConfigError(f"model: '{self._model}' has no {' or '.join(names)}")


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        saved = torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
    except Exception as error:  # A damaged pickle can raise anything.
        if code := re.search(r"GLOBAL (\S+)", str(error)):
            raise ConfigError(f"model: {path} is not safe to load: it holds more than weights ({code[1]})") from None
        if "not in the zipfile format" in str(error):
            raise ConfigError(
                f"model: {path} is damaged, or is from before torch 1.6 and must be saved again"
            ) from None
        raise ConfigError(f"model: {path} is damaged, or was not downloaded whole") from None
    for wrapper in ("state_dict", "model_state_dict", "model"):
        if isinstance(saved, dict):
            saved = saved.get(wrapper, saved)
    if not isinstance(saved, dict):
        raise ConfigError(f"model: {path} holds no state dict")
    tensors = {str(name).removeprefix("module."): value for name, value in saved.items() if isinstance(value, Tensor)}
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(_ONLY_FOR_TRAINING)}


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(f"model: {path} could not be read as UTF-8 text: {error}") from None


def _read_pieces(path: Path) -> list[str]:
    """A JSON list, or a token on each line, with or without its id."""
    if path.suffix == ".json":
        pieces = read_json(path)
    else:
        lines = _read_text(path).rstrip().split("\n")
        pieces = [line.rstrip().removesuffix(f" {id}") for id, line in enumerate(lines)]
    if not (isinstance(pieces, list) and pieces and all(isinstance(piece, str) and piece for piece in pieces)):
        raise ConfigError(f"model: {path} is not a list of tokens")
    return pieces


def _read_cmvn(path: Path, columns: int) -> np.ndarray:
    """What is added to each column, and what it is then multiplied by."""
    text, rows = _read_text(path), []
    for tag in ("<AddShift>", "<Rescale>"):
        found = re.search(rf"{tag}[^[]*\[([^]]*)]", text)
        try:
            row = np.array(found[1].split() if found else [], np.float32)
        except ValueError:
            row = np.empty(0, np.float32)
        if len(row) != columns or not np.isfinite(row).all():
            raise ConfigError(f"model: {path} needs {columns} numbers under {tag}, which is n_mels times lfr_m")
        rows.append(row)
    return np.stack(rows)
