"""How one deployment calls the next. At hundreds of windows a second, Serve's defaults cost more than a core a hop."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from ray.serve.handle import DeploymentHandle

from deployments.privacy import SCREEN
from deployments.retries import Attempts, Retries
from engines.settings import Settings

_DIRECT_BYTES = 1 << 20

_TRANSPORT = {
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    # The transcript of a long recording is over gRPC's usual 4 MB.
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": "2000000000",
    # Or gRPC would send the calls to `http_proxy`.
    "grpc_proxy": "",
}

REPLICA_ENVIRONMENT = _TRANSPORT | {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    # Or glibc hands each window's memory back to the kernel, and faults it in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}

PROXY_ENVIRONMENT = (
    _TRANSPORT | SCREEN | {"RAY_SERVE_PROXY_USE_GRPC": "1", "RAY_max_direct_call_object_size": "1000000"}
)
"""Serve's proxy starts before the builder runs, so a config has to give it these, as `controller_options`."""


class Hop:
    """Calls a stage, and calls again if the replica is lost. An exception that comes as a reply is raised.

    Small arguments go by value over gRPC, which costs half as much. Large ones go through the object store.
    """

    def __init__(self, handle: DeploymentHandle, stage: str, settings: Settings, **options: Any) -> None:
        self._by_reference = handle.options(**options)
        # Replies keep the slower cloudpickle, which Ray's errors need.
        self._by_value = handle.options(_by_reference=False, request_serialization="pickle", **options)
        self._retries = Retries(stage, settings)

    async def call(self, nbytes: int, *arguments: Any) -> Any:
        with Attempts(self._retries) as attempts:
            while True:
                response = self._remote(nbytes, arguments)
                try:
                    await attempts.routed(response)
                    return _unwrapped(await response)
                except (Exception, asyncio.CancelledError) as error:
                    response.cancel()
                    await attempts.prepare_next(error)

    async def stream(self, nbytes: int, *arguments: Any) -> AsyncGenerator[Any, None]:
        """The items up to a None. The caller keeps an argument up to date that tells a new attempt where to go on."""
        with Attempts(self._retries) as attempts:
            while True:
                response = self._remote(nbytes, arguments)
                try:
                    await attempts.routed(response)
                    while (item := _unwrapped(await anext(response))) is not None:
                        attempts.forgive()
                        yield item
                    await anext(response, None)
                    return
                except (Exception, asyncio.CancelledError) as error:
                    response.cancel()
                    await attempts.prepare_next(error)
                except GeneratorExit:
                    response.cancel()
                    raise

    def _remote(self, nbytes: int, arguments: tuple[Any, ...]) -> Any:
        return (self._by_value if nbytes < _DIRECT_BYTES else self._by_reference).remote(*arguments)


def _unwrapped(reply: Any) -> Any:
    if isinstance(reply, Exception):
        try:
            raise reply
        finally:
            del reply  # Or the traceback and this frame would keep each other, and the upload, alive.
    return reply
