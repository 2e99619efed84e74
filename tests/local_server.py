"""The real API over real sockets, around a model in this process. It starts far sooner than Ray."""

import socket
import time
from contextlib import ExitStack, aclosing, contextmanager, nullcontext
from threading import Thread

import uvicorn

from deployments.api.routes import create_api
from engines.embedded import Embedded, local_settings
from engines.live.turn import Transcriber

MODEL = "openai/whisper-tiny"


class LocalService:
    """Each request or live session takes the first of `refusals`, and is refused with it unless it is None."""

    def __init__(self, pipeline, url, refusals):
        self.pipeline, self.url, self.refusals = pipeline, url, list(refusals)
        self.models = dict.fromkeys(("whisper-1", pipeline.abilities.model), pipeline.abilities)
        self._live = Transcriber(pipeline.transcribe_window, pipeline.abilities)

    def admit(self, nbytes=0):
        if self.refusals and (refusal := self.refusals.pop(0)):
            raise refusal
        return nullcontext(lambda _: None)

    @contextmanager
    def admit_stream(self):
        with self.admit():
            yield

    async def transcribe(self, _, upload, options):
        return await self.pipeline.transcribe(upload, options)

    async def stream(self, _, upload, options):
        async with aclosing(self.pipeline.stream(upload, options)) as parts:
            async for part in parts:
                yield part

    def transcriber(self, _):
        return self._live

    async def starting(self):
        return []


@contextmanager
def local_server(key=None, refusals=(), settings=None):
    """Yields the service, which has the server's `url`. `settings` are the product's, such as `limits.upload_mb`."""
    with ExitStack() as held:
        pipeline = held.enter_context(Embedded(local_settings({"model": MODEL, **(settings or {})})))
        listener = held.enter_context(socket.create_server(("127.0.0.1", 0)))
        service = LocalService(pipeline, f"http://127.0.0.1:{listener.getsockname()[1]}", refusals)
        api = create_api(service, pipeline.settings, key)
        server = uvicorn.Server(uvicorn.Config(api, log_config=None, timeout_graceful_shutdown=5))
        thread = Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            while not server.started:
                assert thread.is_alive(), "The server failed to start."
                time.sleep(0.01)
            yield service
        finally:
            server.should_exit = True
            thread.join()
