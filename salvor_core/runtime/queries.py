"""Reading runs without owning them."""

from __future__ import annotations

import asyncio
from collections.abc import (
    AsyncGenerator,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from time import monotonic
from typing import Any, TypeAlias

from ..journal import (
    ACTIVE,
    Loaded,
    LogCache,
    Summary,
    UnknownRun,
    find_row,
    head_of,
    load,
    load_from,
    load_whole,
    read_log,
    unseal_in_turns,
)
from ..log import GENESIS, AnyEvent, Head, RunState, State, TamperEvident
from ..specs import Clock, RunQuery, RunRow, Store
from ..values import InvalidValue
from .programs.loader import Programs
from .relatives import is_at_work
from .subscriptions import POLL_SECONDS, Subscription, Subscriptions
from .text.replies import Live, Replies
from .views import Run, RunInfo

Names: TypeAlias = str | Iterable[str] | None  # One, several, or none given.

_PAGE = 1000
_EVENTS_AT_ONCE = 500  # A reader that never waits must still let other work go on.
_START_TIMEOUT = 1.0  # Seconds for which a stream waits for a run that is only now being started.
_DAMAGED = Summary(
    state="running",
    writing=False,
    epoch=0,
    chain="",
    updated_at=0,
    input_tokens=0,
    output_tokens=0,
    cost_usd=0.0,
    steps=0,
    waits=0,
    held="its summary is damaged",
    started_at=0,
    kind="unknown",
    program="",
    name=None,
    forked_from=None,
    after=None,
    cache_tokens=0,
)


class Reader:
    """Gets, lists and follows runs. It takes no ownership, so it never delays a driver."""

    def __init__(
        self,
        store: Store,
        cache: LogCache,
        programs: Programs,
        subscriptions: Subscriptions,
        clock: Clock,
        is_active: Callable[[str], bool],
    ) -> None:
        self._store, self._programs, self._subscriptions = store, programs, subscriptions
        self._cache, self._clock, self._is_active = cache, clock, is_active

    async def log(self, run_id: str) -> tuple[RunRow, list[AnyEvent]]:
        row = await find_row(self._store, run_id)
        return row, await read_log(self._store, row)

    async def recent(self, run_id: str) -> tuple[RunRow, Loaded]:
        """Only what a replay and the fold need of a log. It must not be changed."""
        row = await find_row(self._store, run_id)
        return row, await load(self._store, row, self._cache)

    async def whole(self, run_id: str) -> Loaded:
        return await load_whole(self._store, await find_row(self._store, run_id))

    async def head(self, run_id: str) -> Head:
        return head_of((await self.recent(run_id))[1].log)

    async def since(self, run_id: str, seen: Loaded) -> list[AnyEvent]:
        """The events that have come after those."""
        row, seq = await find_row(self._store, run_id), seen.state.next_seq
        return (await unseal_in_turns(row, await self._store.read(run_id, seq), seq, seen.chain))[0]

    async def info(self, run_id: str) -> RunInfo:
        return info_of(await find_row(self._store, run_id))

    async def get(self, run_id: str) -> Run[Any]:
        row, loaded = await self.recent(run_id)
        return self.run_of(row, loaded.state)

    def run_of(self, row: RunRow, state: RunState) -> Run[Any]:
        summary = Summary.of(row)
        output_type = self._programs.output_type(state.head) if state.head else None
        self._programs.loans.release_if_over(row.run_id, summary)
        return Run(state, summary, row.driven, output_type)

    async def list(
        self,
        labels: Mapping[str, str],
        states: Collection[State] | None = None,
        waiting: bool = False,
        limit: int | None = None,
        after: str | None = None,
        newest_first: bool = False,
        keep: Callable[[RunInfo], object] | None = None,
    ) -> list[RunInfo]:
        # A driven run's state changes too often to index, so the store returns all of those.
        phases = None if states is None else [ACTIVE, *(state.value for state in states)]
        query = RunQuery(phases=phases, labels=labels, waiting=waiting, newest_first=newest_first)
        query.after = None if after is None else (await find_row(self._store, after)).position
        found: list[RunInfo] = []
        query.limit = _PAGE if limit is None or states else min(_PAGE, limit)
        while limit is None or len(found) < limit:
            rows = await self._store.runs(query)
            runs = (r for r in map(info_of, rows) if states is None or r.state in states)
            found += filter(keep, runs) if keep else runs
            if len(rows) < query.limit:
                break
            query.after, query.limit = rows[-1].position, _PAGE
        return found[:limit]

    def is_resting(self, row: RunRow) -> bool:
        """Whether nothing more will happen until somebody acts or some time passes."""
        if row.driven or self._is_active(row.run_id):
            return False
        return row.listing.due_at is None or row.listing.due_at > self._clock.now()

    async def wait(self, run_id: str, until_ended: bool) -> Run[Any]:
        with self._subscriptions.follow(run_id) as subscription:
            while True:
                row = await find_row(self._store, run_id)
                if await self._is_over(row, until_ended):
                    run = await self.get(run_id)
                    if run.event_count == row.next_seq:
                        return run
                await subscription.pause()

    async def stream(
        self, run_id: str, from_seq: int, until_ended: bool, replies: Replies
    ) -> AsyncGenerator[AnyEvent | Live]:
        """A run's events, and the text that `replies` shows, internal or not.

        Of those before `from_seq`, it may give only what says who is speaking.
        """
        seq, chain, give_up_at = 0, GENESIS, monotonic() + _START_TIMEOUT
        with self._subscriptions.follow(run_id, text=True) as subscription:
            await asyncio.sleep(0)  # A resume that was started as a task just now gets to begin.
            while True:
                try:
                    row = await find_row(self._store, run_id)
                except UnknownRun:
                    if seq or (monotonic() > give_up_at and not self._is_active(run_id)):
                        raise
                    replies.join_at(0)
                    await subscription.pause()
                    continue
                replies.join_at(row.next_seq)
                done = await self._is_over(row, until_ended)
                events: Sequence[AnyEvent] = ()
                if from_seq and not seq:
                    loaded = await load_from(self._store, row, self._cache, from_seq)
                    events, chain = loaded.log, loaded.chain
                elif row.next_seq > seq:
                    records = await self._store.read(run_id, seq)
                    events, chain = await unseal_in_turns(row, records, seq, chain)
                for count, event in enumerate(events, 1):
                    if not count % _EVENTS_AT_ONCE:
                        await asyncio.sleep(0)
                    # Text comes after its call's intent, and before its outcome.
                    for item in _text_before(event.seq, subscription, replies):
                        yield item
                    for item in replies.on_event(event):
                        yield item
                    yield event
                if events:
                    seq = row.next_seq
                    subscription.saw_events()
                intents = replies.intents if row.driven else ()
                pause = self._subscriptions.watch(subscription, intents, seq, self.is_resting(row))
                look_at, look = monotonic() + pause, False
                while not look:
                    for item in _text_before(seq, subscription, replies):
                        look_at = min(look_at, monotonic() + POLL_SECONDS)
                        yield item
                    if done:
                        return
                    left = look_at - monotonic()
                    look = left <= 0 or await subscription.pause(left)

    async def _is_over(self, row: RunRow, until_ended: bool) -> bool:
        """Whether somebody who follows the run has seen all that they asked for."""
        if until_ended:
            return self.is_resting(row) and info_of(row).state.terminal
        return not await is_at_work(self._store, row, self.is_resting)


def _text_before(seq: int, subscription: Subscription, replies: Replies) -> Iterator[Live]:
    while subscription.text and subscription.text[0].seq < seq:
        yield from replies.on_text(subscription.text.popleft())


def as_list(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def parse_states(state: Names) -> set[State] | None:
    try:
        return None if state is None else set(map(State, as_list(state)))
    except ValueError as error:
        raise InvalidValue(f"{error}; the states are {', '.join(State)}") from None


def info_of(row: RunRow) -> RunInfo:
    """A row as a listing shows it. A damaged run is shown as held, so that listing never fails."""
    try:
        return RunInfo(row.run_id, Summary.of(row), row.labels, row.next_seq, row.driven)
    except (TamperEvident, ValueError):
        return RunInfo(row.run_id, _DAMAGED, row.labels, row.next_seq, row.driven)
