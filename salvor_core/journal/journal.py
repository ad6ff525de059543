"""The owner's end of one run's log.

An event is *recorded* into a buffer, where it gets its position and joins `state` at once. A
*commit* makes the buffer durable. At most one commit is in flight, and what is recorded meanwhile
goes into the next.

    record ──> buffer ──prepare──> in flight ──acknowledge──> stored
                  ^                    │
                  └──────repair────────┘

The store refuses a commit if mail is waiting, if a claim has been taken, or if the run has another
driver. `repair` deals with the first two, and only there can buffered events be dropped or
renumbered. The third fails the journal, which then commits nothing more.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple, Protocol, TypeVar

from ..log import (
    CALL_NOTES,
    FORMAT,
    GENESIS,
    INTENTS,
    OUTCOMES,
    AnyEvent,
    CompactLog,
    Event,
    Intent,
    RunState,
    kinds,
    renumber,
    seal,
    wait_kind,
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
    Tenure,
)
from ..values import Json
from .checkpointer import Carried, Checkpointer
from .claims import claim_after
from .commands import NO_OUTPUT, Abandon, Command, Resolve, answer_with_signal
from .committer import GroupCommitter, MailUncertain
from .deadlines import DeadlineQueue
from .errors import OwnershipLost, RunBusy, Stop
from .loading import Backlog, Loaded, load, load_whole
from .release import Release
from .summary import ACTIVE, Summary, find_row, summarize

P = TypeVar("P")

DROPPED = -1  # The `seq` of an intent that was taken back because its claim was lost.

_FRESH = 1.0  # Seconds for which a commit proves that this driver still owns the run.
_NOTHING_TO_DO = Release()
_DRIVEN = Listing(ACTIVE, 0, False), Listing(ACTIVE, 0, True)  # Without and with something open.


class JournalListener(Protocol):
    """Whoever runs the run's code."""

    def delivered(self, event: AnyEvent) -> bool:
        """An event from outside was recorded for a lane. False if no lane can take it up."""

    def stopped(self, error: BaseException | None) -> None:
        """The run was abandoned, or with an error, can commit nothing more."""

    def sums(self, log: CompactLog) -> Json:
        """What the code has added up from all the events so far, for a replay of this log."""

    @property
    def replaying(self) -> bool: ...


class _InFlightCommit(NamedTuple):
    """A commit that the store has been sent, with all that must go back if it is refused."""

    commit: Commit
    events: list[AnyEvent]
    claims: list[tuple[AnyEvent, ClaimChange]]
    waiters: list[asyncio.Future[None]]
    started: float


class Journal:
    """One ownership of one log. Others may read its public fields, and only it changes them."""

    def __init__(self, committer: GroupCommitter, run_id: str) -> None:
        """For a run that its first commit creates. `load` is for one that exists."""
        self.run_id, self.committer = run_id, committer
        self.state = RunState()
        self.epoch = 0  # Until the run has been created.
        self.release = _NOTHING_TO_DO  # What it would be released with now.
        self.urgent = False  # Whether the buffer must be committed before a call, even a read.
        self.on_news: Callable[[], bool] = bool  # Of relatives. False if no drive takes it up.
        self._announced: int | None = None  # The `seq` of an end that relatives have been told of.
        self._listener: JournalListener | None = None
        self._now = committer.clock.now
        self._tenure = Tenure()
        self._deadlines = DeadlineQueue()
        self._buffer: list[AnyEvent] = []
        self._claims: list[tuple[AnyEvent, ClaimChange]] = []
        self._waiters: list[asyncio.Future[None]] = []
        self._texts: dict[int, list[str]] = {}  # What each open model call has written, by seq.
        self._mail_read = 0
        self._flight: _InFlightCommit | None = None
        self._busy = False  # A commit is queued, in flight or under repair.
        self._closing = self._released = False
        self._failure: BaseException | None = None
        # As the store has them:
        self.committed, self._chain = 0, GENESIS
        self.checkpointer = Checkpointer(CompactLog(), Backlog(), None)
        self._listing: Listing | None = None
        self._progress_epoch = 1  # The last epoch in which a driver got anything done.
        self._confirmed = monotonic()
        committer.register(self)

    @classmethod
    async def load(
        cls, committer: GroupCommitter, row: RunRow, expire: bool = True, whole: bool = True
    ) -> tuple[Journal, list[AnyEvent]]:
        """Open a run that was just acquired. Its mail, and its waits that expired, join the log.

        Unless `whole`, the events that it returns are only those that a replay needs.
        """
        journal, store = cls(committer, row.run_id), committer.store
        journal.epoch = row.epoch
        try:
            reading = load_whole(store, row) if whole else load(store, row, committer.cache)
            loaded = (await reading).copy()
            summary, due_at = Summary.of(row), row.listing.due_at
            journal.state, journal._deadlines = loaded.state, loaded.deadlines
            journal.checkpointer = Checkpointer(loaded.log, loaded.backlog, summary.checkpoint)
            journal.committed, journal._chain = row.next_seq, loaded.chain
            events = loaded.log.plus()
            journal._tenure = Tenure(events, row.next_seq, [*loaded.state.calls.values()])
            journal._progress_epoch = summary.epoch
            journal.release = Release(due_at == 0, due_at or None, summary.held)
            note = journal.state.custody_note
            if due_at is None and not (note and "due_at" in note.payload):
                journal.mark_announced()
            if row.unread:
                await journal._read_mail()
            if journal.state.custody:
                journal.release = Release(held=summary.held)
            elif expire:
                journal.expire_due()
        except BaseException as error:
            journal.fail(error)
            await journal._let_go()
            raise
        return journal, events.plus(journal._buffer) if journal._buffer else events

    def create(
        self, events: Sequence[AnyEvent], claims: Sequence[ClaimChange], held: str | None
    ) -> None:
        """Begin a new run with these events. Its first commit also makes these claims."""
        self._reset(RunState(events))
        self._buffer, self.urgent = list(events), True
        self._claims = [(events[0], change) for change in claims]
        if "forked_from" in events[0].payload:
            self._tenure = Tenure(events, len(events))
        self.release = Release(runnable=True, held=held)

    def to_replay(self) -> CompactLog:
        """The events so far that a drive replays. No commit may be in flight."""
        return self.checkpointer.log.plus(self._buffer).since_restart(self.state)

    async def read_whole(self) -> None:
        """Have the next drive replay with no snapshot, since the last could not do with them."""
        self._listener = None
        await self.commit(force=True)
        while self._busy:
            await self.commit()
        loaded = await self._load_committed(whole=True)
        self.checkpointer = Checkpointer(loaded.log, loaded.backlog, self.checkpointer.latest)

    def attach(self, listener: JournalListener) -> None:
        """The run's code is about to run, so what the last driver left to do no longer counts."""
        self._listener, self.release = listener, _NOTHING_TO_DO

    def rest(self) -> None:
        """The mail that made the run due has turned out to need no drive."""
        self.release = _NOTHING_TO_DO

    # Recording

    def record(
        self, kind: type[P], payload: Mapping[str, Json], lane: str = "", urgent: bool = False
    ) -> Event[P]:
        """Add an event to the buffer. An intent's `seq` is filled in here."""
        state, name = self.state, kind.__name__
        if state.format != FORMAT and state.terminal is None and name != "FormatChanged":
            if state.head is None:
                payload = {**payload, "format": FORMAT}
            else:  # An old run passes to today's rules here.
                self.record(kinds.FormatChanged, {"format": FORMAT})
        if name in INTENTS:
            payload = {"seq": state.next_seq, **payload}
        event: Any = Event(self.run_id, state.next_seq, self._now(), name, payload, lane)
        state.apply(event)
        self._buffer.append(event)
        if urgent:
            self.urgent = True
        return event  # type: ignore[no-any-return]

    def record_outcome(
        self, intent: Intent, kind: type[Any], payload: Mapping[str, Json]
    ) -> AnyEvent | None:
        """Record what became of a call, and settle its claim. An ended run takes only writes'."""
        fields, name = {"seq": intent.seq, **payload}, kind.__name__
        if self.state.terminal is not None:
            if all(write.seq != intent.seq for write in self.state.open_writes()):
                return None
            if name not in CALL_NOTES:
                kept = {k: v for k, v in payload.items() if k in ("output", "by", "traceback")}
                fields = {"seq": intent.seq, "performed": "output" in kept, **kept}
                kind = kinds.WriteResolved
        event = self.record(kind, fields, intent.lane, urgent=True)
        may_settle = name != "ToolCallInterrupted" and "claimed" in intent.payload
        if may_settle and intent.kind == "ToolCallRequested":
            self._claims.append((event, claim_after(intent, name, payload)))
        return event

    def begin_text(self, intent: Intent) -> list[str]:
        """The list to add a model call's text to, so that stopping the run can keep it."""
        return self._texts.setdefault(intent.seq, [])

    def end_text(self, intent: Intent) -> str:
        return "".join(self._texts.pop(intent.seq, ()))

    def watch(self, wait: Event[kinds.Suspended]) -> None:
        """Close this open wait when its deadline passes, or now if its signal has come already."""
        self._deadlines.add(wait)
        if wait_kind(wait) == "signal":
            answer_with_signal(self, wait)

    def watch_deadlines(self) -> None:
        """Watch every open wait, after a change of state that no single event made."""
        self._deadlines = DeadlineQueue(self.state.waits.values())

    def change_claim(self, event: AnyEvent, change: ClaimChange) -> None:
        """Change a claim in the commit that holds this event."""
        self._claims.append((event, change))

    def is_claiming(self, key: str) -> bool:
        """Whether a change to this claim is still on its way to the store."""
        pending = self._claims + (self._flight.claims if self._flight else [])
        return any(change.key == key for _, change in pending)

    # Commands and deadlines

    def apply(self, command: Command) -> None:
        """A run that is not this store's own can only be abandoned."""
        if self.state.custody is None or isinstance(command, Abandon):
            self.expire_due(command.at)
            command.apply(self)

    def deliver(self, event: AnyEvent | None) -> None:
        """Hand an event from outside to its lane. With no lane for it, the run needs a drive."""
        if event is None or self._listener is None or not self._listener.delivered(event):
            self.release = self.release._replace(runnable=True)

    @property
    def must_announce(self) -> bool:
        """Whether the run has ended, and its parent or its open children may not know yet."""
        state = self.state
        if state.terminal is None or state.terminal.seq == self._announced or state.custody:
            return False
        return bool(state.children.open or (state.head and "parent" in state.head.payload))

    def mark_announced(self) -> None:
        self._announced = self.state.terminal.seq if self.state.terminal else None

    def next_deadline(self) -> int | None:
        first = None if self.state.custody else self._deadlines.first(self.state.waits)
        return first and first[0]

    def expire_due(self, now: int | None = None, timers_only: bool = False) -> bool:
        """Close the waits whose time has come. False if `timers_only` left some open."""
        while not self.state.custody and (first := self._deadlines.first(self.state.waits)):
            now = self._now() if now is None else now
            if first[0] > now:
                break
            wait = self.state.waits[first[1]]
            if timers_only and wait_kind(wait) != "timer":
                return False
            self.deliver(self.record(kinds.WaitExpired, {"wait": wait.seq}, wait.lane, urgent=True))
        return True

    # Committing

    async def commit(self, alone: bool = True, *, force: bool = False) -> None:
        """Return once all that was recorded is durable. `alone` means no lane could share it."""
        if self._failure is not None:
            raise Stop
        if self._released or not (self._buffer or force or self._busy):
            return
        if not self._busy:
            self._busy = True
            if self.committer.submit(self, alone):
                return
        waiter = asyncio.get_running_loop().create_future()
        covered = self._flight is not None and not (self._buffer or force)
        (self._flight.waiters if covered and self._flight else self._waiters).append(waiter)
        await waiter

    def commit_soon(self) -> None:
        if not (self._busy or self._released or self._failure):
            self._busy = True
            self.committer.submit(self)

    @property
    def stale(self) -> bool:
        """Whether so long has passed since a commit that another driver may have the run."""
        return self.committer.store.leases and monotonic() - self._confirmed > _FRESH

    async def close(self, release: Release | None = None) -> None:
        """Commit what is left and release the run. Raises whatever stopped it from committing.

        A command that arrives during that commit still makes the run runnable.
        """
        self._closing, self.release = True, release or self.release
        try:
            while not (self._released or self._failure) and self.state.head is not None:
                with suppress(Stop):
                    await self.commit(force=True)
        finally:
            await self._let_go()
        if self._failure is not None:
            raise self._failure

    # The committer's side: see `PendingCommit`.

    def prepare(self) -> Commit:
        if self._flight is not None:
            return self._flight.commit
        state, events = self.state, self._buffer
        record, listener, latest = None, self._listener, self.checkpointer.latest
        if events:
            made = None
            if listener is not None and not listener.replaying:
                made = self.checkpointer.prepare(events, state, listener.sums)
            record = seal(events, self._chain, made, latest or 0)
            latest = latest if made is None else self.committed
        over = state.terminal is not None and not (state.calls or self.must_announce)
        release = self._closing or over
        waiting = bool(state.waits or state.doubts)
        listing = self._listing_on_release(waiting) if release else _DRIVEN[waiting]
        if events or release:
            self._progress_epoch = self.epoch or 1
        chain = record[:32] if record else self._chain
        commit = Commit(
            self.run_id,
            self.epoch,
            self.committed,
            state.next_seq,
            record,
            summarize(state, self._progress_epoch, chain, self.release.held, latest),
            None if listing == self._listing and not self._mail_read else listing,
            None if self.epoch or not state.head else state.head.payload.get("labels", {}),
            self._mail_read,
            [change for _, change in self._claims] if self._claims else (),
            release,
        )
        self._flight = _InFlightCommit(commit, events, self._claims, self._waiters, monotonic())
        self._buffer, self._claims, self._waiters, self.urgent = [], [], [], False
        return commit

    def acknowledge(self) -> None:
        assert self._flight is not None
        commit, events, _, waiters, self._confirmed = self._flight
        self._flight, self._busy, self._released = None, False, commit.release
        self.epoch, self.committed, self._mail_read = self.epoch or 1, commit.next_seq, 0
        self._listing = commit.listing or self._listing
        if commit.record:
            self._chain = commit.record[:32]
            self.checkpointer.committed(events, len(commit.record))
            self.committer.on_commit(Committed(events, self._tenure))
        for waiter in waiters + self._waiters if self._released else waiters:
            if not waiter.done():
                waiter.set_result(None)
        if self._waiters or self.urgent:
            self.commit_soon()

    async def repair(self, refusal: Refusal) -> None:
        self._requeue()
        if isinstance(refusal, MailWaiting):
            self._mail_read = 0 if isinstance(refusal, MailUncertain) else self._mail_read
            await self._read_mail()
        elif isinstance(refusal, ClaimTaken) and self.epoch:
            committed, key = await self._committed_events(), refusal.key
            intent = [e for e, change in self._claims if change.key == key and change.guarded][-1]
            self._rewind(committed, lambda event: event is not intent)
            intent.seq = DROPPED
        elif isinstance(refusal, Fenced):
            raise self._lost()
        else:
            raise refusal

    def fail(self, error: BaseException) -> None:
        """Give up on committing anything more."""
        if self._failure is None and not self._released:
            self._failure = error
            self._requeue()
            self._stop(error)

    def has_unsaved_results(self) -> bool:
        unsaved = (self._flight.events if self._flight else []) + self._buffer
        under_way = (c for c in self.state.calls.values() if c.seq not in self.state.doubts)
        started = any(call.seq < self.committed for call in under_way)
        return started or any(map(self._ends_started_call, unsaved))

    def _listing_on_release(self, waiting: bool) -> Listing:
        status, (runnable, retry_at, held) = self.state.status(), self.release
        waiting = waiting or self.state.open_write_count > 0
        if status.terminal:
            return Listing(status.value, (retry_at or 0) if self.must_announce else None, waiting)
        times = [at for at in (retry_at, self.next_deadline()) if at is not None]
        due_at = 0 if runnable else min(times, default=None)
        return Listing(status.value, due_at, waiting or held is not None)

    def _requeue(self) -> None:
        """Put the commit in flight back at the front of the buffer."""
        if flight := self._flight:
            self._flight, self.urgent = None, True
            self.checkpointer.refused()
            self._buffer = flight.events + self._buffer
            self._claims = flight.claims + self._claims
            self._waiters = flight.waiters + self._waiters

    async def _read_mail(self) -> None:
        letters = await self.committer.store.mail(self.run_id)
        unread, self._mail_read = letters[self._mail_read :], len(letters)
        if unread and any(event.kind == "RunMoved" for event in self._buffer):
            raise RunBusy(f"Run {self.run_id} keeps getting mail. Let it come to rest.")
        for command in map(Command.from_bytes, unread):
            if isinstance(command, Abandon):
                committed = await self._committed_events()
                if committed.fold().terminal is None:
                    # No intent may commit now, so only outcomes of calls that started are kept.
                    self._rewind(committed, self._ends_started_call)
                    self.checkpointer.give_up()  # Its snapshots may rest on what was dropped.
                    self._stop(None)
            self.apply(command)

    def _ends_started_call(self, event: AnyEvent) -> bool:
        ends = event.kind in OUTCOMES or event.kind in CALL_NOTES
        intent = event.payload.get("seq")
        return ends and isinstance(intent, int) and intent < self.committed

    async def _committed_events(self) -> CompactLog:
        kept = self.checkpointer
        return (await self._load_committed(whole=False)).log if kept.given_up else kept.log

    async def _load_committed(self, whole: bool) -> Loaded:
        store = self.committer.store
        row = await find_row(store, self.run_id)
        if row.next_seq != self.committed:
            raise self._lost()
        return await (load_whole(store, row) if whole else load(store, row, self.committer.cache))

    def _lost(self) -> OwnershipLost:
        return OwnershipLost(
            f"This process lost run {self.run_id} to another driver, and has stopped."
        )

    def _rewind(self, committed: CompactLog, keep: Callable[[AnyEvent], bool]) -> None:
        self.checkpointer.take_back(self.committed)
        self._claims = [pair for pair in self._claims if keep(pair[0])]
        self._buffer = list(filter(keep, self._buffer))
        renumber(self._buffer, self.committed)
        self._reset(committed.plus(self._buffer).fold())

    def _reset(self, state: RunState) -> None:
        self.state = state
        self.watch_deadlines()

    def _stop(self, error: BaseException | None) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_exception(Stop())
        if self._listener is not None:
            self._listener.stopped(error)

    def _remember(self) -> None:
        listener, kept = self._listener, self.checkpointer
        carried: Carried | None = listener.sums if listener and not listener.replaying else None
        loaded = None
        if not self._buffer and (log := kept.final(self.state, carried)) is not None:
            loaded = Loaded(log, self.state, self._chain, kept.backlog, self._deadlines)
        self.committer.cache.put(self.run_id, loaded)

    async def _let_go(self) -> None:
        """If no commit has released the run, mail it the results of its writes, and release it."""
        self.committer.unregister(self)
        self.on_news = bool
        if self._released:
            self._remember()
        self._listener = None  # It refers back to this, and a cycle would wait for the collector.
        if self._released or (not self.epoch and isinstance(self._failure, Refusal)):
            return
        results = [
            Resolve(seq, "driver", p.get("output", NO_OUTPUT), p.get("traceback"), at=event.at)
            for event in self._buffer
            if event.kind == "ToolCallCompleted" or event.kind == "WriteResolved"
            for p in [event.payload]
            if (seq := p["seq"]) < self.committed
        ]
        mail = [result.to_bytes() for result in results]
        writes = [intent.seq for intent in self.state.open_writes()]
        await self.committer.release_later(self.run_id, self.epoch or 1, mail, writes)
