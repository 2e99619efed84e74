"""The Features deployment: reads a recording, cuts it, and sends each window's features on."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from ray.serve.handle import DeploymentHandle

from deployments.relay import Relay
from engines.audio.container import Upload
from engines.errors import InputError
from engines.families import open_family
from engines.options import Options
from engines.pipeline import Pipeline
from engines.settings import Settings
from engines.stages import feature_stage
from engines.transcript import Transcript


class Features:
    """Bad input is returned, not raised, because Ray would log it as a fault, traceback and all."""

    def __init__(self, settings: Settings, encoder: DeploymentHandle) -> None:
        family = open_family(settings)
        relay = Relay(feature_stage(family, settings), settings.features, settings.windows_in_flight, encoder)
        self._pipeline = Pipeline(family, settings, relay)

    async def transcribe(self, upload: Upload, options: Options) -> Transcript | InputError:
        try:
            return await self._pipeline.transcribe(upload, options)
        except InputError as error:
            return error

    async def stream(self, upload: Upload, options: Options) -> AsyncIterator[Transcript | InputError]:
        try:
            async with aclosing(self._pipeline.stream(upload, options)) as parts:
                async for part in parts:
                    yield part
        except InputError as error:
            yield error
