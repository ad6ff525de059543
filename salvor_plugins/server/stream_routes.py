"""A run as server-sent events."""

import asyncio
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from time import monotonic
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query
from fastapi.responses import StreamingResponse
from starlette.types import Send

from salvor_core import Event, Json, SalvorError, State
from salvor_core.specs import StoreUnavailable, TextDelta
from salvor_core.toolkit import ordered_json

from .control import Control, Server, ThisRun

router = APIRouter(tags=["streams"], prefix="/runs/{run_id}")

_FRAME = {"type": "object", "required": ["data"], "properties": {"data": {"type": "string"}}}
_STREAM = {"schema": {"type": "array", "items": _FRAME}, "itemSchema": _FRAME}
_FRAMES: dict[int | str, Any] = {200: {"content": {"text/event-stream": _STREAM}}}

_TICK_SECONDS = 0.25
_KEEP_ALIVE_SECONDS = 15.0
_BATCH = 256
_UNDER_WAY = (State.RUNNING, State.AWAITING_MODEL, State.AWAITING_TOOL)
# JSON may hold these as they are, but Python clients end a line at them.
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")

UntilEnded = Annotated[bool, Query(description="Stay open while the run is parked.")]
SubAgents = Annotated[bool, Query(description="Also the text of sub-agents and branch nodes.")]


class EventStream(StreamingResponse):
    media_type = "text/event-stream"

    def __init__(self, content: AsyncGenerator[str], status_code: int = 200) -> None:
        super().__init__(content, status_code, {"X-Accel-Buffering": "no"})
        self._content = content

    async def stream_response(self, send: Send) -> None:
        async with aclosing(self._content):  # Or a client that left in mid-send leaves it open.
            await super().stream_response(send)


async def _cursor(
    from_seq: Annotated[int, Query(ge=0)] = 0, last_event_id: Annotated[str, Header()] = ""
) -> int:
    return int(last_event_id) + 1 if re.fullmatch("[0-9]{1,20}", last_event_id) else from_seq


Cursor = Annotated[int, Depends(_cursor)]


@router.get("/events", response_class=EventStream, responses=_FRAMES)
async def stream_events(
    server: Server, info: ThisRun, cursor: Cursor, until_ended: UntilEnded = False
) -> EventStream:
    """One frame for each event, then a frame named `end` once the run has ended or rests."""
    return EventStream(_Tail(server, info.id, cursor, until_ended, with_text=False).chunks())


@router.get("/live", response_class=EventStream, responses=_FRAMES)
async def stream_events_and_text(
    server: Server,
    info: ThisRun,
    cursor: Cursor,
    until_ended: UntilEnded = False,
    sub_agents: SubAgents = False,
) -> EventStream:
    """The same, with `text` and `restart` frames for model replies as they are written."""
    return EventStream(
        _Tail(server, info.id, cursor, until_ended, with_text=True, sub_agents=sub_agents).chunks()
    )


class _Last(str):
    """The frame after which a stream closes. If it is empty, the client will reconnect."""


class _Tail:
    """Follows one run for one client.

    Background tasks read the run and queue the frames. So frames go out in batches, and a slow
    store does not delay those that are ready.
    """

    def __init__(
        self,
        server: Control,
        run_id: str,
        cursor: int,
        until_ended: bool,
        with_text: bool,
        sub_agents: bool = False,
    ) -> None:
        self._server, self._runtime, self._run_id = server, server.runtime, run_id
        self._cursor, self._until_ended, self._with_text = cursor, until_ended, with_text
        self._sub_agents = sub_agents
        self._frames: asyncio.Queue[str] = asyncio.Queue(_BATCH)

    async def chunks(self) -> AsyncGenerator[str]:
        steps = [self._follow]
        if self._server.work and not self._until_ended:
            steps.append(self._end_if_held)
        readers, sent_at = [asyncio.create_task(self._repeat(step)) for step in steps], monotonic()
        try:
            while not self._server.closing:
                if batch := await self._next_batch():
                    yield "".join(batch)
                    if isinstance(batch[-1], _Last):
                        return
                elif monotonic() - sent_at > _KEEP_ALIVE_SECONDS:
                    yield ": waiting\n\n"
                else:
                    for reader in filter(asyncio.Task.done, readers):
                        reader.result()  # Raises if it died.
                    continue
                sent_at = monotonic()
        finally:
            for reader in readers:
                reader.cancel()

    async def _next_batch(self) -> list[str]:
        try:
            async with asyncio.timeout(_TICK_SECONDS):
                batch = [await self._frames.get()]
        except TimeoutError:
            return []
        while not (self._frames.empty() or isinstance(batch[-1], _Last)):
            batch.append(self._frames.get_nowait())
        return batch

    async def _repeat(self, step: Callable[[], Awaitable[str | None]]) -> None:
        """Run a step again and again, until it gives the last frame."""
        try:
            while (last := await step()) is None:
                pass
        except StoreUnavailable:  # An `end` would tell clients to give up on a run that goes on.
            last = ""
        except SalvorError as error:
            last = _frame("event: end", {"error": str(error)})
        await self._frames.put(_Last(last))

    async def _follow(self) -> str | None:
        items: Any = self._runtime.stream(
            self._run_id, self._cursor, until_ended=self._until_ended, sub_agents=self._sub_agents
        )
        async with aclosing(items):
            async for item in items:
                if isinstance(item, Event):
                    await self._frames.put(_lines(f"id: {item.seq}", item.to_json()))
                    self._cursor = item.seq + 1
                elif self._with_text:
                    name = "text" if isinstance(item, TextDelta) else "restart"
                    await self._frames.put(_frame(f"event: {name}", vars(item)))
        return await self._end()

    async def _end(self) -> str | None:
        """The `end` frame, or None if the run has more events than have been read."""
        run = await self._server.read(await self._runtime.info(self._run_id))
        if run.event_count > self._cursor or (run.driven and not run.state.terminal):
            return None
        detached = {"detached": True} if run.state in _UNDER_WAY else {}
        held = {"error": run.held} if run.held else {}
        return _frame("event: end", {"status": run.status, **detached, **held})

    async def _end_if_held(self) -> str | None:
        """End the stream of a held run. It stays runnable, so it would otherwise never end."""
        await asyncio.sleep(_TICK_SECONDS)
        try:
            return await self._end() if (await self._runtime.info(self._run_id)).held else None
        except SalvorError:  # The other reader meets it too, after the events that come first.
            return None


def _frame(field: str, data: Json) -> str:
    return _lines(field, ordered_json(data))


def _lines(field: str, data: str) -> str:
    escaped = _LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", data)
    return f"{field}\ndata: {escaped}\n\n"
