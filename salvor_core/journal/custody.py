"""Which store may act on a run. The run's own log says, in four notes.

    RunMoved       own            ->  moved
    RunCopied      own or moved   ->  copy
    RunArrived     moved          ->  own
    RunTakenOver   any            ->  own

A moved run has ended in this store. A copy stays as it was imported, and can only be abandoned.
Neither is driven, forked or followed up. A run that is the store's own pays nothing for this.
"""

from typing import Any

from ..log import COPY, MOVED, RunState, format_time, kinds, parse_time, present
from ..specs import ClaimChange
from ..values import Json
from .claims import away_key
from .errors import WrongState
from .journal import Journal
from .release import Release

_IMPORTED = b"imported"
_HELD = (
    "it is an imported copy, and the original may still go on. Move the original here (export"
    " --move), or use take-over once you know that it never will"
)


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


def move_away(journal: Journal, move: str, file: str) -> Release:
    """End a run here. If mail comes first, closing raises `RunBusy`, so none is left behind."""
    journal.record(kinds.RunMoved, {"move": move, "file": file, **_schedule(journal)})
    return stand_still(journal, move.encode())


def become_copy(journal: Journal) -> Release:
    journal.record(kinds.RunCopied, _schedule(journal))
    return stand_still(journal)


def stand_still(journal: Journal, move: bytes | None = None) -> Release:
    """Keep workers, forks and follow-ups away from a run whose log says that it is not ours."""
    assert journal.state.custody_note is not None
    away = ClaimChange(away_key(journal.run_id), move or _IMPORTED)
    journal.change_claim(journal.state.custody_note, away)
    return Release(held=None if journal.state.custody == MOVED else _HELD)


def become_ours(journal: Journal, kind: type[Any], by: Json = None) -> Release:
    """Let a run act here. What was due when it left its last store is due again."""
    schedule = _schedule(journal)
    note = journal.record(kind, present(by=by))
    journal.change_claim(note, ClaimChange(away_key(journal.run_id), None))
    journal.watch_deadlines()
    due_at = parse_time(schedule["due_at"]) if "due_at" in schedule else None
    return Release(due_at == 0, due_at or None, schedule.get("held"))


def _schedule(journal: Journal) -> dict[str, Json]:
    """When the run wants a driver, and why it is held. Only a note carries these over."""
    if (note := journal.state.custody_note) is not None:
        return present(due_at=note.payload.get("due_at"), held=note.payload.get("held"))
    runnable, retry_at, held = journal.release
    due_at = 0 if runnable else retry_at
    return present(due_at=None if due_at is None else format_time(due_at), held=held)
