"""Routes that read one run."""

from typing import Annotated

from fastapi import APIRouter, Path, Request, Response

from salvor_core import AnyEvent, Json
from salvor_core.toolkit import HEADS, project_graph

from . import replies
from .control import Server, ThisRun
from .list_routes import pages_of_runs
from .wire import Refused, reply, until_client_leaves

router = APIRouter(tags=["runs"], prefix="/runs/{run_id}")


@router.get("", response_model=replies.Run)
async def get_run(server: Server, info: ThisRun) -> Response:
    return reply((await server.read(info)).to_dict())


@router.get("/replay", response_model=replies.Replay)
async def replay_run(server: Server, info: ThisRun) -> Response:
    """What the run's events add up to."""
    run = (await server.read(info)).to_dict()
    return reply({key: run[key] for key in replies.Replay.__annotations__})


@router.get("/graph", response_model=replies.Projection)
async def get_run_graph(server: Server, info: ThisRun) -> Response:
    """Where a graph run stands."""
    if info.kind != "graph":
        raise Refused(409, "not_a_graph_run", f"Run {info.id} is not the run of a graph.")
    events = await server.runtime.history(info.id)
    origin = {"forked_from": fork_origin(events[0])} if info.forked_from else {}
    return reply(project_graph(events) | origin)


@router.get("/forks", response_model=replies.Forks)
async def list_forks(server: Server, info: ThisRun, request: Request) -> Response:
    forks = []
    with until_client_leaves(request):
        async for page in pages_of_runs(server.runtime, after=info.id):
            for child in page:
                if child.forked_from == info.id:
                    origin = fork_origin((await server.runtime.history(child.id))[0])
                    shown = ("from_node", "through_seq", "acknowledged_writes")
                    forks.append({"run": child.id, **{key: origin[key] for key in shown}})
    return reply({"run": info.id, "derived": True, "forks": forks})


@router.get("/messages", response_model=replies.Messages)
async def get_messages(server: Server, info: ThisRun) -> Response:
    """An agent run's conversation, with the runs that it continues."""
    return reply({"messages": await server.runtime.messages(info.id)})


@router.get("/requests/{seq}", response_model=replies.Messages)
async def get_model_request(
    server: Server, info: ThisRun, seq: Annotated[int, Path(ge=0)]
) -> Response:
    """What the model was sent in the call at `seq`, rebuilt by replay."""
    return reply(await server.runtime.request(info.id, seq))


def fork_origin(head: AnyEvent) -> dict[str, Json]:
    """The published client needs both of these keys, which a fork at a call may lack."""
    assert head.kind in HEADS
    return {"from_node": None, "graph_hash": None, **head.payload["forked_from"]}
