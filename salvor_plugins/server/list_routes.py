"""Listing runs. It goes by summaries, and reads the logs of one page at most."""

import asyncio
from collections.abc import AsyncIterator, Container
from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from salvor_core import Json, RunInfo, Runtime, State, TamperEvident, UnknownRun
from salvor_core.toolkit import present, serialize

from . import replies
from .control import After, Control, Labels, Server
from .wire import reply, until_client_leaves

router = APIRouter(tags=["runs"])

MAX_PAGE = 1000
_SLICE = 250  # Summaries that take about 5 ms to read and write out, while other requests wait.

# The states whose `status` has no further keys.
_MID_STEP = (State.RUNNING, State.AWAITING_MODEL, State.AWAITING_TOOL, State.NEEDS_RECONCILIATION)


@router.get("/runs", response_model=replies.Runs)
async def list_runs(
    server: Server,
    request: Request,
    labels: Labels,
    state: Annotated[list[State], Query(description="Any of these.")] = [],  # noqa: B006
    waiting: Annotated[bool, Query(description="Only waiting, in doubt or held.")] = False,
    parent: Annotated[str | None, Query(min_length=1, description="Only its children.")] = None,
    order: Literal["oldest", "newest"] = "oldest",
    limit: Annotated[int | None, Query(ge=1, le=MAX_PAGE)] = None,
    after: After = None,
    brief: Annotated[bool, Query(description="Read no logs: `status` has only `state`.")] = False,
) -> Response:
    """One page of runs. Without `limit` all of them, and a full `status` for the newest 1,000."""
    runtime, newest_first = server.runtime, order == "newest"
    query: dict[str, Any] = {"labels": labels, "state": state or None, "waiting": waiting}
    query["parent"] = parent
    with until_client_leaves(request):
        if limit is not None:
            found = await runtime.list(
                **query, newest_first=newest_first, after=after, limit=limit + 1
            )
            page = found[:limit]
            rows = await _rows(server, page, () if brief else {info.id for info in page})
            return reply(present(runs=rows, next=page[-1].id if found[limit:] else None))
        newest = [] if brief else await runtime.list(**query, newest_first=True, limit=MAX_PAGE)
        detailed = {info.id for info in newest}
        pages = pages_of_runs(runtime, after, newest_first=newest_first, **query)
        # Once the body has begun it is too late to refuse, so the first page comes before it.
        first = await _rows(server, await anext(pages, []), detailed)

    async def body() -> AsyncIterator[bytes]:
        yield b'{"runs":' + serialize(first)[:-1]
        async for page in pages:
            yield b"," + serialize(await _rows(server, page, detailed))[1:-1]
        yield b"]}"

    return StreamingResponse(body(), media_type="application/json")


async def pages_of_runs(
    runtime: Runtime, after: str | None, **query: Any
) -> AsyncIterator[list[RunInfo]]:
    # To filter by state the runtime reads a whole page, however few runs are asked for.
    limit = MAX_PAGE if query.get("state") or query.get("parent") else _SLICE
    while page := await runtime.list(**query, after=after, limit=limit):
        yield page
        if len(page) < limit:
            return
        after = page[-1].id
        await asyncio.sleep(0)  # A store may answer without ever letting the runs go on.


async def _rows(
    server: Control, page: list[RunInfo], detailed: Container[str]
) -> list[dict[str, Json]]:
    rows = [info.to_dict() for info in page]
    for info, row in zip(page, rows, strict=True):
        if info.id in detailed and info.state not in _MID_STEP:
            with suppress(UnknownRun, TamperEvident):
                row["status"] = (await server.read(info)).status
    return rows
