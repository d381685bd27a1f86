"""The checks that every request passes before it reaches a route."""

import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 16 * 2**20
MAX_UPLOAD_BYTES = 2**29  # outside api/, where 3D Slicer sends whole volumes

_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:[0-9]{1,5})?")  # an SSH tunnel may use any local port
_RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class SecurityMiddleware:
    """Serves `app` under /`token`/, and refuses other paths, hosts and origins, and oversized bodies.

    Args:
        app: its routes don't include the token.
        token: the first segment of every path.
        launch_code: a path segment that redirects to the token's, once. Other users can read a browser's command line.
    """

    def __init__(self, app: ASGIApp, token: str, launch_code: str | None = None) -> None:
        self._app, self._token, self._launch_code = app, token, launch_code

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        if response := self._check_request(scope):
            await response(scope, receive, send_with_headers)
            return
        max_bytes = MAX_BODY_BYTES if scope["path"].startswith(f"/{self._token}/api/") else MAX_UPLOAD_BYTES
        messages = await _receive_body(scope, receive, max_bytes)
        if messages is None:
            await _refuse_request(413, f"The body must be at most {max_bytes} bytes.")(
                scope, receive, send_with_headers
            )
            return
        messages.reverse()

        async def replay_body() -> Message:
            return messages.pop() if messages else await receive()

        await self._app({**scope, "root_path": f"/{self._token}"}, replay_body, send_with_headers)

    def _check_request(self, scope: Scope) -> Response | None:
        """Return the response to a request that must not reach the routes."""
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if not _LOOPBACK_HOST.fullmatch(host):
            return _refuse_request(403, "The Host header must be 127.0.0.1 or localhost.")
        if headers.get("origin") not in (None, f"http://{host}"):
            return _refuse_request(403, "The Origin header must be this server's.")
        segment, separator, _ = scope["path"].removeprefix("/").partition("/")
        if self._launch_code and _is_equal(segment, self._launch_code):
            self._launch_code = None
            return RedirectResponse(f"/{self._token}/")
        if not _is_equal(segment, self._token):
            return _refuse_request(403, "Open the whole URL that the review command printed.")
        return None if separator else RedirectResponse(f"/{self._token}/")


async def _receive_body(scope: Scope, receive: Receive, max_bytes: int) -> list[Message] | None:
    """Return the body's messages, or None as soon as it exceeds `max_bytes`. A chunked body declares no length."""
    if int(Headers(scope=scope).get("content-length", 0)) > max_bytes:
        return None
    messages, byte_count = list[Message](), 0
    while not messages or messages[-1].get("more_body"):
        messages.append(await receive())
        if (byte_count := byte_count + len(messages[-1].get("body", b""))) > max_bytes:
            return None
    return messages


def _is_equal(segment: str, secret: str) -> bool:
    return secrets.compare_digest(segment.encode(errors="replace"), secret.encode())


def _refuse_request(status_code: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status_code)
