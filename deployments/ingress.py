"""The Ingress deployment: serves the API, and passes recordings to Features."""

import asyncio
import os
from collections.abc import AsyncGenerator, Mapping
from contextlib import AbstractContextManager, aclosing
from functools import partial
from typing import Any, Self

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.types import Receive, Scope, Send

from deployments import metrics
from deployments.admission import Admission
from deployments.api.routes import create_api
from deployments.api.uploads import Grow
from deployments.hops import Hop
from deployments.names import STAGES, deployment_name
from deployments.proxy import with_enclosed
from engines.abilities import Abilities
from engines.audio.container import Upload
from engines.audio.window import Window
from engines.lineup import Lineup
from engines.live.turn import Transcriber
from engines.options import Options
from engines.settings import Settings
from engines.transcript import Progress, Transcript

_WAKE_EVERY = 5


class _Model:
    def __init__(self, settings: Settings, abilities: Abilities, stages: Mapping[str, DeploymentHandle]) -> None:
        self.live = Transcriber(self._transcribe_window, abilities)
        self._window = Hop(stages["Features"], "features", settings, method_name="transcribe_window")
        self.whole = Hop(stages["Features"], "features", settings, method_name="transcribe")
        self.in_parts = Hop(stages["Features"], "features", settings, method_name="stream", stream=True)
        self._sleepers = [
            Hop(handle, stage.lower(), settings, method_name="wake")
            for stage, handle in stages.items()
            if stage != "Features"
        ]
        self._waking: asyncio.Future[Any] | None = None

    def woken(self) -> Self:
        """Stages that are scaled to zero then load side by side, not each when the one before it is ready."""
        if self._sleepers and (not self._waking or self._waking.done()):
            calls = (sleeper.call(0) for sleeper in self._sleepers)
            self._waking = asyncio.gather(asyncio.sleep(_WAKE_EVERY), *calls, return_exceptions=True)
        return self

    async def _transcribe_window(self, window: Window, *arguments: Any) -> Transcript:
        return await self.woken()._window.call(window.samples.nbytes, window, *arguments)


async def _forward(scope: Scope, receive: Receive, send: Send) -> None:
    """The API depends on the settings, which Serve gives only to the replica."""
    replica: Any = serve.get_replica_context().servable_object
    await replica.api(scope, with_enclosed(scope, receive), send)


@serve.ingress(lambda: Starlette(routes=[Mount("", _forward)]))
class Ingress:
    def __init__(
        self,
        lineup: Lineup,
        abilities: Mapping[str, Abilities],
        stages: Mapping[str, Mapping[str, DeploymentHandle]],
    ) -> None:
        """`stages` has each model's Features, and its other stages if they may be scaled to zero."""
        self._lineup, self._names = lineup, lineup.names
        limits = {model: settings.limits.requests for model, settings in lineup.models.items()}
        self._admission = Admission(limits, lineup.default.limits.queued_mb, lineup.default.limits.streams)
        self._models = {
            model: _Model(settings, abilities[model], stages[model]) for model, settings in lineup.models.items()
        }
        for model, settings in lineup.models.items():
            metrics.watch_queue(settings.model, "ingress", partial(self._admission.by_model.__getitem__, model))
        self.models = {name: abilities[model] for name, model in self._names.items()}
        self.api = create_api(self, lineup.default, os.environ.get("RAYSCRIBE_API_KEY"))

    def admit(self, nbytes: int) -> AbstractContextManager[Grow]:
        return self._admission.place(nbytes)

    def admit_stream(self) -> AbstractContextManager[None]:
        return self._admission.stream()

    def transcriber(self, model: str) -> Transcriber:
        return self._models[self._names[model]].live

    async def transcribe(self, model: str, upload: Upload, options: Options) -> Transcript:
        with self._admission.turn(model := self._names[model]):
            return await self._models[model].woken().whole.call(upload.data.nbytes, upload, options)

    async def stream(self, model: str, upload: Upload, options: Options) -> AsyncGenerator[Transcript, None]:
        with self._admission.turn(model := self._names[model]):
            hop, done = self._models[model].woken().in_parts, Progress()
            async with aclosing(hop.stream(upload.data.nbytes, upload, options, done)) as parts:
                async for part in parts:
                    done.add(part)
                    yield part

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
