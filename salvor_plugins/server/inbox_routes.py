"""What runs are waiting for, across the whole store."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Annotated, Literal, get_args

from fastapi import APIRouter, Query, Request, Response

from salvor_core import Json, RunInfo, Runtime, State, TamperEvident, UnknownRun

from . import replies
from .control import After, Labels, Server
from .list_routes import MAX_PAGE, pages_of_runs
from .wire import reply, until_client_leaves

router = APIRouter(tags=["runs"])

Kind = Literal[
    "gate", "ask", "tool", "approval", "budget", "timer", "signal", "failure", "claim", "child"
]

_USUAL = set(get_args(Kind)) - {"child"}  # A child's own waits are the ones to act on.
_AWAKE: list[State] = [state for state in State if state is not State.SLEEPING]
# A driver that died in a write could not mark its run as waiting, so runs in doubt are searched for
# separately, and first.
_IN_DOUBT = State.NEEDS_RECONCILIATION
_STUCK = "stuck:"  # The prefix of a cursor that points into the runs in doubt.


@router.get("/waits", response_model=replies.Waits)
async def list_waits(
    server: Server,
    request: Request,
    labels: Labels,
    kind: Annotated[list[Kind], Query(description="Only waits of these kinds.")] = [],  # noqa: B006
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE, description="Runs per page.")] = 100,
    after: After = None,
) -> Response:
    """Runs in doubt, then those that wait or are held, each oldest first. `runs` has their rows."""
    found: dict[str, Json] = {"waits": [], "doubts": [], "runs": []}

    async def add(info: RunInfo) -> None:
        with suppress(UnknownRun, TamperEvident):  # One run must not hide the others.
            run = await server.read(info)
            waits = [wait.to_dict() for wait in run.waits if wait.kind in (kind or _USUAL)]
            if waits or run.doubts or _is_held(run):
                found["waits"] += waits
                found["doubts"] += [{**d.to_dict(), "run_id": run.id} for d in run.doubts]
                found["runs"].append(info.to_dict())

    states, logs_read = _AWAKE if kind and "timer" not in kind else None, 0
    with until_client_leaves(request):
        async with aclosing(_candidates(server.runtime, labels, states, after)) as candidates:
            async for info, cursor in candidates:
                if len(found["runs"]) == limit or logs_read == MAX_PAGE:
                    found["next"] = after
                    break
                await add(info)
                after, logs_read = cursor, logs_read + 1
    return reply(found)


async def _candidates(
    runtime: Runtime, labels: dict[str, str], states: list[State] | None, after: str | None
) -> AsyncGenerator[tuple[RunInfo, str]]:
    """Each run that may belong in the list, once, with the cursor for what follows it."""
    if after is None or after.startswith(_STUCK):
        start, after = after and after.removeprefix(_STUCK), None
        async for page in pages_of_runs(runtime, start, labels=labels, state=_IN_DOUBT):
            for info in page:
                yield info, _STUCK + info.id
    async for page in pages_of_runs(runtime, after, labels=labels, state=states, waiting=True):
        for info in page:
            if info.state is not _IN_DOUBT:
                yield info, info.id


def _is_held(info: RunInfo) -> bool:
    return info.held is not None and not info.driven
