"""Where a command's recordings go: to a server, or to the model in this process. Both answer alike."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines.errors import ConfigError
from engines.options import Task

Recording = Path | bytes
Ask = Callable[[Recording, Mapping[str, Any], Task], Awaitable[str]]
"""From a recording and the API's fields to the API's response body."""


class ServerError(Exception):
    """A server could not be reached, or refused a request."""


@dataclass(frozen=True)
class Target:
    url: str | None
    model: str | None
    config: Path | None


@dataclass(frozen=True)
class Connection:
    ask: Ask
    options: Callable[[], Awaitable[Sequence[str]]]
    """Which the model takes of the fields that not every model does."""


def api_url(url: str) -> str:
    return ("" if "://" in url else "http://") + url.rstrip("/").removesuffix("/v1") + "/v1"


def api_key() -> str:
    return os.environ.get("RAYSCRIBE_API_KEY") or "none"


def open_target(target: Target) -> AbstractAsyncContextManager[Connection]:
    if target.url and target.config:
        raise ConfigError("--config sets up a model that runs here, so it cannot go with --url.")
    return _server(target.url, target.model) if target.url else _embedded(target.model, target.config)


@contextmanager
def _as_server_errors(url: str) -> Iterator[None]:
    import openai

    try:
        yield
    except openai.APIConnectionError as error:
        raise ServerError(f"No answer from {url}: {error.__cause__ or error}") from None
    except openai.APIStatusError as error:
        raise ServerError(
            error.body["message"] if isinstance(error.body, dict) and "message" in error.body else error.message
        ) from None


@asynccontextmanager
async def _server(url: str, model: str | None) -> AsyncIterator[Connection]:
    import openai

    async def ask(recording: Recording, fields: Mapping[str, Any], task: Task) -> str:
        endpoint = client.audio.translations if task == "translate" else client.audio.transcriptions
        with _as_server_errors(url):
            response = await endpoint.with_raw_response.create(
                file=recording, model=model or "whisper-1", extra_body=fields
            )
        return response.text

    async def options() -> Sequence[str]:
        with _as_server_errors(url):
            return getattr(await client.models.retrieve(model or "whisper-1"), "options", ["language"])

    timeout = openai.Timeout(None, connect=10)
    async with openai.AsyncOpenAI(base_url=api_url(url), api_key=api_key(), timeout=timeout) as client:
        yield Connection(ask, options)


@asynccontextmanager
async def _embedded(model: str | None, config: Path | None) -> AsyncIterator[Connection]:
    import numpy as np

    from deployments.api.forms import Fields
    from deployments.api.responses import render
    from deployments.config import chosen_settings
    from engines.audio.container import Upload
    from engines.embedded import Embedded

    async def ask(recording: Recording, fields: Mapping[str, Any], task: Task) -> str:
        checked = Fields.checked(fields)
        options = checked.options(task)
        data, name = (recording, "") if isinstance(recording, bytes) else (recording.read_bytes(), recording.name)
        return render(await pipeline.transcribe(Upload(np.frombuffer(data, np.uint8), name), options), checked, options)

    async def options() -> Sequence[str]:
        return pipeline.abilities.options

    with Embedded(chosen_settings(config, model=model)) as pipeline:
        yield Connection(ask, options)
