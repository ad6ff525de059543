"""Conversations that have a name.

The name is not in the path, where clients and proxies would rewrite one such as `a/../b`.
"""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from salvor_core import Json, State

from . import bodies, replies
from .control import Control, Server
from .wire import read, reply, takes, until_client_leaves

_OPEN = [state for state in State if not state.terminal]

router = APIRouter(tags=["conversations"], prefix="/messages")


@router.post("", status_code=201, response_model=replies.Sent, openapi_extra=takes(bodies.Send))
async def send_message(server: Server, request: Request) -> Response:
    """Add a message to a conversation. `waits` and `doubts` are what holds up its answer."""
    body = await read(request, bodies.Send)
    options, agent = body.options(), await server.registry.find(body.agent)
    server.preflight(agent, options["budgets"])
    run = await server.runtime.send(
        agent,
        body.conversation,
        body.message,
        if_busy=body.if_busy or "queue",
        message_id=body.message_id,
        messages=body.messages,
        detach=True,
        **options,
    )
    doubts = [] if run.state.terminal else (await _unsettled(server, body.conversation))["doubts"]
    waits = [wait.to_dict() for wait in run.waits]
    return reply({"run": run.id, "status": run.status, "waits": waits, "doubts": doubts}, 201)


@router.get("", response_model=replies.Conversation)
async def get_conversation(
    server: Server, request: Request, conversation: Annotated[str, Query(description="Its name.")]
) -> Response:
    """A conversation's messages, its latest run and what it waits for. A new name has none."""
    with until_client_leaves(request):
        messages = await server.runtime.conversation(conversation)
        labels = {"conversation": conversation}
        latest = await server.runtime.list(labels=labels, newest_first=True, limit=1)
        unfinished = await server.runtime.list(labels=labels, state=_OPEN)
        unsettled = await _unsettled(server, conversation)
    runs = {"run": latest[0].id if latest else None, "open_runs": [run.id for run in unfinished]}
    return reply({"messages": messages, **runs, **unsettled})


async def _unsettled(server: Control, name: str) -> dict[str, list[Json]]:
    infos = await server.runtime.list(labels={"conversation": name}, waiting=True)
    runs = [await server.read(info) for info in infos]
    return {
        "waits": [wait.to_dict() for run in runs for wait in run.waits],
        "doubts": [{**doubt.to_dict(), "run_id": run.id} for run in runs for doubt in run.doubts],
    }
