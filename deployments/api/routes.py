"""The routes, and their OpenAPI description."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import AbstractContextManager, aclosing, asynccontextmanager
from importlib.metadata import version
from typing import Any, Protocol

from fastapi import APIRouter, Depends, FastAPI, Request, Response, WebSocket
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from deployments import page
from deployments.api import bodies, reference, responses
from deployments.api.forms import AudioForm
from deployments.api.guard import Guard
from deployments.api.outcome import Outcome
from deployments.api.realtime import Connection
from deployments.api.uploads import Grow, declared_size, received
from engines.abilities import Abilities
from engines.audio.container import Upload
from engines.errors import InputError, ServiceError, UnavailableError, UnknownModelError
from engines.live.detector import Detector
from engines.live.turn import Transcriber
from engines.options import Options, Task
from engines.settings import Settings
from engines.transcript import Transcript


class Service(Protocol):
    """Serve cancels a request's task when its client leaves, and so whichever of these is being awaited."""

    @property
    def models(self) -> Mapping[str, Abilities]:
        """By each name that a request may use."""

    def admit(self, nbytes: int) -> AbstractContextManager[Grow]:
        """A request's place, from before its body is read until its response has been sent. Raises if there is none."""

    async def transcribe(self, model: str, upload: Upload, options: Options) -> Transcript: ...

    def stream(self, model: str, upload: Upload, options: Options) -> AsyncGenerator[Transcript, None]: ...

    def admit_stream(self) -> AbstractContextManager[None]:
        """A live session's place. Raises if there is none."""

    def transcriber(self, model: str) -> Transcriber: ...

    async def starting(self) -> list[str]:
        """The deployments that cannot take work yet."""


def create_api(service: Service, settings: Settings, api_key: str | None) -> FastAPI:
    async def refuse(_: Request, error: Exception) -> Response:
        return responses.failure(error)

    api = FastAPI(
        title="Rayscribe",
        version=version("rayscribe"),
        description="Speech to text, with the OpenAI audio API.",
        exception_handlers=dict.fromkeys(
            (InputError, ServiceError, ClientDisconnect, HTTPException, Exception), refuse
        ),
        docs_url=None,
        redoc_url=None,
    )
    api.add_api_route("/docs", reference.page, include_in_schema=False)
    for path, file in page.FILES.items():
        api.add_route(path, file.get, include_in_schema=False)
    if api_key:
        api.add_middleware(Guard, key=api_key)
    # The dependency checks nothing. It puts the key in the description, which gives /docs its Authorize button.
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(HTTPBearer(auto_error=False))] if api_key else [])
    most_mb, detector = settings.limits.upload_mb, Detector()

    def find_model(name: str) -> Abilities:
        if name not in service.models:
            served = " or ".join(map(repr, service.models))
            raise UnknownModelError(f"The model {name!r:.80} is not served. Use {served}.", "model")
        return service.models[name]

    @asynccontextmanager
    async def answer(request: Request, task: Task) -> AsyncIterator[Response]:
        outcome = Outcome(request.headers.get("x-request-id", ""))
        with outcome, service.admit(declared_size(request, most_mb)) as grow:
            async with received(request, most_mb, grow) as (form, upload):
                abilities, options = find_model(form.model), form.options(task)
                outcome.begin(abilities.model)
                abilities.check(options)  # Here, so that a model that is scaled to zero stays so.
                if not form.stream:
                    outcome.finish(transcript := await service.transcribe(form.model, upload, options))
                    yield responses.whole(transcript, form, options)
                    return
                async with aclosing(service.stream(form.model, upload, options)) as stream:
                    parts = outcome.follow(stream)
                    first = await anext(parts)  # Bad input still gets its status code.
                    events = responses.events(first, parts, form, options)
                    yield StreamingResponse(events, 200, responses.server_timing(first.times), "text/event-stream")

    @v1.post("/audio/transcriptions", **_audio_documentation())
    async def transcribe(request: Request) -> Response:
        """Transcribe a recording in the language that is spoken."""
        return responses.Held(answer(request, "transcribe"))

    @v1.post("/audio/translations", **_audio_documentation())
    async def translate(request: Request) -> Response:
        """Translate a recording into English."""
        return responses.Held(answer(request, "translate"))

    def choose(model: str, options: Options) -> Transcriber:
        find_model(model).check(options)
        return service.transcriber(model)

    @api.websocket("/v1/realtime")
    async def realtime(socket: WebSocket) -> None:
        await Connection(socket, choose).run(service.admit_stream(), detector)

    @v1.get("/models")
    async def list_models() -> bodies.Models:
        return bodies.Models(data=[bodies.Model.of(*each) for each in service.models.items()])

    @v1.get("/models/{name:path}", responses={404: {"model": bodies.Error}})
    async def get_model(name: str) -> bodies.Model:
        return bodies.Model.of(name, find_model(name))

    @api.get("/health")
    async def health() -> dict[str, str]:
        """Whether the Ingress is alive."""
        return {"status": "ok"}

    @api.get("/ready", responses={503: {"model": bodies.Error}})
    async def ready() -> dict[str, str]:
        """Whether every deployment that may not scale to zero has a replica that is warmed up."""
        if starting := await service.starting():
            raise UnavailableError(f"Waiting for {', '.join(starting)}.")
        return {"status": "ready"}

    api.include_router(v1)
    return api


def _audio_documentation() -> dict[str, Any]:
    """The form is read by hand, so that the key and the size are checked before the body."""
    form = AudioForm.model_json_schema()
    form["properties"]["chunking_strategy"]["anyOf"][1] = form.pop("$defs")["ServerVad"]
    text = {"schema": {"type": "string"}}
    errors = {
        400: "Bad input.",
        401: "A missing or wrong key.",
        404: "An unknown model.",
        408: "The upload stalled.",
        413: "Over a limit.",
        429: "The queue is full. See Retry-After.",
        500: "A fault in the server. Its log has the cause, under X-Request-ID.",
        503: "A deployment has no replica. See Retry-After.",
    }
    return {
        "openapi_extra": {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": form}}}},
        "responses": {
            200: {
                "model": bodies.Transcription
                | bodies.VerboseTranscription
                | bodies.TextDelta
                | bodies.TextDone
                | bodies.VerboseDelta
                | bodies.VerboseDone,
                "description": "The transcript in `response_format`. With `stream`, Delta events, then one Done.",
                "content": {"text/plain": text, "text/vtt": text, "text/event-stream": text},
                "headers": {
                    "Server-Timing": text | {"description": "Milliseconds queued and in each stage."},
                    "X-Request-ID": text | {"description": "The request's id in the server's logs."},
                },
            },
            **{status: {"model": bodies.Error, "description": meaning} for status, meaning in errors.items()},
        },
    }
