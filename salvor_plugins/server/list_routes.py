"""Routes that look across runs. They go by summaries, and read the logs of one page at most."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse

from salvor_core import Runtime
from salvor_core.context import UnknownRun
from salvor_core.log import State, TamperEvident, present
from salvor_core.runtime import RunInfo
from salvor_core.values import Json, encode

from . import replies
from .control import After, Control, Labels, Server
from .wire import reply

router = APIRouter(tags=["runs"])

MAX_PAGE = 1000
Kind = Literal["gate", "ask", "tool", "approval", "budget", "timer", "signal", "failure", "claim"]

# The states whose `status` has no further keys. A driver can leave a run in any of them.
_MID_STEP = (State.RUNNING, State.AWAITING_MODEL, State.AWAITING_TOOL, State.NEEDS_RECONCILIATION)
_AWAKE = [state for state in State if state is not State.SLEEPING]


@router.get("/runs", response_model=replies.Runs)
async def list_runs(
    server: Server,
    labels: Labels,
    state: Annotated[list[State], Query(description="Any of these.")] = [],  # noqa: B006
    waiting: Annotated[bool, Query(description="Only with open waits or doubts.")] = False,
    order: Literal["oldest", "newest"] = "oldest",
    limit: Annotated[int | None, Query(ge=1, le=MAX_PAGE)] = None,
    after: After = None,
    brief: Annotated[bool, Query(description="Read no logs: `status` has only `state`.")] = False,
) -> Response:
    """One page of runs. Without `limit` all of them, and a full `status` for the newest 1,000."""
    runtime, newest_first = server.runtime, order == "newest"
    query: dict[str, Any] = {"labels": labels, "state": state or None, "waiting": waiting}
    if limit is not None:
        found = await runtime.list(**query, newest_first=newest_first, after=after, limit=limit + 1)
        rows = [await _row(server, info, not brief) for info in found[:limit]]
        return reply(present(runs=rows, next=found[limit - 1].id if found[limit:] else None))
    if after is not None:
        await runtime.info(after)  # Once the body has begun, it is too late to refuse.
    newest = [] if brief else await runtime.list(**query, newest_first=True, limit=MAX_PAGE)
    detailed = {info.id for info in newest}

    async def body() -> AsyncIterator[bytes]:
        yield b'{"runs":['
        comma = b""
        async for page in pages_of_runs(runtime, after, newest_first=newest_first, **query):
            rows = [await _row(server, info, info.id in detailed) for info in page]
            yield comma + encode(rows)[1:-1]
            comma = b","
        yield b"]}"

    return StreamingResponse(body(), media_type="application/json")


@router.get("/waits", response_model=replies.Waits)
async def list_waits(
    server: Server,
    labels: Labels,
    kind: Annotated[list[Kind], Query(description="Only waits of these kinds.")] = [],  # noqa: B006
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE, description="Runs per page.")] = 100,
    after: After = None,
) -> Response:
    """Open waits, writes in doubt and held runs, oldest run first. `runs` has each one's row."""
    runtime = server.runtime
    found: dict[str, Json] = {"waits": [], "doubts": [], "runs": []}
    states = _AWAKE if kind and "timer" not in kind else None
    waiting = await runtime.list(
        labels=labels, state=states, waiting=True, after=after, limit=MAX_PAGE + 1
    )
    # A driver that died or gave up had no chance to mark its run as waiting.
    active = [] if after else await runtime.list(labels=labels, state=_MID_STEP, limit=MAX_PAGE)
    stuck = {i.id: i for i in active if _is_held(i) or i.state is State.NEEDS_RECONCILIATION}
    for info in waiting:
        stuck.pop(info.id, None)

    async def add(info: RunInfo) -> None:
        with suppress(UnknownRun, TamperEvident):  # One run must not hide the others.
            run = await server.read(info)
            waits = [wait.to_dict() for wait in run.waits if not kind or wait.kind in kind]
            if waits or run.doubts or _is_held(run):
                found["waits"] += waits
                found["doubts"] += [{**d.to_dict(), "run_id": run.id} for d in run.doubts]
                found["runs"].append(info.to_dict())

    for info in list(stuck.values())[:limit]:
        await add(info)
    full = len(found["runs"]) + limit
    for index, info in enumerate(waiting):
        if len(found["runs"]) == full or index == MAX_PAGE:
            found["next"] = waiting[index - 1].id
            break
        await add(info)
    return reply(found)


async def pages_of_runs(
    runtime: Runtime, after: str | None, **query: Any
) -> AsyncIterator[list[RunInfo]]:
    while page := await runtime.list(**query, after=after, limit=MAX_PAGE):
        yield page
        after = page[-1].id
        await asyncio.sleep(0)  # A store may answer without ever letting the runs go on.


async def _row(server: Control, info: RunInfo, detailed: bool) -> dict[str, Json]:
    row = info.to_dict()
    if detailed and info.state not in _MID_STEP:
        with suppress(UnknownRun, TamperEvident):
            row["status"] = (await server.read(info)).status
    return row


def _is_held(info: RunInfo) -> bool:
    return info.held is not None and not info.driven
