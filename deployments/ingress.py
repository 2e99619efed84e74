"""The Ingress deployment: serves the API, and passes recordings to Features."""

import asyncio
import os
from collections.abc import AsyncGenerator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.types import Receive, Scope, Send

from deployments.api.routes import create_api
from deployments.api.uploads import Grow
from deployments.hops import Hop
from deployments.names import STAGES, deployment_name
from engines.abilities import Abilities
from engines.audio.container import Upload
from engines.errors import InputError
from engines.lineup import Lineup
from engines.options import Options
from engines.transcript import Transcript

Reply = TypeVar("Reply")


async def _forward(scope: Scope, receive: Receive, send: Send) -> None:
    """The API depends on the settings, which Serve gives only to the replica."""
    replica: Any = serve.get_replica_context().servable_object
    await replica.api(scope, receive, send)


@serve.ingress(lambda: Starlette(routes=[Mount("", _forward)]))
class Ingress:
    def __init__(
        self, lineup: Lineup, abilities: Mapping[str, Abilities], features: Mapping[str, DeploymentHandle]
    ) -> None:
        self._lineup, self._names = lineup, lineup.names
        self._transcribe = {model: Hop(handle, method_name="transcribe") for model, handle in features.items()}
        self._stream = {model: Hop(handle, method_name="stream", stream=True) for model, handle in features.items()}
        self.models = {name: abilities[model] for name, model in self._names.items()}
        self.api = create_api(self, lineup.default, os.environ.get("RAYSCRIBE_API_KEY"))

    def admit(self, nbytes: int) -> AbstractContextManager[Grow]:
        return nullcontext(lambda _: None)

    async def transcribe(self, model: str, upload: Upload, options: Options) -> Transcript:
        return _checked(await self._transcribe[self._names[model]].remote(upload.data.nbytes, upload, options))

    async def stream(self, model: str, upload: Upload, options: Options) -> AsyncGenerator[Transcript, None]:
        parts = self._stream[self._names[model]].remote(upload.data.nbytes, upload, options)
        try:
            async for part in parts:
                yield _checked(part)
        finally:
            parts.cancel()

    async def starting(self) -> list[str]:
        """The deployments that should have a replica and have none that is warmed up."""
        status = await asyncio.to_thread(serve.status)
        deployments = status.applications[serve.get_replica_context().app_name].deployments
        needed = [
            deployment_name(stage, model)
            for model, settings in self._lineup.models.items()
            for stage in STAGES
            if getattr(settings, stage.lower()).min_replicas
        ]
        return [name for name in needed if name not in deployments or "RUNNING" not in deployments[name].replica_states]


def _checked(reply: Reply | InputError) -> Reply:
    if isinstance(reply, InputError):
        raise reply
    return reply
