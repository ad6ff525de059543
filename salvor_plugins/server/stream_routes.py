"""A run as server-sent events.

A frame's id says where the stream is: the `seq` of the last event, and then how many characters
have been sent of each reply that is unfinished, as in `7,4:120,6:35`.
"""

import asyncio
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from time import monotonic
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query
from fastapi.responses import StreamingResponse
from starlette.types import Send

from salvor_core import AnyEvent, Event, Json, SalvorError, State
from salvor_core.specs import AttemptRestarted, StoreUnavailable, TextDelta
from salvor_core.toolkit import ordered_json

from .control import Control, Server, ThisRun

router = APIRouter(tags=["streams"], prefix="/runs/{run_id}")

_FRAME = {"type": "object", "required": ["data"], "properties": {"data": {"type": "string"}}}
_STREAM = {"schema": {"type": "array", "items": _FRAME}, "itemSchema": _FRAME}
_FRAMES: dict[int | str, Any] = {200: {"content": {"text/event-stream": _STREAM}}}

_TICK_SECONDS = 0.25
_IDLE_TICK_SECONDS = 1.0  # Well within the time that a closing server gives its requests.
_KEEP_ALIVE_SECONDS = 15.0
_LONGEST_HELD_PAUSE = 4.0
_BATCH = 256
_UNDER_WAY = (State.RUNNING, State.AWAITING_MODEL, State.AWAITING_TOOL)
# JSON may hold these as they are, but Python clients end a line at them.
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")
_FRAME_ID = re.compile("([0-9]{1,20})((?:,[0-9]{1,20}:[0-9]{1,20})*)")

Offset = Annotated[
    int | None, Query(ge=0, description="Characters to skip of the reply at `from_seq`.")
]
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


@dataclass
class _Cursor:
    """What a client has been sent."""

    next_seq: int
    offsets: dict[int, int] = field(default_factory=dict)  # By the `seq` of an unfinished reply.

    def advance(self, item: AnyEvent | TextDelta | AttemptRestarted) -> None:
        if isinstance(item, TextDelta):
            self.offsets[item.seq] = item.offset + len(item.text)
        elif isinstance(item, AttemptRestarted):
            self.offsets.pop(item.seq, None)
        else:
            self.next_seq = item.seq + 1
            if item.kind == "ModelCallCompleted" or item.kind == "ModelCallFailed":
                self.offsets.pop(item.payload["seq"], None)

    def __str__(self) -> str:
        replies = "".join([f",{seq}:{offset}" for seq, offset in self.offsets.items()])
        return f"{self.next_seq - 1}{replies}"


async def _resumed(last_event_id: Annotated[str, Header()] = "") -> _Cursor | None:
    if not (match := _FRAME_ID.fullmatch(last_event_id)):
        return None
    replies = (reply.split(":") for reply in match[2].split(",")[1:])
    return _Cursor(int(match[1]) + 1, {int(seq): int(offset) for seq, offset in replies})


FromSeq = Annotated[int, Query(ge=0)]
Resumed = Annotated[_Cursor | None, Depends(_resumed)]


@router.get("/events", response_class=EventStream, responses=_FRAMES)
async def stream_events(
    server: Server,
    info: ThisRun,
    resumed: Resumed,
    from_seq: FromSeq = 0,
    until_ended: UntilEnded = False,
) -> EventStream:
    """One frame for each event, then a frame named `end` once the run has ended or rests."""
    cursor = _Cursor(resumed.next_seq if resumed else from_seq)
    return EventStream(_Tail(server, info.id, cursor, until_ended, with_text=False).chunks())


@router.get("/live", response_class=EventStream, responses=_FRAMES)
async def stream_events_and_text(
    server: Server,
    info: ThisRun,
    resumed: Resumed,
    from_seq: FromSeq = 0,
    offset: Offset = None,
    until_ended: UntilEnded = False,
    sub_agents: SubAgents = False,
) -> EventStream:
    """The same, with `text` and `restart` frames for model replies as they are written."""
    cursor = resumed or _Cursor(from_seq, {from_seq: offset} if offset else {})
    start = resumed.offsets if resumed else offset
    tail = _Tail(
        server, info.id, cursor, until_ended, with_text=True, sub_agents=sub_agents, offset=start
    )
    return EventStream(tail.chunks())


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
        cursor: _Cursor,
        until_ended: bool,
        with_text: bool,
        sub_agents: bool = False,
        offset: int | dict[int, int] | None = None,
    ) -> None:
        self._server, self._runtime, self._run_id = server, server.runtime, run_id
        self._cursor, self._until_ended, self._with_text = cursor, until_ended, with_text
        self._sub_agents, self._offset = sub_agents, offset
        self._held_pause = _TICK_SECONDS
        self._frames: asyncio.Queue[str] = asyncio.Queue(_BATCH)

    async def chunks(self) -> AsyncGenerator[str]:
        steps = [self._follow]
        if self._server.work and not self._until_ended:
            steps.append(self._end_if_held)
        readers, sent_at = [asyncio.create_task(self._repeat(step)) for step in steps], monotonic()
        try:
            while not self._server.closing:
                idle = monotonic() - sent_at > _IDLE_TICK_SECONDS
                if batch := await self._next_batch(_IDLE_TICK_SECONDS if idle else _TICK_SECONDS):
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

    async def _next_batch(self, patience: float) -> list[str]:
        try:
            async with asyncio.timeout(patience):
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
        cursor = self._cursor
        items = self._runtime.stream(
            self._run_id,
            cursor.next_seq,
            offset=self._offset,
            until_ended=self._until_ended,
            sub_agents=self._sub_agents,
        )
        async with aclosing(items):
            async for item in items:
                if isinstance(item, Event):
                    cursor.advance(item)
                    self._held_pause = _TICK_SECONDS
                    await self._frames.put(_lines(f"id: {cursor}", item.to_json()))
                elif self._with_text:
                    cursor.advance(item)
                    name = "text" if isinstance(item, TextDelta) else "restart"
                    await self._frames.put(_frame(f"event: {name}\nid: {cursor}", vars(item)))
        if self._with_text:  # If the run goes on after all, so does the text.
            self._offset = cursor.offsets
        return await self._end()

    async def _end(self) -> str | None:
        """The `end` frame, or None if the run has more events than have been read."""
        run = await self._server.read(await self._runtime.info(self._run_id))
        if run.event_count > self._cursor.next_seq or (run.driven and not run.state.terminal):
            return None
        detached = {"detached": True} if run.state in _UNDER_WAY else {}
        held = {"error": run.held} if run.held else {}
        return _frame("event: end", {"status": run.status, **detached, **held})

    async def _end_if_held(self) -> str | None:
        """End the stream of a held run. It stays runnable, so it would otherwise never end."""
        pause = self._held_pause  # It grows while the run is quiet, so an idle stream costs little.
        self._held_pause = min(pause * 1.5, _LONGEST_HELD_PAUSE)
        await asyncio.sleep(pause)
        try:
            return await self._end() if (await self._runtime.info(self._run_id)).held else None
        except SalvorError:  # The other reader meets it too, after the events that come first.
            return None


def _frame(field: str, data: Json) -> str:
    return _lines(field, ordered_json(data))


def _lines(field: str, data: str) -> str:
    escaped = _LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", data)
    return f"{field}\ndata: {escaped}\n\n"
