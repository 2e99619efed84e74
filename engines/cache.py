"""Built engines on disk. Replicas that share the folder build each engine once."""

import hashlib
import json
import logging
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

logger = logging.getLogger("ray.serve")

_MANIFEST = "manifest.json"


def digest(paths: Iterable[Path]) -> str:
    total = hashlib.sha256()
    for path in sorted(paths):
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()


def platform(library: str) -> dict[str, str]:
    """What an engine, and the timing of its kernels, is tied to. `library` is a name and version."""
    return {"library": library, "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "none"}


class EngineCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.expanduser()
        self._folder.mkdir(parents=True, exist_ok=True)

    def get(self, kind: str, key: Mapping[str, Any], build: Callable[[Path], None]) -> Path:
        """The folder that `build` filled for this key. It is built now if it is missing or damaged."""
        key = {**key, "rayscribe": version("rayscribe")}
        entry = self._path(kind, key)
        with FileLock(f"{entry}.lock"):
            if _is_whole(entry):
                return entry
            logger.info("Building the %s engine in %s. This can take minutes.", kind, entry)
            start, draft = time.monotonic(), entry.with_suffix(".draft")
            for leftover in (entry, draft):
                shutil.rmtree(leftover, ignore_errors=True)
            draft.mkdir()
            build(draft)
            (draft / _MANIFEST).write_text(json.dumps({"key": key, "digest": _contents(draft)}, indent=2))
            draft.rename(entry)
            logger.info("Built the %s engine in %.0f s.", kind, time.monotonic() - start)
        return entry

    @contextmanager
    def timings(self, key: Mapping[str, Any]) -> Iterator[tuple[Path, Path]]:
        """The timing cache to read, which may not exist, and the file to write the next one to."""
        path = self._path("timings", key)
        draft = path.with_suffix(".draft")
        with FileLock(f"{path}.lock"):
            draft.unlink(missing_ok=True)
            try:
                yield path, draft
            except Exception:
                path.unlink(missing_ok=True)  # It may be why the build failed.
                raise
            with suppress(FileNotFoundError):
                draft.replace(path)

    def _path(self, kind: str, key: Mapping[str, Any]) -> Path:
        return self._folder / f"{kind}-{hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:16]}"


def _contents(entry: Path) -> str:
    return digest(path for path in entry.iterdir() if path.name != _MANIFEST)


def _is_whole(entry: Path) -> bool:
    try:
        return json.loads((entry / _MANIFEST).read_bytes())["digest"] == _contents(entry)
    except (OSError, ValueError, KeyError, TypeError):
        return False
