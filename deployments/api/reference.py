"""The page at /docs. A key may be typed into it, so it runs one pinned Swagger UI and can call only this server."""

from base64 import b64encode
from hashlib import sha256

from fastapi.responses import HTMLResponse

_SWAGGER = "https://cdn.jsdelivr.net/npm/swagger-ui-dist@5.36.0"
_START = 'SwaggerUIBundle({url: "openapi.json", dom_id: "#page", deepLinking: true, validatorUrl: null})'

_PAGE = f"""<!DOCTYPE html>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Rayscribe API</title>
<link rel="icon" href="data:,">
<link rel="stylesheet" href="{_SWAGGER}/swagger-ui.css" crossorigin="anonymous"
  integrity="sha384-z/AtSaOHGn5MJ5auAHXUypohywlIWLBZo1jeGmhdpVIbCnFhxAH92cwdV41oyINc">
<div id="page">This page needs Swagger UI from jsDelivr. <a href="openapi.json">openapi.json</a> does not.</div>
<script src="{_SWAGGER}/swagger-ui-bundle.js" crossorigin="anonymous"
  integrity="sha384-fUpRgC19yPykTqzdrUbdAg8NTiu16NEKf9U12J+IJWCg8/1mEI8f2+PEIz60Wyd+"></script>
<script>{_START}</script>
"""

_POLICY = (
    f"default-src 'none'; script-src {_SWAGGER}/ 'sha256-{b64encode(sha256(_START.encode()).digest()).decode()}'; "
    f"style-src {_SWAGGER}/ 'unsafe-inline'; img-src data:; connect-src 'self'; frame-ancestors 'none'"
)


async def page() -> HTMLResponse:
    return HTMLResponse(_PAGE, headers={"Content-Security-Policy": _POLICY, "Referrer-Policy": "no-referrer"})
