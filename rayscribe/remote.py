"""Calls a server, and waits while it is busy or restarting."""

import asyncio
import io
import json
import math
import random
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import openai

from engines.errors import InputError, ServiceError
from engines.options import Task
from rayscribe.targets import Body, Connection, Reached, Recording, ServerError, api_key, api_url

_MOST_SENDS = 5
"""A recording whose connection breaks this often may be what breaks it."""
_NOTICE_SECONDS = 60
_STATUS_OF_CODE = {"rate_limit_exceeded": 429, "service_unavailable": 503, "too_large": 413}


class _BusyError(ServerError):
    """A server that is full is making progress. One that is down may stay so."""

    def __init__(self, message: str, retry_after: float = 1, is_down: bool = True) -> None:
        super().__init__(message)
        self.retry_after, self.is_down = retry_after, is_down


class _GoneError(ServerError):
    """Nothing answered, or only a proxy did."""


@asynccontextmanager
async def connect(url: str, model: str, wait: float) -> AsyncIterator[Connection]:
    try:
        _ = urlsplit(api_url(url)).port
    except ValueError as error:
        raise ServerError(f"{url} is not a URL that can be used: {error}") from None
    timeout = openai.Timeout(None, connect=10)
    async with openai.AsyncOpenAI(base_url=api_url(url), api_key=api_key(), timeout=timeout, max_retries=0) as client:
        server = _Server(client, url, model, wait)
        described = await server.patiently(server.describe)  # A wrong address, key or model fails here, once.
        if not isinstance(described, openai.types.Model):
            raise ServerError(f"{url} answers, but not with the audio API.")
        yield Connection(server.ask, getattr(described, "root", model), getattr(described, "options", ["language"]))


class _Server:
    def __init__(self, client: openai.AsyncOpenAI, url: str, model: str, wait: float) -> None:
        self._client, self._url, self._model, self._wait = client, url, model, wait
        self._noticed_at = -math.inf

    async def ask(self, recording: Recording, fields: Mapping[str, Any], task: Task, reached: Reached) -> Body:
        for _ in range(_MOST_SENDS):
            try:
                return await self.patiently(lambda: self._send(recording, fields, task, reached))
            except _GoneError as error:
                cause = error
                await self.patiently(self._check_return)
        raise ServiceError(f"It was sent {_MOST_SENDS} times. {cause}")

    async def patiently[Result](self, call: Callable[[], Awaitable[Result]]) -> Result:
        give_up_at = math.inf
        while True:
            try:
                return await call()
            except _BusyError as error:
                now = time.monotonic()
                give_up_at = min(give_up_at, now + self._wait) if error.is_down else math.inf
                if now >= give_up_at:
                    raise ServerError(f"Gave up after {self._wait:g} s (--wait). {error}") from None
                if now > self._noticed_at + _NOTICE_SECONDS:
                    self._noticed_at = now
                    print(f"Waiting for the server. {error}", file=sys.stderr)
                # Or all that were refused together would come back together.
                await asyncio.sleep(min(error.retry_after * random.uniform(1, 1.5), give_up_at - now))

    async def describe(self) -> object:
        with self._sorted_errors():
            return await self._client.models.retrieve(self._model, timeout=openai.Timeout(60, connect=10))

    async def _check_return(self) -> None:
        """Far cheaper than sending the recording to find out."""
        try:
            await self.describe()
        except _GoneError as error:
            raise _BusyError(str(error)) from None

    async def _send(self, recording: Recording, fields: Mapping[str, Any], task: Task, reached: Reached) -> Body:
        endpoint = self._client.audio.translations if task == "translate" else self._client.audio.transcriptions
        streams = fields.get("response_format") == "verbose_json"  # Only its events tell how far they are.
        # The server needs only the extension, and a header cannot carry every name.
        extension = "" if isinstance(recording, bytes) or not recording.suffix.isascii() else recording.suffix
        file = io.BytesIO(recording) if isinstance(recording, bytes) else recording.open("rb")
        with file, self._sorted_errors():
            async with endpoint.with_streaming_response.create(
                file=(f"audio{extension}", file), model=self._model, extra_body={**fields, "stream": streams}
            ) as response:
                async for line in self._until_broken(response.iter_lines() if streams else _whole(response)):
                    if line and (body := _final(json.loads(line.removeprefix("data: ")), reached)):
                        return body
        raise _GoneError(f"The answer from {self._url} broke off.")

    @staticmethod
    async def _until_broken(lines: AsyncIterator[str]) -> AsyncIterator[str]:
        with suppress(Exception):  # OpenAI's client passes on the errors of whichever HTTP library it has.
            async for line in lines:
                yield line

    @contextmanager
    def _sorted_errors(self) -> Iterator[None]:
        try:
            yield
        except openai.APIConnectionError as error:
            raise _GoneError(f"No answer from {self._url}: {str(error.__cause__ or '') or error}") from None
        except openai.APIStatusError as error:
            status, retry_after = error.status_code, error.response.headers.get("retry-after", "")
            if not isinstance(problem := error.body, dict) or "message" not in problem:
                problem = {"message": f"{self._url} answered {status} {error.response.reason_phrase}."}
                if status in (404, 502, 504):  # Serve's proxy has no routes while the application starts.
                    raise _GoneError(problem["message"]) from None
            raise _refusal(status, problem, int(retry_after) if retry_after.isdecimal() else 1) from None


async def _whole(response: Any) -> AsyncIterator[str]:
    yield await response.text()


def _final(event: Body, reached: Reached) -> Body | None:
    """The response's body, unless more events are to come."""
    if problem := event.get("error"):
        raise _refusal(_STATUS_OF_CODE.get(problem["code"], 500), problem, 1)
    if "delta" in event:
        reached(event["until"])
        return None
    return {key: value for key, value in event.items() if key not in ("type", "timing")}


def _refusal(status: int, problem: Body, retry_after: int) -> Exception:
    message = problem["message"]
    if status in (429, 503):
        return _BusyError(message, max(retry_after, 0.1), is_down=status == 503)
    if status == 413 or problem.get("param") == "file":
        return InputError(message, "file")
    if status == 408 or status >= 500:
        return ServiceError(message)
    return ServerError(f"{message} Set RAYSCRIBE_API_KEY to it." if status == 401 else message)
