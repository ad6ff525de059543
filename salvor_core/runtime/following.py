"""Following runs: committed events from any process, and reply text from this one."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import replace

from ..context import Reply
from ..log import Event
from ..specs import AttemptRestarted, Committed, Observer, TextDelta

Live = TextDelta | AttemptRestarted

POLL_SECONDS = 0.05
_MAX_BACKLOG = 10_000

logger = logging.getLogger("salvor")


class Follower:
    """One reader's view of one run. Nothing here ever makes the run wait."""

    def __init__(self) -> None:
        self.text: deque[Live] = deque()
        self._changed = asyncio.Event()

    def nudge(self) -> None:
        self._changed.set()

    def push(self, item: Live) -> None:
        if len(self.text) >= _MAX_BACKLOG:
            self._merge()
        self.text.append(item)
        self.nudge()

    async def pause(self) -> None:
        """Until something happens here, or it is time to look for what happened elsewhere."""
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                await self._changed.wait()
        self._changed.clear()

    def _merge(self) -> None:
        """A slow reader gets fewer, longer pieces. The oldest calls' text is in the log anyway."""
        calls: dict[int, list[Live]] = {}
        for item in self.text:
            calls.setdefault(item.seq, []).append(item)
        self.text.clear()
        for items in list(calls.values())[-_MAX_BACKLOG // 4 :]:
            restarts = [i for i, item in enumerate(items) if isinstance(item, AttemptRestarted)]
            kept = items[restarts[-1] :] if restarts else items
            text = "".join(item.text for item in kept if isinstance(item, TextDelta))
            last = items[-1]
            self.text.extend(kept[:1] if restarts else ())
            self.text.extend([TextDelta(last.run_id, last.seq, last.lane, text)] if text else ())


class Followers:
    def __init__(self) -> None:
        self.observers: list[Observer] = []
        self.text_observers: list[Callable[[Live], None]] = []
        self._by_run: dict[str, list[Follower]] = {}
        # The text so far of each call in flight, by run and intent, for readers who come late.
        self._under_way: dict[str, dict[int, list[TextDelta]]] = {}

    @contextmanager
    def follow(self, run_id: str) -> Iterator[Follower]:
        follower = Follower()
        for _, pieces in sorted(self._under_way.get(run_id, {}).items()):
            follower.push(replace(pieces[0], text="".join(piece.text for piece in pieces)))
        self._by_run.setdefault(run_id, []).append(follower)
        try:
            yield follower
        finally:
            self._by_run[run_id].remove(follower)
            if not self._by_run[run_id]:
                del self._by_run[run_id]

    def observe(
        self, on_events: Observer | None, on_text: Callable[[Live], None] | None
    ) -> Callable[[], None]:
        def stop() -> None:
            self.observers = [o for o in self.observers if o is not on_events]
            self.text_observers = [o for o in self.text_observers if o is not on_text]

        self.observers = self.observers + ([on_events] if on_events else [])
        self.text_observers = self.text_observers + ([on_text] if on_text else [])
        return stop

    def nudge(self, run_id: str) -> None:
        for follower in self._by_run.get(run_id, ()):
            follower.nudge()

    def drive_ended(self, run_id: str) -> None:
        self._under_way.pop(run_id, None)
        self.nudge(run_id)

    def on_events(self, events: Committed) -> None:
        if calls := self._under_way.get(events[0].run_id):
            for event in events:
                if event.kind == "ModelCallCompleted":
                    calls.pop(event.payload["seq"], None)
        if self._by_run:
            self.nudge(events[0].run_id)
        for observer in self.observers:
            try:
                observer(events)
            except Exception:
                logger.exception("An event observer failed")

    def on_text(self, item: Live) -> None:
        calls = self._under_way.setdefault(item.run_id, {})
        if isinstance(item, TextDelta):
            calls.setdefault(item.seq, []).append(item)
        else:
            calls.pop(item.seq, None)
        for follower in self._by_run.get(item.run_id, ()):
            follower.push(item)
        for observer in self.text_observers:
            try:
                observer(item)
            except Exception:
                logger.exception("A text observer failed")


async def reply_text(stream: AsyncGenerator[Event | Live]) -> AsyncGenerator[Live]:
    """A stream's text alone, with what did not come live filled in from the recorded replies."""
    shown: dict[int, list[str]] = {}
    async with aclosing(stream):
        async for item in stream:
            if isinstance(item, TextDelta):
                shown.setdefault(item.seq, []).append(item.text)
                yield item
            elif isinstance(item, AttemptRestarted):
                if shown.pop(item.seq, None):
                    yield item
            elif item.kind in ("ModelCallCompleted", "ModelCallFailed"):
                seq, response = item.payload["seq"], item.payload.get("response")
                whole = Reply(response, item).text if response else ""
                start = "".join(shown.pop(seq, ()))
                if not whole.startswith(start):  # Another process made the call again.
                    start = ""
                    yield AttemptRestarted(item.run_id, seq, item.lane)
                if rest := whole.removeprefix(start):
                    yield TextDelta(item.run_id, seq, item.lane, rest)
