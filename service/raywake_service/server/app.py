"""Puts the service together, and runs it."""

import socket
import sys
from http import HTTPStatus
from importlib import metadata
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel

from raywake.errors import InputError, RaywakeError
from raywake_service.config.redaction import redact
from raywake_service.pages.document import document
from raywake_service.server.admission import Admission
from raywake_service.server.errors import OTHER_STATUS, STATUS
from raywake_service.server.job_queue import JobQueue
from raywake_service.server.middleware import AuthMiddleware, problem
from raywake_service.server.policy import Policy
from raywake_service.server.routes import Services, router
from raywake_service.server.run_store import RunStore


class Problem(BaseModel):
    detail: str


def make_app(policy: Policy, queue: JobQueue, token: str | None) -> FastAPI:
    app = FastAPI(
        title="Raywake",
        version=metadata.version("raywake"),
        openapi_url="/v1/openapi.json",
        docs_url=None,  # those pages load their scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.services = Services(Admission(policy), queue, RunStore(policy.store, queue))
    statuses = sorted([400, 401, 413, *STATUS.values(), OTHER_STATUS])
    errors: Any = {
        status: {"model": Problem, "description": HTTPStatus(status).phrase} for status in statuses
    }
    # This only puts the token into the OpenAPI document. AuthMiddleware checks it.
    security = [Depends(HTTPBearer(auto_error=False))] if token else []
    app.include_router(router, prefix="/v1", responses=errors, dependencies=security)
    page = document()
    app.add_route("/", lambda request: HTMLResponse(page), include_in_schema=False)
    for kind in (RaywakeError, OSError, RequestValidationError):
        app.add_exception_handler(kind, _error_response)
    app.add_exception_handler(405, _wrong_method)
    app.add_middleware(AuthMiddleware, token=token)
    return app


def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            return problem(
                400, f"The body is not JSON, at character {first['loc'][-1]}: {first['ctx']['error']}."
            )
        lines = [f"{'.'.join(map(str, item['loc']))}: {item['msg']}." for item in error.errors()[:10]]
        if request.method != "GET" and "json" not in request.headers.get("content-type", ""):
            lines.append("Send JSON, with Content-Type: application/json.")
        return problem(422, "\n".join(lines))
    statuses = (status for kind, status in STATUS.items() if isinstance(error, kind))
    return problem(next(statuses, OTHER_STATUS), redact(str(error)))


def _wrong_method(request: Request, error: Exception) -> Response:
    """A 405 that lists all the methods of the path. Starlette's would list only its first route's."""
    path = request.scope["path"].removeprefix("/v1")
    routes: list[Any] = router.routes
    methods = [method for route in routes if route.path_regex.match(path) for method in route.methods]
    allowed = ", ".join(methods or ["GET", "HEAD"])
    return problem(405, f"This route takes {allowed}.", {"allow": allowed})


def run_app(app: FastAPI, host: str, port: int) -> None:
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except OSError as error:
        raise InputError(
            f"Cannot listen at {host}, port {port}: {error.strerror}. Change --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url_host = f"[{host}]" if is_ipv6 else host
    print(f"http://{url_host}:{listener.getsockname()[1]}", flush=True)
    print(
        f"Serving the runs in {app.state.services.store.root}. Ctrl-C ends this, and no job.", file=sys.stderr
    )
    settings = uvicorn.Config(
        app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=10
    )
    uvicorn.Server(settings).run([listener])
