"""The web page at /. A key may be typed into it, so it runs only these files and can call only this server."""

from pathlib import Path

from fastapi import Request, Response

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; media-src blob:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-cache",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class File:
    def __init__(self, path: Path) -> None:
        self._content, self._type = path.read_bytes(), _TYPES[path.suffix]

    async def get(self, _: Request) -> Response:
        return Response(self._content, 200, _HEADERS, self._type)


FILES = {
    "/" if path.name == "index.html" else f"/page/{path.name}": File(path)
    for path in Path(__file__).parent.iterdir()
    if path.suffix in _TYPES
}
"""By URL path."""
