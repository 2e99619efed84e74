"""The Ingress deployment: serves the API, and passes recordings to Features."""

import asyncio
import os
from collections.abc import AsyncGenerator
from typing import Any, TypeVar

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.types import Receive, Scope, Send

from deployments.api.routes import create_api
from deployments.hops import Hop
from engines.audio.container import Upload
from engines.errors import InputError
from engines.options import Options
from engines.settings import Settings
from engines.transcript import Transcript

Reply = TypeVar("Reply")


async def _forward(scope: Scope, receive: Receive, send: Send) -> None:
    """The API depends on the settings, which Serve gives only to the replica."""
    replica: Any = serve.get_replica_context().servable_object
    await replica.api(scope, receive, send)


@serve.ingress(lambda: Starlette(routes=[Mount("", _forward)]))
class Ingress:
    def __init__(self, settings: Settings, features: DeploymentHandle) -> None:
        self._settings = settings
        self._transcribe = Hop(features, method_name="transcribe")
        self._stream = Hop(features, method_name="stream", stream=True)
        self.api = create_api(self, settings, os.environ.get("RAYSCRIBE_API_KEY"))

    async def transcribe(self, upload: Upload, options: Options) -> Transcript:
        return _checked(await self._transcribe.remote(upload.data.nbytes, upload, options))

    async def stream(self, upload: Upload, options: Options) -> AsyncGenerator[Transcript, None]:
        parts = self._stream.remote(upload.data.nbytes, upload, options)
        try:
            async for part in parts:
                yield _checked(part)
        finally:
            parts.cancel()

    async def starting(self) -> list[str]:
        """The deployments that should have a replica and have none that is warmed up."""
        status = await asyncio.to_thread(serve.status)
        application = status.applications[serve.get_replica_context().app_name]
        return [
            name
            for name, deployment in application.deployments.items()
            if getattr(self._settings, name.lower()).min_replicas and "RUNNING" not in deployment.replica_states
        ]


def _checked(reply: Reply | InputError) -> Reply:
    if isinstance(reply, InputError):
        raise reply
    return reply
