"""Where a command's recordings go: to a server, or to the model in this process. Both answer alike."""

import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines.errors import ConfigError
from engines.options import Task

type Recording = Path | bytes
type Body = dict[str, Any]
type Reached = Callable[[float], None]
"""Is told how many seconds of a recording have been transcribed."""
type Ask = Callable[[Recording, Mapping[str, Any], Task, Reached], Awaitable[Body]]
"""From a recording and the API's fields to the API's `json` or `verbose_json`."""


class ServerError(Exception):
    """A server could not be reached, or refused a request."""


@dataclass(frozen=True)
class Target:
    url: str | None
    model: str | None
    config: Path | None
    wait: float
    """Seconds that a server may stay down, once it has answered."""


@dataclass(frozen=True)
class Connection:
    ask: Ask
    checkpoint: str
    options: Sequence[str]
    """Which the model takes of the fields that not every model does."""


def api_url(url: str) -> str:
    return ("" if "://" in url else "http://") + url.rstrip("/").removesuffix("/v1") + "/v1"


def api_key() -> str:
    return os.environ.get("RAYSCRIBE_API_KEY", "").strip() or "none"


def open_target(target: Target) -> AbstractAsyncContextManager[Connection]:
    if not target.url:
        return _embedded(target.model, target.config)
    if target.config:
        raise ConfigError("--config sets up a model that runs here, so it cannot go with --url.")
    from rayscribe.remote import connect

    return connect(target.url, target.model or "whisper-1", target.wait)


@asynccontextmanager
async def _embedded(model: str | None, config: Path | None) -> AsyncIterator[Connection]:
    from deployments.api.forms import Fields
    from deployments.api.responses import render
    from deployments.config import chosen_settings
    from engines.embedded import Embedded
    from engines.transcript import Transcript
    from rayscribe.media import as_upload

    async def ask(recording: Recording, fields: Mapping[str, Any], task: Task, reached: Reached) -> Body:
        checked, whole = Fields.checked(fields), Transcript()
        options = checked.options(task)
        async with aclosing(pipeline.stream(as_upload(recording), options)) as parts:
            async for part in parts:
                whole.extend(part)
                reached(part.duration)
        return json.loads(render(whole, checked, options))

    with Embedded(chosen_settings(config, model=model)) as pipeline:
        yield Connection(ask, pipeline.abilities.model, pipeline.abilities.options)
