"""What runs in Serve's HTTP proxy, before Serve reads a request. `privacy.ENVIRONMENT` names it to Ray."""

import asyncio
import re
from collections import deque
from contextlib import suppress

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

PLAIN_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,127}")
_FOR_SERVE = {
    b"serve-multiplexed-model-id",
    b"x-request-disconnect-disabled",
    b"x-request-timeout-seconds",
    b"x-session-id",
}
"""With these a client could choose its replica, cut a stream short, or have its work go on after it has left."""

_BODY = "rayscribe.body"
_MOST_BYTES = 1_000_000
_MOST_ENCLOSED = 1024
"""At once. The proxy holds such an upload twice until it is answered."""
_PATIENCE = 0.25
"""Seconds. A slower upload gains nothing by it, and should be told at once if it is refused."""


class Screen:
    """Serve copies X-Request-ID into its logs and its response as it is, and makes one up if there is none."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, has_id = [], False
        for name, value in scope["headers"]:
            if name == b"x-request-id":
                if has_id or not PLAIN_ID.fullmatch(value.decode("latin-1")):
                    continue
                has_id = True
            if name.replace(b"_", b"-") not in _FOR_SERVE:
                headers.append((name, value))
        scope["headers"] = headers
        await self._app(scope, receive, send)


class Enclose:
    """Sends a small upload along with its request. The Ingress would fetch it from the proxy a chunk at a time.

    The chunks are passed on as well, for other applications behind the same proxy.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._room = app, asyncio.Semaphore(_MOST_ENCLOSED)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def replay() -> Message:
            return taken.popleft() if taken else await receive()

        if self._room.locked() or not _is_small_upload(scope):
            await self._app(scope, receive, send)
            return
        taken: deque[Message] = deque()
        async with self._room:
            with suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE):
                    while not taken or taken[-1].get("more_body"):
                        taken.append(await receive())
                if taken[-1]["type"] == "http.request":
                    scope[_BODY] = [message["body"] for message in taken]
            await self._app(scope, replay, send)


def _is_small_upload(scope: Scope) -> bool:
    size = int(dict(scope["headers"]).get(b"content-length", 0))
    return scope.get("method") == "POST" and "/v1/audio/" in scope["path"] and 0 < size <= _MOST_BYTES


def with_enclosed(scope: Scope, receive: Receive) -> Receive:
    """In the Ingress: a `receive` that gives the enclosed body. Serve cancels the request if its client leaves."""

    async def never(*_: object) -> Message:
        return await asyncio.Future()

    async def enclosed() -> Message:
        return {"type": "http.request", "body": chunks.pop(0), "more_body": bool(chunks)} if chunks else await never()

    if not (chunks := scope.pop(_BODY, None)):
        return receive
    # Or Serve would fetch the body all the same, which only costs time.
    receive._receive_asgi_messages = never  # type: ignore[attr-defined]
    return enclosed


def middleware() -> list[Middleware]:
    return [Middleware(Screen), Middleware(Enclose)]
