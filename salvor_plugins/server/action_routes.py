"""Routes that change a run. They only record; the work loop or a worker does the driving."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request, Response

from salvor_core import UNSET, InvalidValue, State

from . import bodies, replies
from .catalog_routes import find_graph
from .control import Control, Server, ThisRun, User
from .read_routes import fork_origin
from .wire import Refused, read, reply, takes

router = APIRouter(tags=["actions"])

Route = Callable[..., Awaitable[Response]]


def _post(
    path: str, body: type[Any], status: int, shape: object, **more: Any
) -> Callable[[Route], Route]:
    return router.post(
        path, status_code=status, response_model=shape, openapi_extra=takes(body), **more
    )


@_post("/runs", bodies.StartAgent, 201, replies.Receipt)
async def start_agent_run(server: Server, request: Request) -> Response:
    body = await read(request, bodies.StartAgent)
    options = body.options() | {"after": body.after, "messages": body.messages}
    return await _start(server, await server.registry.find(body.agent), body, options)


@_post("/graph-runs", bodies.StartGraph, 201, replies.Receipt)
async def start_graph_run(server: Server, request: Request) -> Response:
    body = await read(request, bodies.StartGraph)
    options, graph = body.options(), await find_graph(server.runtime, body.graph_hash)
    if graph.agent_hashes or graph.agent_names:
        await server.registry.refresh()
    return await _start(server, graph, body, options)


@_post("/flow-runs", bodies.StartFlow, 201, replies.Receipt)
async def start_flow_run(server: Server, request: Request) -> Response:
    body = await read(request, bodies.StartFlow)
    options = body.options()
    return await _start(server, server.runtime.catalog.find_flow(body.flow), body, options)


@_post(
    "/runs/{run_id}/resume",
    bodies.Resume,
    202,
    replies.Receipt,
    responses={200: {"model": replies.Ended, "description": "The run had ended already."}},
)
async def resume_run(server: Server, info: ThisRun, user: User, request: Request) -> Response:
    """Answer a run's wait, retry its failed calls, or recover it."""
    body, runtime = await read(request, bodies.Resume), server.runtime
    run = await server.read(info)
    if body.wait is None and run.state.terminal:
        return reply({"run": run.id, "outcome": run.state.value, "status": run.status})
    if body.wait is None and run.state is State.NEEDS_RECONCILIATION:
        message = f"Run {run.id} cannot go on: {run.error}. Resolve it first."
        raise Refused(409, "needs_reconciliation", message, {"intent": run.doubts[0].to_dict()})
    if server.work and not run.driven:
        await runtime.preflight_run(run.id)
    input = body.given("input") if run.waits or body.wait is not None else UNSET
    await runtime.resume(run.id, input, wait=body.wait, by=user, detach=True)
    return _driving(run.id)


@_post("/runs/{run_id}/waits/{wait}", bodies.Answer, 202, replies.Receipt)
async def answer_wait(
    server: Server, info: ThisRun, user: User, wait: Annotated[int, Path(ge=0)], request: Request
) -> Response:
    """Answer one wait. A second answer is refused."""
    input = (await read(request, bodies.Answer)).given("input")
    await server.runtime.resume(info.id, input, wait=wait, by=user, detach=True)
    return _driving(info.id)


@router.post("/runs/{run_id}/recover", status_code=202, response_model=replies.Receipt)
async def recover_run(server: Server, info: ThisRun) -> Response:
    """Have a worker look at a run again that is held."""
    if server.work and not info.driven:
        await server.runtime.preflight_run(info.id)
    await server.runtime.recover(info.id, detach=True)
    return _driving(info.id)


@_post("/runs/{run_id}/signals", bodies.Signal, 202, replies.Recorded)
async def send_signal(server: Server, info: ThisRun, user: User, request: Request) -> Response:
    """Send a named signal, which is kept until the run waits for it."""
    body = await read(request, bodies.Signal)
    run = await server.runtime.signal(info.id, body.name, body.payload, by=user, detach=True)
    return reply({"run": run.id, "status": run.status}, 202)


@_post("/runs/{run_id}/resolve", bodies.Resolve, 200, replies.Resolved)
async def resolve_write(server: Server, info: ThisRun, user: User, request: Request) -> Response:
    """Settle a write in doubt: give its `output`, or `"performed": false`."""
    body = await read(request, bodies.Resolve)
    run = await server.runtime.resolve(
        info.id, body.given("output"), performed=body.performed, seq=body.seq, by=user
    )
    return reply({"run": run.id, "resolved": True, "status": run.status})


@_post("/runs/{run_id}/abandon", bodies.Abandon, 200, replies.Abandoned)
async def abandon_run(server: Server, info: ThisRun, user: User, request: Request) -> Response:
    reason = (await read(request, bodies.Abandon)).reason
    run = await server.runtime.abandon(info.id, reason, by=user)
    # A write that was under way may be recorded after the end.
    ends = [e.seq for e in await server.runtime.history(run.id) if e.kind == "RunAbandoned"]
    seq = ends[0] if ends else run.event_count
    return reply({"run": run.id, "abandoned": True, "appended_seq": seq, "status": run.status})


@_post(
    "/runs/{run_id}/fork",
    bodies.Fork,
    201,
    replies.Receipt,
    responses={200: {"model": replies.ForkPlan, "description": "The plan, for a dry run."}},
)
async def fork_run(server: Server, info: ThisRun, user: User, request: Request) -> Response:
    """Copy a run up to a node or a call, and go on from there."""
    body, runtime = await read(request, bodies.Fork), server.runtime
    points = [point for point in (body.from_node, body.from_seq) if point is not None]
    if len(points) != 1:
        raise InvalidValue("Say where to fork with `from_node` or with `from_seq`.")
    choices: dict[str, Any] = {
        "acknowledge_writes": body.acknowledge_writes or (),
        "replace": bool(body.replace),
        "alongside": body.alongside or (),
    }
    if body.dry_run:
        plan = await runtime.fork(info.id, points[0], dry_run=True, **choices)
        return reply(plan.to_dict())
    child = await runtime.fork(
        info.id, points[0], new_id=body.run_id, by=user, detach=True, **choices
    )
    origin = fork_origin((await runtime.history(child.id))[0])
    return reply({"run": child.id, "status": "running", "forked_from": origin}, 201)


async def _start(
    server: Control, program: Any, body: bodies.Start, options: dict[str, Any]
) -> Response:
    runtime = server.runtime
    server.preflight(program, options["budgets"])
    run = await runtime.start(program, body.input, run_id=body.run_id, detach=True, **options)
    return reply({"run": run.id, "status": "running"}, 201)


def _driving(run_id: str) -> Response:
    return reply({"run": run_id, "status": "running", "outcome": "driving"}, 202)
