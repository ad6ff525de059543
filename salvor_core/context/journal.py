"""The owner's end of one run's log: events go into a buffer, and commits make them durable.

An event has its position as soon as it is emitted, and `state` includes it at once. At most one
commit is in flight. When the store refuses it, the commit goes back into the buffer, the cause is
dealt with, and it is tried again; only then can buffered events be dropped or renumbered.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from ..journal import ACTIVE, OwnershipLost, Stop, Summary, read_log, summarize
from ..log import (
    CALL_NOTES,
    FORMAT,
    GENESIS,
    INTENTS,
    OUTCOMES,
    Event,
    RunState,
    renumber,
    seal,
    unseal,
)
from ..specs import (
    ClaimChange,
    ClaimTaken,
    Commit,
    Committed,
    Fenced,
    Listing,
    MailWaiting,
    Refusal,
    RunRow,
    StoreError,
    StoreUnavailable,
    Tenure,
)
from ..values import Json, decode, describe_exception, serialize
from .mail import Mailroom
from .services import Services
from .threads import still_running
from .writer import Writer

DROPPED = -1  # The `seq` of an intent that was taken back because its claim was lost.

_PATIENCE = 60.0  # Seconds for which a store that is unavailable is tried again, at least.
_FRESH = 1.0  # Seconds for which a commit proves that this driver still owns the run.


@dataclass(slots=True)
class _Flight:
    commit: Commit
    events: list[Event]
    claims: list[tuple[Event, ClaimChange]]
    waiters: list[asyncio.Future[None]]
    started: float


class Journal:
    def __init__(self, writer: Writer, services: Services, run_id: str) -> None:
        """For a run that its first commit creates. `load` is for one that exists."""
        self.run_id = run_id
        self.writer = writer
        self.services = services
        self.state = RunState()
        self.mailroom = Mailroom(self)
        self.buffer: list[Event] = []
        self.owes = False  # Whether the buffer holds something that must not wait for a call.
        self.runnable = False  # Whether the run has work left for whoever drives it next.
        self.retry_at: int | None = None
        self.held: str | None = None
        self.failure: BaseException | None = None
        self.released = False
        self.on_stop: Callable[[BaseException | None], object] = lambda _: None
        self.epoch = 0
        self._now = services.clock.now
        self._tenure = Tenure()
        self._committed = 0
        self._progress_epoch = 1  # The last epoch in which a driver got anything done.
        self._chain = GENESIS
        self._listing: Listing | None = None
        self._claims: list[tuple[Event, ClaimChange]] = []
        self._waiters: list[asyncio.Future[None]] = []
        self._flight: _Flight | None = None
        self._busy = False  # Queued, in flight or under repair.
        self._closing = False
        self._mail_read = 0
        self._retries, self._give_up_at = 0, 0.0  # Since the last commit that landed.
        self._confirmed = monotonic()
        writer.journals[run_id] = self

    @classmethod
    async def load(
        cls, writer: Writer, services: Services, row: RunRow
    ) -> tuple[Journal, list[Event]]:
        """Take up a run that was just acquired. Its mail and due deadlines join the log."""
        journal = cls(writer, services, row.run_id)
        journal.epoch = row.epoch
        try:
            events = await read_log(writer.store, row)
            journal._committed, journal._tenure.earlier = len(events), events
            summary, due_at = Summary.of(row), row.listing.due_at
            journal._chain = bytes.fromhex(summary.chain)
            journal._progress_epoch, journal.held = summary.epoch, summary.held
            journal.runnable, journal.retry_at = due_at == 0, due_at or None
            journal._reset(events)
            if row.unread:
                await journal._read_mail()
            journal.mailroom.expire_due()
        except BaseException as error:
            journal.fail(error)
            await journal._let_go()
            raise
        return journal, events + journal.buffer

    def emit(self, kind: str, payload: dict[str, Json], lane: str = "") -> Event:
        state = self.state
        if state.format != FORMAT and state.terminal is None and kind != "FormatChanged":
            payload = self._enter_format(kind, payload)
        event = Event(self.run_id, state.next_seq, self._now(), kind, payload, lane)
        state.apply(event)
        self.buffer.append(event)
        return event

    def adopt(self, events: Sequence[Event]) -> None:
        """Begin a new run with events that were recorded elsewhere."""
        self._reset(events)
        self.buffer, self._tenure.earlier = list(events), events

    def change_claim(self, event: Event, change: ClaimChange) -> None:
        self._claims.append((event, change))

    def is_claiming(self, key: str) -> bool:
        """Whether a change to this claim is still on its way to the store."""
        pending = self._claims + (self._flight.claims if self._flight else [])
        return any(change.key == key for _, change in pending)

    def report_when_stopped(self, intent: Event) -> None:
        """Tell the run when this write's thread ends, which no other process can see."""
        store, run_id, now = self.writer.store, self.run_id, self._now

        async def report() -> None:
            while still_running((run_id, intent.seq)):
                await asyncio.sleep(0.05)
            message = serialize({"verb": "stopped", "at": now(), "write": intent.seq})
            while True:
                with suppress(StoreUnavailable):
                    await store.post(run_id, message)
                    return
                await asyncio.sleep(1)

        self.writer.spawn(report(), lambda _: None)

    async def commit(self, alone: bool = True, *, force: bool = False) -> None:
        """Return once all that was emitted is durable. `alone` means no lane could share it."""
        if self.failure is not None:
            raise Stop
        pending = bool(self.buffer) or force
        if self.released or not (pending or self._busy):
            return
        if not self._busy:
            self._busy = True
            if alone and self.writer.commit_now(self):
                return
            if self._flight is None:
                self.writer.enqueue(self)
        waiter = asyncio.get_running_loop().create_future()
        covered = self._flight is not None and not (self.buffer or force)
        (self._flight.waiters if covered and self._flight else self._waiters).append(waiter)
        await waiter

    def commit_soon(self) -> None:
        if not (self._busy or self.released or self.failure):
            self._busy = True
            self.writer.enqueue(self)

    @property
    def stale(self) -> bool:
        """Whether so long has passed since a commit that another driver may have the run."""
        return self.writer.store.leases and monotonic() - self._confirmed > _FRESH

    async def close(self) -> None:
        """Commit what is left and release the run. Raises whatever stopped it from committing."""
        self._closing = True
        try:
            while not (self.released or self.failure) and self.state.head is not None:
                with suppress(Stop):
                    await self.commit(force=True)
        finally:
            await self._let_go()
        if self.failure is not None:
            raise self.failure

    def seal(self) -> Commit:
        """The next commit. Whatever is emitted after this goes into the one after."""
        if self._flight is not None:
            return self._flight.commit
        state, events = self.state, self.buffer
        record = seal(events, self._chain) if events else None
        release = self._closing or (state.terminal is not None and not state.calls)
        listing = self._next_listing(release)
        if events or release:
            self._progress_epoch = self.epoch or 1
        chain = record[:32] if record else self._chain
        commit = Commit(
            self.run_id,
            self.epoch,
            self._committed,
            state.next_seq,
            record,
            summarize(state, self._progress_epoch, chain, self.held),
            None if listing == self._listing and not self._mail_read else listing,
            None if self.epoch or not state.head else state.head.payload.get("labels", {}),
            self._mail_read,
            [change for _, change in self._claims],
            release,
        )
        self._flight = _Flight(commit, events, self._claims, self._waiters, monotonic())
        self.buffer, self._claims, self._waiters, self.owes = [], [], [], False
        return commit

    def settle(self, problem: Exception | None) -> None:
        """Take the store's verdict on the commit in flight."""
        if problem is not None:
            self.writer.spawn(self._repair(problem), self.fail)
            return
        flight, self._flight, self._busy = self._flight, None, False
        assert flight is not None
        commit = flight.commit
        self.epoch = self.epoch or 1
        self.released, self._retries = commit.release, 0
        self._committed, self._mail_read, self._confirmed = commit.next_seq, 0, flight.started
        self._listing = commit.listing or self._listing
        if commit.record:
            self._chain = commit.record[:32]
            self.services.on_events(Committed(flight.events, self._tenure))
        for waiter in flight.waiters + self._waiters if self.released else flight.waiters:
            if not waiter.done():
                waiter.set_result(None)
        if self._waiters or self.owes:
            self.commit_soon()

    def fail(self, error: BaseException) -> None:
        """Give up on committing anything more."""
        if self.failure is None and not self.released:
            self.failure = error
            self._take_back()
            self._stop_waiters()
            self.on_stop(error)

    def _enter_format(self, kind: str, payload: dict[str, Json]) -> dict[str, Json]:
        """Record where today's rules begin: in the head, or before an old run's next event."""
        if self.state.head is None:
            return {**payload, "format": FORMAT}
        self.emit("FormatChanged", {"format": FORMAT})
        return {**payload, "seq": self.state.next_seq} if kind in INTENTS else payload

    def _next_listing(self, release: bool) -> Listing:
        state = self.state
        waiting = bool(state.waits or state.doubts)
        if not release:
            return Listing(ACTIVE, 0, waiting)
        status = state.status()
        times = [at for at in (self.retry_at, self.mailroom.next_deadline()) if at is not None]
        due_at = None if status.terminal else 0 if self.runnable else min(times, default=None)
        held = self.held is not None and not status.terminal
        return Listing(status.value, due_at, waiting or held or state.open_write_count > 0)

    async def _repair(self, problem: Exception) -> None:
        refusal = problem if isinstance(problem, Refusal) else await self._retry(problem)
        if isinstance(refusal, Fenced) and self._may_have_released():
            await self.writer.abandon_ownership(self.run_id, self.epoch)  # If it was taken away.
            refusal = None
        if refusal is None:
            self.settle(None)
            return
        self._take_back()
        if isinstance(refusal, MailWaiting):
            await self._read_mail()
        elif isinstance(refusal, ClaimTaken) and self.epoch:
            await self._drop_claimant(refusal.key)
        elif isinstance(refusal, Fenced):
            raise OwnershipLost(
                f"This process lost run {self.run_id} to another driver, and has stopped."
            )
        else:
            raise refusal
        self.writer.enqueue(self)

    async def _retry(self, error: Exception) -> Refusal | None:
        """After an append that raised: find out whether it landed, and make it again if not."""
        assert self._flight is not None
        commit, store = self._flight.commit, self.writer.store
        if not self._retries:
            self._give_up_at = monotonic() + _PATIENCE
        while self._may_retry(error):
            await asyncio.sleep(min(0.01 * 2**self._retries, 1.0))
            self._retries = min(self._retries + 1, 10)
            if commit.mail and not commit.record:
                self._mail_read = 0  # Made twice, it could consume a letter that has come since.
                return MailWaiting()
            try:
                refusal = (await store.append([commit]))[0]
                if refusal is None:
                    return None
                stored = await store.read(self.run_id, commit.seq)
                landed = stored and stored[0] == (commit.seq, commit.record)
                return None if landed and not await self._is_a_twins(commit) else refusal
            except Exception as again:
                error = again
        raise StoreError(
            f"Run {self.run_id} stopped because its log could not be written:"
            f" {describe_exception(error)}. Recover it once the store works again."
        ) from error

    async def _is_a_twins(self, commit: Commit) -> bool:
        """Whether the same start, at the same instant, made the run for another driver."""
        if commit.epoch or commit.release:
            return False
        empty = Commit(self.run_id, 1, commit.next_seq, commit.next_seq, None, commit.summary)
        return isinstance((await self.writer.store.append([empty]))[0], Fenced)

    def _may_have_released(self) -> bool:
        """Whether the commit in flight only repeats a release whose reply was lost."""
        assert self._flight is not None
        commit = self._flight.commit
        return bool(self._retries and commit.release and not commit.record)

    def _may_retry(self, error: Exception) -> bool:
        if isinstance(error, StoreUnavailable):
            return monotonic() < self._give_up_at or self._has_results_to_keep()
        return self._retries < 2

    def _has_results_to_keep(self) -> bool:
        """Whether giving up would lose the outcome of a call that has started."""
        assert self._flight is not None
        unsaved = self._flight.events + self.buffer
        under_way = (c for c in self.state.calls.values() if c.seq not in self.state.doubts)
        started = any(call.seq < self._committed for call in under_way)
        return started or any(map(self._ends_started_call, unsaved))

    def _take_back(self) -> None:
        if flight := self._flight:
            self._flight = None
            self.buffer = flight.events + self.buffer
            self._claims = flight.claims + self._claims
            self._waiters = flight.waiters + self._waiters
            self.owes = True

    async def _read_mail(self) -> None:
        letters = await self.writer.store.mail(self.run_id)
        unread, self._mail_read = letters[self._mail_read :], len(letters)
        for message in map(decode, unread):
            if message["verb"] == "abandon":
                await self._prepare_to_abandon()
            self.mailroom.deliver(message)

    async def _prepare_to_abandon(self) -> None:
        """No intent may commit now. Only the outcomes of calls that have started are kept."""
        committed = await self._committed_events()
        if RunState(committed).terminal is None:
            self._rewind(committed, self._ends_started_call)
            self._stop_waiters()
            self.on_stop(None)

    def _ends_started_call(self, event: Event) -> bool:
        ends = event.kind in OUTCOMES or event.kind in CALL_NOTES
        return ends and event.payload["seq"] < self._committed

    async def _drop_claimant(self, key: str) -> None:
        committed = await self._committed_events()
        intent = [e for e, change in self._claims if change.key == key and change.guarded][-1]
        self._rewind(committed, lambda event: event is not intent)
        intent.seq = DROPPED

    async def _committed_events(self) -> list[Event]:
        return unseal(self.run_id, await self.writer.store.read(self.run_id))[0]

    def _rewind(self, committed: list[Event], keep: Callable[[Event], bool]) -> None:
        self._claims = [pair for pair in self._claims if keep(pair[0])]
        self.buffer = list(filter(keep, self.buffer))
        renumber(self.buffer, self._committed)
        self._reset(committed + self.buffer)

    def _reset(self, events: Sequence[Event]) -> None:
        self.state = RunState(events)
        self.mailroom.watch_deadlines()

    def _stop_waiters(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_exception(Stop())

    async def _let_go(self) -> None:
        if self.writer.journals.get(self.run_id) is self:
            del self.writer.journals[self.run_id]
        if not self.released and (self.epoch or not isinstance(self.failure, Refusal)):
            results = [
                serialize(self.mailroom.late_result(event)) for event in self._unsaved_results()
            ]
            writes = [intent.seq for intent in self.state.open_writes()]
            await self.writer.abandon_ownership(self.run_id, self.epoch or 1, results, writes)

    def _unsaved_results(self) -> list[Event]:
        """Outcomes of tool calls that are open in the stored log. Only writes' will count."""
        kinds = ("ToolCallCompleted", "WriteResolved")
        return [e for e in self.buffer if e.kind in kinds and e.payload["seq"] < self._committed]
