"""Turns transcripts and errors into HTTP responses."""

import logging
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager

from fastapi import Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from deployments.api import bodies
from deployments.api.forms import Fields
from engines import subtitles
from engines.errors import (
    BusyError,
    EmptyCommitError,
    GaveUpError,
    InputError,
    OverloadedError,
    ServiceError,
    TooLargeError,
    UnavailableError,
    UnknownModelError,
)
from engines.options import Options
from engines.timing import StageTimes
from engines.transcript import Transcript

logger = logging.getLogger("ray.serve")

CLIENT_LEFT = 499

_MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}
_STATUS = {TooLargeError: 413, UnknownModelError: 404, OverloadedError: 429, UnavailableError: 503, GaveUpError: 500}
_CODES = {401: "invalid_api_key", 413: "too_large", 429: "rate_limit_exceeded", 503: "service_unavailable"}
_OWN_CODES = {
    UnknownModelError: "model_not_found",
    GaveUpError: "retries_exhausted",
    EmptyCommitError: "input_audio_buffer_commit_empty",
}


class Held(Response):
    """The response that a context gives, sent from inside it. So what the context holds outlasts a stream."""

    def __init__(self, context: AbstractAsyncContextManager[Response]) -> None:
        super().__init__()
        self._context = context

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._context as response:
            await response(scope, receive, send)


def server_timing(times: StageTimes) -> dict[str, str]:
    def metric(time: bodies.StageTime) -> str:
        return f"{time.stage};dur={time.ms:.1f}" + (f';desc="batch {time.batch}"' if time.batch else "")

    return {"Server-Timing": ", ".join(map(metric, bodies.timing(times)))}


def render(transcript: Transcript, fields: Fields, options: Options) -> str:
    match fields.response_format:
        case "json":
            usage = bodies.Usage(seconds=transcript.duration)
            return bodies.Transcription.of(transcript, "logprobs" in fields.include, usage=usage).dump()
        case "verbose_json":
            return bodies.VerboseTranscription.of(
                transcript, options, fields.wants_words, "subtitles" in fields.include
            ).dump()
        case "text":
            return f"{transcript.text}\n"
        case "srt":
            return subtitles.srt(transcript.segments)
        case "vtt":
            return subtitles.vtt(transcript.segments)


def whole(transcript: Transcript, fields: Fields, options: Options) -> Response:
    media_type = _MEDIA_TYPES.get(fields.response_format, "application/json")
    return Response(render(transcript, fields, options), 200, server_timing(transcript.times), media_type)


async def events(
    first: Transcript, rest: AsyncIterator[Transcript], fields: Fields, options: Options
) -> AsyncIterator[str]:
    """Server-sent events. Once they have begun, a failure can only be told by an event."""
    transcript, part = Transcript(), first
    try:
        while True:
            if delta := _delta(transcript, part, fields):
                yield f"data: {delta.dump()}\n\n"
            transcript.extend(part)
            part = await anext(rest)
    except StopAsyncIteration:
        yield f"data: {_done(transcript, fields, options).dump()}\n\n"
    except Exception as error:
        yield f"data: {_body(error)}\n\n"


def _delta(earlier: Transcript, part: Transcript, fields: Fields) -> bodies.Body | None:
    if fields.response_format == "verbose_json":  # Even without text, it tells of progress.
        return bodies.VerboseDelta.after(earlier, part, fields.wants_words)
    return bodies.TextDelta.of(part, "logprobs" in fields.include, not earlier.segments) if part.segments else None


def _done(transcript: Transcript, fields: Fields, options: Options) -> bodies.Body:
    if fields.response_format == "verbose_json":
        with_subtitles, timing = "subtitles" in fields.include, bodies.timing(transcript.times)
        return bodies.VerboseDone.of(transcript, options, fields.wants_words, with_subtitles, timing=timing)
    return bodies.TextDone.of(transcript, "logprobs" in fields.include)


def failure(error: Exception) -> Response:
    headers = server_timing(StageTimes()) | dict(getattr(error, "headers", None) or {})
    if isinstance(error, BusyError):
        headers["Retry-After"] = str(error.retry_after)
    elif isinstance(error, GaveUpError):
        headers["x-should-retry"] = "false"  # OpenAI's clients would send it again.
    return Response(_body(error), status_of(error), headers, "application/json")


def status_of(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    if isinstance(error, ClientDisconnect):
        return CLIENT_LEFT
    return _STATUS.get(type(error), 400 if isinstance(error, InputError) else 500)


def _body(error: Exception) -> str:
    return bodies.Error(error=problem_of(error)).model_dump_json()


def problem_of(error: Exception) -> bodies.Problem:
    status, param = status_of(error), error.param if isinstance(error, InputError) else None
    if isinstance(error, InputError | ServiceError):
        message = str(error)
    elif isinstance(error, ClientDisconnect):
        message = "The client left."
    elif isinstance(error, HTTPException):
        message = error.detail
    else:
        logger.error("A request failed", exc_info=error)
        message = "The server failed to transcribe the recording. Its log has the cause, under the X-Request-ID."
    return bodies.Problem(
        message=message,
        type="server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error",
        param=param,
        code=_OWN_CODES.get(type(error)) or _CODES.get(status),
    )
