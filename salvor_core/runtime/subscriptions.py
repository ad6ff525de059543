"""Following runs: committed events from any process, and reply text from this one."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field, replace

from ..context import Reply
from ..log import AnyEvent, Event
from ..specs import AttemptRestarted, Committed, Observer, StoreError, Tenure, TextDelta
from .speakers import LoadDocument, Speakers

Live = TextDelta | AttemptRestarted

POLL_SECONDS = 0.05
_MAX_BACKLOG = 10_000
_MAX_UNFOLDED = 100

logger = logging.getLogger("salvor")


class Subscription:
    """One reader's view of one run. Nothing here ever makes the run wait."""

    def __init__(self) -> None:
        self.text: deque[Live] = deque()
        self._changed = asyncio.Event()

    def notify(self) -> None:
        self._changed.set()

    def push(self, item: Live) -> None:
        if len(self.text) >= _MAX_BACKLOG:
            self._merge()
        self.text.append(item)
        self.notify()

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
            self.text.extend(kept[:1] if restarts else ())
            if pieces := [item for item in kept if isinstance(item, TextDelta)]:
                self.text.append(_joined(pieces))


@dataclass
class _Driven:
    """What is known of a run while this runtime drives it."""

    tenure: Tenure | None = None
    speakers: Speakers | None = None  # From the first commit on.
    unfolded: list[AnyEvent] = field(default_factory=list)  # Most runs never ask who speaks.
    early: list[Live] = field(default_factory=list)  # Restarts that came before that commit.
    # The text so far of each call in flight, by intent, for readers who come late.
    under_way: dict[int, list[TextDelta]] = field(default_factory=dict)

    def fold(self) -> Speakers | None:
        if self.speakers is not None:
            for event in self.unfolded:
                self.speakers.apply(event)
            self.unfolded = []
        return self.speakers


class Subscriptions:
    """Passes on what this runtime commits and streams, to observers and to readers of one run."""

    def __init__(self) -> None:
        self.observers: list[Observer] = []
        self.text_observers: list[Callable[[Live], None]] = []
        self._by_run: dict[str, list[Subscription]] = {}
        self._driven: dict[str, _Driven] = {}

    @contextmanager
    def follow(self, run_id: str) -> Iterator[Subscription]:
        subscription = Subscription()
        driven = self._driven.get(run_id)
        for _, pieces in sorted(driven.under_way.items()) if driven else ():
            subscription.push(_joined(pieces))
        self._by_run.setdefault(run_id, []).append(subscription)
        try:
            yield subscription
        finally:
            self._by_run[run_id].remove(subscription)
            if not self._by_run[run_id]:
                del self._by_run[run_id]

    def observe(
        self, on_events: Observer | None, on_text: Callable[[Live], None] | None, sub_agents: bool
    ) -> Callable[[], None]:
        def relay(item: Live) -> None:
            if on_text and (sub_agents or not item.internal):
                on_text(item)

        def stop() -> None:
            self.observers = [o for o in self.observers if o is not on_events]
            self.text_observers = [o for o in self.text_observers if o is not relay]

        self.observers = self.observers + ([on_events] if on_events else [])
        self.text_observers = self.text_observers + ([relay] if on_text else [])
        return stop

    def notify(self, run_id: str) -> None:
        for subscription in self._by_run.get(run_id, ()):
            subscription.notify()

    def drive_ended(self, run_id: str) -> None:
        self._driven.pop(run_id, None)
        self.notify(run_id)

    def on_events(self, events: Committed) -> None:
        driven = self._state_of(events[0].run_id)
        earlier = events.tenure.earlier
        if driven.speakers is None or driven.tenure is not events.tenure:
            driven.tenure, driven.speakers = events.tenure, Speakers()
            driven.unfolded = list(earlier)
            while driven.early:
                self._tell_observers(driven.early.pop(0), driven)
        driven.unfolded += events[max(len(earlier) - events[0].seq, 0) :]
        if len(driven.unfolded) > len(earlier) + _MAX_UNFOLDED:
            driven.fold()
        for event in events if driven.under_way else ():
            if event.kind == "ModelCallCompleted":
                driven.under_way.pop(event.payload["seq"], None)
        if self._by_run:
            self.notify(events[0].run_id)
        for observer in self.observers:
            try:
                observer(events)
            except Exception:
                logger.exception("An event observer failed")

    async def before_model_call(self, load: LoadDocument, run_id: str) -> None:
        """`on_text` cannot wait for the documents that name a speaker, so they are loaded first."""
        if (speakers := self._state_of(run_id).fold()) and speakers.missing:
            with suppress(StoreError):  # The model has not failed, and the next commit reports it.
                await speakers.fetch(load)

    def on_text(self, item: Live) -> None:
        driven = self._state_of(item.run_id)
        if isinstance(item, TextDelta):
            driven.under_way.setdefault(item.seq, []).append(item)
        else:
            driven.under_way.pop(item.seq, None)
        for subscription in self._by_run.get(item.run_id, ()):
            subscription.push(item)
        if driven.speakers is None:
            driven.early.append(item)
        else:
            self._tell_observers(item, driven)

    def _state_of(self, run_id: str) -> _Driven:
        return self._driven.get(run_id) or self._driven.setdefault(run_id, _Driven())

    def _tell_observers(self, item: Live, driven: _Driven) -> None:
        speakers = driven.fold() if self.text_observers else None
        if speakers and (labelled := _labelled(item, speakers)):
            for observer in self.text_observers:
                try:
                    observer(labelled)
                except Exception:
                    logger.exception("A text observer failed")


async def with_speakers(
    stream: AsyncGenerator[AnyEvent | Live],
    load: LoadDocument,
    from_seq: int,
    sub_agents: bool,
) -> AsyncGenerator[AnyEvent | Live]:
    """Say whose each piece of text is, and leave out what is internal unless `sub_agents`.

    `stream` must begin with the run's first event. Events before `from_seq` are not passed on.
    """
    speakers = Speakers()
    async with aclosing(stream):
        async for item in stream:
            if isinstance(item, Event):
                speakers.apply(item)
                if speakers.missing:
                    await speakers.fetch(load)
                if item.seq >= from_seq:
                    yield item
            elif (text := _labelled(item, speakers)) and (sub_agents or not text.internal):
                yield text


async def with_recorded_text(
    stream: AsyncGenerator[AnyEvent | Live],
) -> AsyncGenerator[AnyEvent | Live]:
    """Fill in, from each recorded reply and just before its event, what did not come live."""
    shown: dict[int, list[str]] = {}
    async with aclosing(stream):
        async for item in stream:
            if isinstance(item, TextDelta):
                shown.setdefault(item.seq, []).append(item.text)
            elif isinstance(item, AttemptRestarted):
                if not shown.pop(item.seq, None):
                    continue
            elif item.kind in ("ModelCallCompleted", "ModelCallFailed"):
                seq, whole = item.payload["seq"], ""
                if item.kind == "ModelCallCompleted":
                    whole = Reply(item.payload["response"], item).text
                start = "".join(shown.pop(seq, ()))
                if not whole.startswith(start):  # Another process has closed or finished the call.
                    start = ""
                    yield AttemptRestarted(item.run_id, seq, item.lane)
                if rest := whole.removeprefix(start):
                    yield TextDelta(item.run_id, seq, item.lane, rest, offset=len(start))
            yield item


async def text_only(stream: AsyncGenerator[AnyEvent | Live]) -> AsyncGenerator[Live]:
    async with aclosing(stream):
        async for item in stream:
            if not isinstance(item, Event):
                yield item


def _labelled(item: Live, speakers: Speakers) -> Live | None:
    """None if its call has been closed since, which the log then says."""
    speaker = speakers.of(item.seq)
    return speaker and replace(item, agent=speaker.agent, internal=speaker.internal)


def _joined(pieces: list[TextDelta]) -> TextDelta:
    return replace(pieces[0], text="".join(piece.text for piece in pieces))
