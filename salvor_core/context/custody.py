"""Which store may act on a run. The run's own log says, in four notes.

    RunMoved       own            ->  moved
    RunCopied      own or moved   ->  copy
    RunArrived     moved          ->  own
    RunTakenOver   any            ->  own

A moved run has ended in this store. A copy stays as it was imported, and can only be abandoned.
Neither is driven, forked or followed up. A run that is the store's own pays nothing for this.
"""

from __future__ import annotations

from contextlib import suppress

from ..journal import RunBusy, Summary, WrongState
from ..log import COPY, MOVED, Event, RunState, TamperEvident, format_time, parse_time, present
from ..specs import ClaimChange, RunRow
from ..values import Json
from .journal import Journal
from .mail import Mailroom, Message
from .services import Services
from .writer import Writer

_IMPORTED = b"imported"
_HELD = (
    "it is an imported copy, and the original may still go on. Move the original here (export"
    " --move), or use take-over once you know that it never will"
)


def away_key(run_id: str) -> str:
    """The claim that stops a fork or a follow-up which races with a move.

    Its value is the id of the move, in the store that the run left.
    """
    return f"away:{run_id}"


def not_ours(run_id: str, custody: str | None) -> WrongState:
    """The refusal to act on a copy or on a run that was moved."""
    if custody == COPY:
        return WrongState(f"Run {run_id} cannot act in this store: {_HELD}.")
    return WrongState(
        f"Run {run_id} was moved to another store, so go on with it there. If it never arrived,"
        " move it again (export --move), or use take-over to keep it here."
    )


def require_ours(state: RunState) -> None:
    if state.custody_note is not None:
        raise not_ours(state.custody_note.run_id, state.custody)


async def load_journal(
    writer: Writer, services: Services, row: RunRow
) -> tuple[Journal, list[Event]]:
    """`Journal.load`, except that mail and deadlines do not touch a run that is not ours."""
    kind = Journal
    with suppress(TamperEvident):  # Loading reports it, and lets the run go.
        kind = Handover if Summary.of(row).custody else Journal
    journal, events = await kind.load(writer, services, row)
    if journal.state.custody:
        journal.runnable, journal.retry_at = False, None
    return journal, events


async def load_to_drive(
    writer: Writer, services: Services, row: RunRow
) -> tuple[Journal, list[Event]]:
    """Raises, and releases the run, unless it is ours."""
    journal, events = await load_journal(writer, services, row)
    if journal.state.custody:
        await journal.close()
    require_ours(journal.state)
    return journal, events


class Handover(Journal):
    """The journal of a run that changes hands. What was due stays due for whoever drives it."""

    mailroom: _QuietMailroom

    def __init__(self, writer: Writer, services: Services, run_id: str) -> None:
        super().__init__(writer, services, run_id)
        self.mailroom = _QuietMailroom(self)

    def move_away(self, move: str, file: str) -> None:
        """`close` raises `RunBusy` if mail comes first, so that the mail is not left behind."""
        self.emit("RunMoved", {"move": move, "file": file, **self._schedule()})
        self.mailroom.closed = True
        self.stand_still(move.encode())

    def become_copy(self) -> None:
        self.emit("RunCopied", self._schedule())
        self.stand_still()

    def stand_still(self, move: bytes | None = None) -> None:
        """Keep workers, forks and follow-ups away from a run whose log says that it is not ours."""
        assert self.state.custody_note is not None
        self.runnable, self.retry_at = False, None
        self.held = None if self.state.custody == MOVED else _HELD
        away = ClaimChange(away_key(self.run_id), move or _IMPORTED)
        self.change_claim(self.state.custody_note, away)

    def become_ours(self, kind: str, by: Json = None) -> None:
        schedule = self._schedule()
        event = self.emit(kind, present(by=by))
        self.change_claim(event, ClaimChange(away_key(self.run_id), None))
        due_at = parse_time(schedule["due_at"]) if "due_at" in schedule else None
        self.runnable, self.retry_at, self.held = due_at == 0, due_at or None, schedule.get("held")
        self.mailroom.watch_deadlines()

    def _schedule(self) -> dict[str, Json]:
        """When the run wants a driver, and why it is held. Only a note carries these over."""
        if (note := self.state.custody_note) is not None:
            return present(due_at=note.payload.get("due_at"), held=note.payload.get("held"))
        due_at = 0 if self.runnable else self.retry_at
        return present(due_at=None if due_at is None else format_time(due_at), held=self.held)


class _QuietMailroom(Mailroom):
    closed = False

    def deliver(self, message: Message) -> None:
        if self.closed:
            raise RunBusy(f"Run {self._journal.run_id} keeps getting mail. Let it come to rest.")
        if self._journal.state.custody is None or message["verb"] == "abandon":
            super().deliver(message)

    def next_deadline(self) -> int | None:
        return None if self._journal.state.custody else super().next_deadline()

    def expire_due(self, now: int | None = None, timers_only: bool = False) -> bool:
        """Only mail closes waits here: an answer that was sent too late must still lose."""
        return now is None or super().expire_due(now, timers_only)
