"""A support chat. Replies are streamed, and a large refund waits for a manager.

Run `uvicorn support_chat:app` in this folder. It has no sign-in: put your own in front of it.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import stand_in
from fastapi import Body, Depends, FastAPI, Request
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import PositiveInt
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from salvor_core import (
    NOT_PERFORMED,
    Agent,
    Runtime,
    SalvorError,
    TextDelta,
    ToolCall,
    ToolError,
    Wait,
    tool,
)


@tool(effect="read")
async def list_orders(call: ToolCall[AsyncEngine]) -> dict[str, int]:
    """List the customer's orders, with the cents that each one cost."""
    query = text("SELECT id, cents FROM orders WHERE customer = :customer")
    async with call.deps.connect() as db:
        return {row.id: row.cents for row in await db.execute(query, call.labels)}


@tool(effect="write", approval=lambda cents: cents > 5000)
async def refund(order_id: str, cents: PositiveInt, call: ToolCall[AsyncEngine]) -> str:
    """Refund an order, or part of it."""
    insert = text("""
        INSERT INTO refunds SELECT :key, id, :cents FROM orders
        WHERE id = :id AND customer = :customer
        AND cents >= :cents + (SELECT coalesce(sum(cents), 0) FROM refunds WHERE order_id = :id)
    """)
    values = {"key": call.idempotency_key, "id": order_id, "cents": cents, **call.labels}
    async with call.deps.begin() as db:
        if not (await db.execute(insert, values)).rowcount:
            raise ToolError("the customer has no such order with that much left to refund")
    return "refunded"


@refund.reconcile
async def find_refund(call: ToolCall[AsyncEngine]) -> object:
    query = text("SELECT 'refunded' FROM refunds WHERE key = :key")
    async with call.deps.connect() as db:
        return await db.scalar(query, {"key": call.idempotency_key}) or NOT_PERFORMED


agent = Agent(
    "claude-sonnet-5-6",
    "You are a shop's support agent. Look up the customer's orders before you refund one.",
    name="support",
    tools=[list_orders, refund],
)


@asynccontextmanager
async def open_runtime() -> AsyncIterator[Runtime]:
    """Also serves the command line: `salvor --app support_chat:open_runtime waits`."""
    pool = create_async_engine(stand_in.shop_database())
    try:
        async with Runtime.open(agents=[agent], deps=pool, client=stand_in.support()) as runtime:
            yield runtime
    finally:
        await pool.dispose()


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with open_runtime() as runtime:
        runtime.work_in_background()  # Runs `work()`, which also picks up what a crash left.
        app.state.runtime = runtime
        yield


app = FastAPI(lifespan=lifespan)
Salvor = Annotated[Runtime, Depends(lambda: app.state.runtime)]


@app.post("/chats/{customer}")
async def say(customer: str, message: Annotated[str, Body(embed=True)], runtime: Salvor) -> str:
    """Add a message to the customer's conversation, and return the id of the run that answers."""
    labels = {"customer": customer}
    latest = await runtime.list(labels=labels, newest_first=True, limit=1)
    after = latest[0].id if latest else None
    return (await runtime.start(agent, message, labels=labels, after=after, detach=True)).id


async def exists(run_id: str, runtime: Salvor) -> None:
    await runtime.info(run_id)  # Once a stream has begun, it is too late for a 404.


@app.get("/replies/{run_id}", response_class=EventSourceResponse, dependencies=[Depends(exists)])
async def reply(run_id: str, runtime: Salvor) -> AsyncIterator[ServerSentEvent]:
    """Stream a reply from its start, however late or often the browser connects."""
    async for item in runtime.stream_text(run_id):
        if isinstance(item, TextDelta):
            yield ServerSentEvent(event="text", id=str(item.seq), data=item.text)
        else:
            yield ServerSentEvent(event="restart", id=str(item.seq), data="")
    yield ServerSentEvent(event="state", data=(await runtime.get(run_id)).state)


@app.get("/approvals")
async def approvals(runtime: Salvor) -> list[Wait]:
    return [wait for wait in await runtime.waits() if wait.kind == "approval"]


@app.post("/approvals/{run_id}/{wait}")
async def decide(run_id: str, wait: int, approved: bool, manager: str, runtime: Salvor) -> None:
    await runtime.resume(run_id, {"approved": approved}, wait=wait, by=manager, detach=True)


@app.exception_handler(SalvorError)
async def refuse(request: Request, error: SalvorError) -> JSONResponse:
    status = {"unknown_run": 404, "wrong_state": 409}.get(error.code, 500)
    return JSONResponse({"code": error.code, "detail": str(error)}, status)
