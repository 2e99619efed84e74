"""Asks for the API key on every path that is not listed as open, before any route sees the request."""

import secrets
from urllib.parse import unquote_to_bytes

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments import metrics, page
from deployments.api.responses import failure

OPEN_PATHS = frozenset({"/health", "/ready", "/docs", "/openapi.json", *page.FILES})
"""For GET alone. Probes and a browser's address bar send no key, and these say nothing of any request."""

_KEY_PROTOCOL = "openai-insecure-api-key."
"""A browser cannot set a WebSocket's headers, so OpenAI's clients offer the key as a subprotocol."""


class Guard:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.strip().encode()  # A secret that was made from a file often ends in a newline.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _is_open(scope) or any(map(self._is_key, _take_key(scope))):
            await self._app(scope, receive, send)
            return
        metrics.count_refusal(metrics.NO_MODEL, "unauthorized")
        if scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})  # Before the handshake, this is an HTTP 403.
        else:
            error = HTTPException(401, "Send the server's API key as a bearer token.", {"WWW-Authenticate": "Bearer"})
            await failure(error)(scope, receive, send)

    def _is_key(self, offered: bytes) -> bool:
        return bool(offered) and secrets.compare_digest(offered, self._key)


def _is_open(scope: Scope) -> bool:
    return scope.get("method") == "GET" and scope["path"].removeprefix(scope.get("root_path", "")) in OPEN_PATHS


def _take_key(scope: Scope) -> list[bytes]:
    """Each way to read the key. A subprotocol cannot hold every character, so there it may be percent-encoded.

    That subprotocol is removed, so that no route can choose it and send it back.
    """
    protocols: list[str] = scope.get("subprotocols", [])
    if keys := [protocol for protocol in protocols if protocol.startswith(_KEY_PROTOCOL)]:
        scope["subprotocols"] = [protocol for protocol in protocols if protocol not in keys]
        key = keys[0].removeprefix(_KEY_PROTOCOL)
        return [key.encode(), unquote_to_bytes(key)]
    scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
    return [token.strip()] if scheme.lower() == b"bearer" else []
