"""Bodies in and out. They go through Salvor's own JSON, which keeps integers of any size exact."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import islice
from typing import Any, TypeVar

from anyio import CancelScope
from fastapi import Request, Response
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from salvor_core import InvalidValue, Json, SalvorError
from salvor_core.toolkit import MAX_WRAPPED_DEPTH, brief, parse_json, serialize

Body = TypeVar("Body", bound=BaseModel)


class Refused(SalvorError):
    """A refusal that exists only over HTTP."""

    def __init__(self, status: int, code: str, message: str, details: Json = None) -> None:
        super().__init__(message)
        self.status, self.code, self.details = status, code, details


def reply(value: Json, status: int = 200) -> Response:
    return Response(serialize(value), status, media_type="application/json")


def own_path(request: Request) -> str:
    """The path without the prefix that the application is mounted under."""
    return str(request.scope["path"]).removeprefix(request.scope.get("root_path", ""))


@contextmanager
def until_client_leaves(request: Request) -> Iterator[None]:
    """Cancel the block if the client disconnects. For long reads in requests with no body."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        scope.cancel()

    with CancelScope() as scope:
        watcher = asyncio.create_task(watch())
        try:
            yield
        finally:
            watcher.cancel()
    if scope.cancelled_caught:
        raise Refused(499, "client_left", "The client closed the connection.")


_MOST_STRAY_KEYS = 100


async def read_bytes(request: Request) -> bytes:
    limit = request.app.state.control.max_body_bytes
    too_large = Refused(
        413,
        "limit_exceeded",
        f"The request body is too large; the limit is {limit:,} bytes (--max-body-mb).",
    )
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
    except ClientDisconnect:
        raise InvalidValue("The request body was cut off.") from None
    return bytes(body)


async def read(request: Request, shape: type[Body]) -> Body:
    """The JSON body, whatever its Content-Type says. No body reads as `{}`."""
    value = parse_json(await read_bytes(request) or b"{}", "the request body", MAX_WRAPPED_DEPTH)
    if not isinstance(value, dict):
        raise InvalidValue("The request body must be a JSON object.")
    absent = [name for name in shape.model_fields if name not in value]
    for key in islice((key for key in value if key not in shape.model_fields), _MOST_STRAY_KEYS):
        # Ignoring a mistyped id would start a second run, and a mistyped budget none at all.
        if meant := get_close_matches(key[:64].lower(), absent, 1, cutoff=0.8):
            raise InvalidValue(f"`{brief(key)}` is not a known key. Did you mean `{meant[0]}`?")
    try:
        return shape.model_validate(value, strict=True)
    except ValidationError as error:
        raise InvalidValue(explain(error.errors())) from None


def explain(problems: Sequence[Mapping[str, Any]]) -> str:
    first = problems[0]
    return f"`{brief('.'.join(map(str, first['loc'])))}`: {first['msg']}."


def takes(shape: type[BaseModel]) -> dict[str, Any]:
    """The OpenAPI description of a body that its route reads with `read`."""
    schema = shape.model_json_schema()
    content = {"application/json": {"schema": schema}}
    return {"requestBody": {"required": "required" in schema, "content": content}}
