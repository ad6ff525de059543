"""The application: the routes, the page and the guard around them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from salvor_core import Json, SalvorError
from salvor_core.toolkit import present

from . import (
    action_routes,
    catalog_routes,
    conversation_routes,
    inbox_routes,
    list_routes,
    read_routes,
    replies,
    stream_routes,
)
from .control import Control, Server, User
from .errors import handle
from .guard import Guard, Policy
from .run_names import RunNames
from .wire import Refused, reply

_STATIC = Path(__file__).with_name("static")
_VERSION = version("salvor-core")
_ERROR = {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}
_API = (
    catalog_routes,
    list_routes,
    inbox_routes,
    action_routes,
    conversation_routes,
    read_routes,
    stream_routes,
)
_HEALTH_SECONDS = 5.0  # A store may wait out an outage for longer than any probe would.

router = APIRouter(tags=["server"])


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
        return document


def build_app(control: Control, policy: Policy) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with nullcontext() if control.runtime.is_open else control.runtime:
            await control.start()
            yield

    failures = (SalvorError, HTTPException, RequestValidationError, Exception)
    app = _App(
        title="Salvor",
        version=_VERSION,
        lifespan=lifespan,
        docs_url=None,  # Both pages load their scripts from a CDN.
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers=dict.fromkeys(failures, handle),
        responses={"default": {"description": "A refusal or a failure.", "content": _ERROR}},
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.control = control
    app.add_middleware(Guard, policy=policy)
    app.add_middleware(RunNames)
    for routes in _API:
        app.include_router(routes.router, prefix="/v1")
    app.include_router(router)
    app.mount("/static", StaticFiles(directory=_STATIC))
    return app


@router.get("/", include_in_schema=False)
async def page() -> Response:
    return FileResponse(_STATIC / "index.html")


@router.get("/health", openapi_extra={"security": []}, responses={503: {"model": replies.Error}})
async def health(request: Request) -> dict[str, str]:
    """Whether the store answers. It needs no login."""
    server: Control = request.app.state.control
    try:
        async with asyncio.timeout(_HEALTH_SECONDS):
            await server.start()
            await server.runtime.list(limit=1)
    except (SalvorError, TimeoutError):
        raise Refused(503, "unavailable", "The store does not answer.") from None
    return {"status": "ok"}


@router.get("/v1/capabilities")
async def capabilities(server: Server, user: User) -> dict[str, Json]:
    offered = {"fork": True, "client_runs": False, "work": server.work > 0}
    return present(capabilities=offered, server={"version": _VERSION}, user=user)


@router.get("/v1/client-tools", include_in_schema=False)
async def list_client_tools() -> Response:
    return reply({"client_tools": []})


@router.api_route("/v1/client-runs{_:path}", methods=["GET", "POST"], include_in_schema=False)
async def client_runs() -> Response:
    message = "This server has no client-driven runs. Start one that it drives, at /v1/runs."
    raise Refused(501, "not_supported", message)
