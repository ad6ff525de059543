"""A support chat. Replies are streamed, and a large refund waits for a manager.

Run `uvicorn support_chat:app` in this folder. It has no sign-in: put your own in front of it.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import stand_in
from fastapi import Body, Depends, FastAPI, Header, Request
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import PositiveInt
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

import salvor_core as salvor
from salvor_core import Agent, Runtime, SalvorError, TextDelta, ToolCall, ToolError, Wait, tool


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
        return await db.scalar(query, {"key": call.idempotency_key}) or salvor.NOT_PERFORMED


agent = Agent(
    "claude-sonnet-5-6",
    "You are a shop's support agent. Look up the customer's orders before you refund one.",
    name="support",
    tools=[list_orders, refund],
)
pool = create_async_engine(stand_in.shop_database())
runtime = Runtime.open(agents=[agent], deps=pool, client=stand_in.support())


@asynccontextmanager
async def open_runtime() -> AsyncIterator[Runtime]:
    """Also serves the command line: `salvor --app support_chat:open_runtime waits`."""
    try:
        async with runtime:
            yield runtime
    finally:
        await pool.dispose()


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with open_runtime():
        runtime.work_in_background()  # Runs `work()`, which also picks up what a crash left.
        yield


app = FastAPI(lifespan=lifespan)


@app.put("/chats/{customer}/{id}")
async def say(customer: str, id: str, message: Annotated[str, Body(embed=True)]) -> str:
    """Return the run that answers. The page gives each message an id, so a double click is safe."""
    labels = {"customer": customer}
    run = await runtime.send(agent, customer, message, message_id=id, labels=labels, detach=True)
    return run.id


@app.get("/replies/{run_id}", response_class=EventSourceResponse)
async def reply(
    run: Annotated[
        salvor.RunInfo, Depends(runtime.info)
    ],  # For a 404, before the stream has begun.
    last_event_id: Annotated[str, Header(pattern=r"^\d+:\d+$")] = "0:0",
) -> AsyncIterator[ServerSentEvent]:
    """Stream a reply. A browser that loses the connection goes on where it was."""
    seq, offset = map(int, last_event_id.split(":"))
    async for item in runtime.stream_text(run.id, from_seq=seq, offset=offset, until_ended=True):
        if isinstance(item, TextDelta):
            yield ServerSentEvent(data=item.text, id=f"{item.seq}:{item.offset + len(item.text)}")
        else:
            yield ServerSentEvent(event="restart", data="", id=f"{item.seq}:0")
    yield ServerSentEvent(event="end", data=(await runtime.info(run.id)).state)


@app.get("/approvals")
async def approvals() -> list[Wait]:
    return [wait for wait in await runtime.waits() if wait.kind == "approval"]


@app.post("/approvals/{run_id}/{wait}")
async def decide(run_id: str, wait: int, approved: bool, manager: str) -> None:
    await runtime.resume(run_id, {"approved": approved}, wait=wait, by=manager, detach=True)


@app.exception_handler(SalvorError)
async def refuse(request: Request, error: SalvorError) -> JSONResponse:
    status = {"bad_request": 400, "unknown_run": 404, "run_exists": 409, "wrong_state": 409}
    return JSONResponse({"code": error.code, "detail": str(error)}, status.get(error.code, 500))
