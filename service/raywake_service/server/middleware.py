"""What a request must pass before any route sees it: its sender, its token and its size."""

import hmac
import ipaddress
import json
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raywake_service.jobs.api import SERVICE_HEADER

MOST_BYTES = 2**17
_HEADERS = {
    SERVICE_HEADER: "1",
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
    "cache-control": "no-store",
}


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def problem(status: int, detail: str, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps({"detail": detail}), status, headers, "application/json")


@dataclass
class AuthMiddleware:
    app: ASGIApp
    token: str | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        if refusal := self._refusal(scope["path"], Headers(scope=scope)):
            return await refusal(scope, receive, send_with_headers)
        body = b""
        more = True
        while more and len(body) <= MOST_BYTES:
            message = await receive()
            if message["type"] != "http.request":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
        if len(body) > MOST_BYTES:
            return await _too_large()(scope, receive, send_with_headers)
        waiting: list[Message] = [{"type": "http.request", "body": body}]

        async def replay_body() -> Message:
            return waiting.pop() if waiting else await receive()

        return await self.app(scope, replay_body, send_with_headers)

    def _refusal(self, path: str, headers: Headers) -> Response | None:
        """The error response for a request that may not pass, judged by its path and headers."""
        if self.token is None and not _is_from_here(headers):
            return problem(
                403, "Without a token, the service answers only at a loopback address, to its own pages."
            )
        if self.token is not None and path.startswith("/v1/"):
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if not (scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), self.token.encode())):
                fix = "Send the operator's as `Authorization: Bearer TOKEN`."
                return problem(401, f"The token is missing or wrong. {fix}", {"www-authenticate": "Bearer"})
        return _too_large() if int(headers.get("content-length", 0)) > MOST_BYTES else None


def _is_from_here(headers: Headers) -> bool:
    """Whether the request names a loopback host, and comes from no other site's page.

    A browser lets any site send to loopback: by DNS rebinding, or as a cross-origin request.
    """
    host = headers.get("host", "")
    try:
        hostname = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    return is_loopback(hostname) and headers.get("origin") in (None, f"http://{host}")


def _too_large() -> Response:
    return problem(413, f"A request has at most {MOST_BYTES:,} bytes. Data belongs in a data root.")
