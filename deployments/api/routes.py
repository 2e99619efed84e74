"""The routes, and their OpenAPI description."""

import secrets
from collections.abc import AsyncGenerator
from importlib.metadata import version
from typing import Annotated, Any, Protocol

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.exceptions import HTTPException

from deployments.api import bodies, responses
from deployments.api.forms import AudioForm
from deployments.api.uploads import received
from engines.audio.container import Upload
from engines.errors import InputError, UnknownModelError
from engines.options import Options, Task
from engines.settings import Settings
from engines.transcript import Transcript

DEFAULT_MODEL = "whisper-1"


class Service(Protocol):
    async def transcribe(self, upload: Upload, options: Options) -> Transcript: ...

    def stream(self, upload: Upload, options: Options) -> AsyncGenerator[Transcript, None]: ...

    async def starting(self) -> list[str]:
        """The deployments that cannot take work yet."""


def create_api(service: Service, settings: Settings, api_key: str | None) -> FastAPI:
    async def authorize(
        bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    ) -> None:
        if not (bearer and api_key and secrets.compare_digest(bearer.credentials.encode(), api_key.encode())):
            raise HTTPException(401, "Send the server's API key as a bearer token.", {"WWW-Authenticate": "Bearer"})

    async def refuse(_: Request, error: Exception) -> Response:
        return responses.failure(error)

    api = FastAPI(
        title="Rayscribe",
        version=version("rayscribe"),
        description="Speech to text, with the OpenAI audio API.",
        exception_handlers={InputError: refuse, HTTPException: refuse, Exception: refuse},
        redoc_url=None,
    )
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(authorize)] if api_key else [])
    models = [bodies.Model(id=settings.model), bodies.Model(id=DEFAULT_MODEL)]

    def find_model(name: str) -> bodies.Model:
        for model in models:
            if model.id == name:
                return model
        raise UnknownModelError(
            f"The model {name!r:.80} is not served. Use '{settings.model}' or '{DEFAULT_MODEL}'.", "model"
        )

    async def answer(request: Request, task: Task) -> Response:
        async with received(request, settings.limits.upload_mb) as (form, upload):
            find_model(form.model)
            options = form.options(task)
            if not form.stream:
                return responses.whole(await service.transcribe(upload, options), form, options)
            parts = service.stream(upload, options)
            first = await anext(parts)  # Bad input still gets its status code.
        events = responses.events(first, parts, bool(form.include))
        return StreamingResponse(events, media_type="text/event-stream", headers=responses.server_timing(first.times))

    @v1.post("/audio/transcriptions", **_audio_documentation())
    async def transcribe(request: Request) -> Response:
        """Transcribe a recording in the language that is spoken."""
        return await answer(request, "transcribe")

    @v1.post("/audio/translations", **_audio_documentation())
    async def translate(request: Request) -> Response:
        """Translate a recording into English."""
        return await answer(request, "translate")

    @v1.get("/models")
    async def list_models() -> bodies.Models:
        return bodies.Models(data=models)

    @v1.get("/models/{name:path}", responses={404: {"model": bodies.Error}})
    async def get_model(name: str) -> bodies.Model:
        return find_model(name)

    @api.get("/health")
    async def health() -> dict[str, str]:
        """Whether the Ingress is alive."""
        return {"status": "ok"}

    @api.get("/ready", responses={503: {"model": bodies.Error}})
    async def ready() -> dict[str, str]:
        """Whether every deployment has a replica that is warmed up."""
        if starting := await service.starting():
            raise HTTPException(503, f"Waiting for {', '.join(starting)}.")
        return {"status": "ready"}

    api.include_router(v1)
    return api


def _audio_documentation() -> dict[str, Any]:
    """The form is read by hand, so that the key and the size are checked before the body."""
    form = AudioForm.model_json_schema()
    form["properties"]["chunking_strategy"]["anyOf"][1] = form.pop("$defs")["ServerVad"]
    text = {"schema": {"type": "string"}}
    errors = {400: "Bad input.", 401: "A missing or wrong key.", 404: "An unknown model.", 413: "Over a limit."}
    return {
        "openapi_extra": {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": form}}}},
        "responses": {
            200: {
                "model": bodies.Transcription | bodies.VerboseTranscription | bodies.TextDelta | bodies.TextDone,
                "description": "The transcript in `response_format`. With `stream`, TextDelta events, then TextDone.",
                "content": {"text/plain": text, "text/vtt": text, "text/event-stream": text},
                "headers": {"Server-Timing": text | {"description": "Milliseconds queued and in each stage."}},
            },
            **{status: {"model": bodies.Error, "description": meaning} for status, meaning in errors.items()},
        },
    }
