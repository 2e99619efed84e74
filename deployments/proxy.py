"""What runs in Serve's HTTP proxy, before Serve reads a request. `privacy.ENVIRONMENT` names it to Ray."""

import re

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

PLAIN_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,127}")
_FOR_SERVE = {
    b"serve-multiplexed-model-id",
    b"x-request-disconnect-disabled",
    b"x-request-timeout-seconds",
    b"x-session-id",
}
"""With these a client could choose its replica, cut a stream short, or have its work go on after it has left."""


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


def middleware() -> list[Middleware]:
    return [Middleware(Screen)]
