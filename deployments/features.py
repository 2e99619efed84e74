"""The Features deployment: reads a recording, cuts it, and sends each window's features on."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from ray.serve.handle import DeploymentHandle

from deployments.hops import Hop
from deployments.relay import Relay
from deployments.stage import Stage
from engines.audio.container import Upload
from engines.audio.window import Window
from engines.families import open_family
from engines.options import Options
from engines.pipeline import Pipeline
from engines.settings import Settings
from engines.stages import feature_stage
from engines.transcript import Progress, Transcript


class Features(Stage):
    def __init__(self, settings: Settings, encoder: DeploymentHandle) -> None:
        super().__init__("features", settings)
        family = open_family(settings)
        self._stage = feature_stage(family, settings)
        relay = Relay("features", settings, self._stage, self._backlog, Hop(encoder, "encoder", settings))
        self._pipeline = Pipeline(family, settings, relay, self._backlog)

    async def transcribe(self, upload: Upload, options: Options) -> Transcript | Exception:
        try:
            return await self._pipeline.transcribe(upload, options)
        except Exception as error:
            return await self._reply_to(error)

    async def stream(
        self, upload: Upload, options: Options, done: Progress
    ) -> AsyncIterator[Transcript | Exception | None]:
        """Ends with None, so that a stream that was cut short cannot pass for a whole one."""
        try:
            async with aclosing(self._pipeline.stream(upload, options, done)) as parts:
                async for part in parts:
                    yield part
            yield None
        except Exception as error:
            yield await self._reply_to(error)

    async def transcribe_window(
        self, window: Window, options: Options, language: str | None, is_draft: bool
    ) -> Transcript | Exception:
        try:
            return await self._pipeline.transcribe_window(window, options, language, is_draft)
        except Exception as error:
            return await self._reply_to(error)

    def _check(self) -> None:
        self._stage.health.check()
