"""Following runs: their committed events and the text of their replies, from any process.

A reader learns of events by looking at its run's row. This runtime tells it when to look if it
drives the run, and otherwise it polls. Text is pushed to it: from `on_text` if the run is driven
here, and otherwise by the `TextWatcher`, from what the driver's `TextWriter` put into the store.
"""

from __future__ import annotations

import asyncio
import logging
import os
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from time import monotonic

from ..log import AnyEvent, Event
from ..specs import (
    AttemptRestarted,
    Committed,
    Observer,
    Store,
    StoreError,
    Tenure,
    TextDelta,
    TextKey,
)
from .speakers import LoadDocument, Speakers
from .text.replies import Live as Live
from .text.watcher import TextWatcher
from .text.writer import Committing, TextWriter

POLL_SECONDS = 0.05
_IDLE_POLLS_PER_SECOND = 200  # For all of a runtime's idle streams together.
_MAX_BACKLOG = 10_000
_MAX_UNFOLDED = 100

logger = logging.getLogger("salvor")


class Subscription:
    """One reader's view of one run. Nothing here ever makes the run wait."""

    def __init__(self, run_id: str, wants_text: bool) -> None:
        self.run_id, self.wants_text = run_id, wants_text
        self.text: deque[Live] = deque()
        self.active_at = monotonic()  # When it last had text or an event.
        self._notified = False
        self._changed = asyncio.Event()

    def notify(self) -> None:
        """Have the reader look at its run."""
        self._notified = True
        self._changed.set()

    def push(self, item: Live) -> None:
        if len(self.text) >= _MAX_BACKLOG:
            self._merge()
        self.text.append(item)
        self.active_at = monotonic()
        self._changed.set()

    def saw_events(self) -> None:
        self.active_at = monotonic()

    async def pause(self, seconds: float = POLL_SECONDS) -> bool:
        """Wait for text, or for a reason to look at the run. Returns whether to look."""
        try:
            async with asyncio.timeout(seconds):
                await self._changed.wait()
        except TimeoutError:
            self._notified = True
        self._changed.clear()
        look, self._notified = self._notified, False
        return look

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
    intents: dict[int, AnyEvent] = field(default_factory=dict)  # Of its open model calls.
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
        self._streams = 0
        # These exist while the runtime is open, if its store has a buffer for text.
        self._writer: TextWriter | None = None
        self._watcher: TextWatcher | None = None

    @asynccontextmanager
    async def sharing_text(self, store: Store, committing: Committing) -> AsyncIterator[None]:
        """Exchange text with the other processes of the store."""
        if (buffer := store.open_text()) is None:
            yield
            return
        writer = self._writer = TextWriter(store, buffer, committing)
        watcher = self._watcher = TextWatcher(buffer)
        process = os.getpid()
        try:
            yield
        finally:
            self._writer = self._watcher = None
            if os.getpid() == process:  # A forked child leaves its parent's text alone.
                async with aclosing(buffer):
                    await watcher.close()
                    await writer.close()

    @contextmanager
    def follow(self, run_id: str, text: bool = False) -> Iterator[Subscription]:
        subscription = Subscription(run_id, text)
        driven = self._driven.get(run_id)
        for _, pieces in sorted(driven.under_way.items()) if driven and text else ():
            subscription.push(_joined(pieces))
        self._by_run.setdefault(run_id, []).append(subscription)
        self._streams += text
        try:
            yield subscription
        finally:
            self._streams -= text
            self._by_run[run_id].remove(subscription)
            if not self._by_run[run_id]:
                del self._by_run[run_id]
            if text and self._watcher is not None:
                self._watcher.watch(subscription, ())

    def watch(
        self,
        subscription: Subscription,
        intents: Collection[AnyEvent],
        next_seq: int,
        resting: bool,
    ) -> float:
        """Get a stream the text of these open calls. Returns how long it may wait to look again.

        Where there are many streams, those of quiet runs doze, and text wakes them.
        """
        seconds = self._streams / _IDLE_POLLS_PER_SECOND
        if not resting:
            seconds = min(seconds, (monotonic() - subscription.active_at) / 4)
        if self._watcher is not None:
            driven = self._driven.get(subscription.run_id)
            elsewhere = [each for each in intents if not (driven and each.seq in driven.intents)]
            self._watcher.watch(
                subscription, elsewhere, next_seq if seconds > POLL_SECONDS else None
            )
        return max(seconds, POLL_SECONDS)

    async def forget_text(self, run_ids: Collection[str]) -> None:
        """Remove what dead drivers have left of the text of runs that are now deleted."""
        if self._writer is not None and run_ids:
            await self._writer.sweep(set(run_ids))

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
        if driven := self._driven.pop(run_id, None):
            for seq in list(driven.under_way):
                self._end_text(run_id, seq, driven)
        self.notify(run_id)

    def on_events(self, events: Committed) -> None:
        driven = self._state_of(events[0].run_id)
        earlier = events.tenure.earlier
        if driven.speakers is None or driven.tenure is not events.tenure:
            driven.tenure, driven.speakers = events.tenure, Speakers()
            driven.unfolded = list(earlier)
            if self._writer is not None and (left := _open_calls(events.tenure)):
                self._writer.drop(left)
            while driven.early:
                self._tell_observers(driven.early.pop(0), driven)
        driven.unfolded += events[max(events.tenure.length - events[0].seq, 0) :]
        if len(driven.unfolded) > len(earlier) + _MAX_UNFOLDED:
            driven.fold()
        for seq in _track_intents(driven.intents, events):
            self._end_text(events[0].run_id, seq, driven)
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
        if isinstance(item, AttemptRestarted):
            self._end_text(item.run_id, item.seq, driven)
        elif pieces := driven.under_way.get(item.seq):
            pieces.append(item)
        elif intent := driven.intents.get(item.seq):
            pieces = driven.under_way[item.seq] = [item]
            if self._writer is not None:
                self._writer.begin(intent, pieces)
        for subscription in self._by_run.get(item.run_id, ()):
            if subscription.wants_text:
                subscription.push(item)
        if driven.speakers is None:
            driven.early.append(item)
        else:
            self._tell_observers(item, driven)

    def _end_text(self, run_id: str, seq: int, driven: _Driven) -> None:
        if driven.under_way.pop(seq, None) and self._writer is not None:
            self._writer.end(run_id, seq)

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


async def text_only(stream: AsyncGenerator[AnyEvent | Live]) -> AsyncGenerator[Live]:
    async with aclosing(stream):
        async for item in stream:
            if not isinstance(item, Event):
                yield item


def _labelled(item: Live, speakers: Speakers) -> Live | None:
    """None if its call has been closed since, which the log then says."""
    speaker = speakers.of(item.seq)
    return speaker and replace(item, agent=speaker.agent, internal=speaker.internal)


def _open_calls(tenure: Tenure) -> list[TextKey]:
    """The model calls that a log leaves open, whose driver may have died with text in the store."""
    calls = (call for call in tenure.open_calls if call.kind == "ModelCallRequested")
    return [TextKey(call.run_id, call.seq) for call in calls]


def _track_intents(intents: dict[int, AnyEvent], events: Sequence[AnyEvent]) -> list[int]:
    """Keep `intents` to the model calls that are open. Returns those that these events close."""
    closed = []
    for event in events:
        if event.kind == "ModelCallRequested":
            intents[event.seq] = event
        elif event.kind == "ModelCallCompleted" or event.kind == "ModelCallFailed":
            intents.pop(event.payload["seq"], None)
            closed.append(event.payload["seq"])
    return closed


def _joined(pieces: list[TextDelta]) -> TextDelta:
    return replace(pieces[0], text="".join(piece.text for piece in pieces))
