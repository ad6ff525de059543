"""Recording that a run changes hands. `journal/custody.py` explains the notes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from ...journal import (
    GroupCommitter,
    Journal,
    Release,
    RunBusy,
    Summary,
    WrongState,
    away_key,
    become_ours,
    find_row,
    move_away,
    read_log,
    still_running,
)
from ...log import AnyEvent, kinds
from ...specs import Clock, RunRow, Store
from ...values import Json, to_json
from .archive import receipt_in
from .verifying import SoundRun

_CHANGES_OF_OWNER = ("RunMoved", "RunArrived", "RunTakenOver")
_TRIES = 5  # An answer that comes in the middle of a move is recorded, and the move begins again.


def has_arrived(note: AnyEvent | None) -> bool:
    """Whether the note is a move whose file is still there, and says that it was imported."""
    if note is None or note.kind != "RunMoved":
        return False
    return receipt_in(Path(note.payload["file"]), note.payload["move"]) is not None


def arrived_elsewhere(subject: str) -> WrongState:
    return WrongState(
        f"{subject} was imported into another store, so taking over here would let both stores"
        " make the same writes. Go on there, or move it back from there (export --move). If that"
        " store is gone for good, take over with force=True (--force)."
    )


async def left_from(store: Store, run: SoundRun) -> bool:
    """Whether the move with which a run's log ends was out of this very store."""
    note = run.state.custody_note
    if note is None or note.kind != "RunMoved":
        return False
    return bool(await store.claim(away_key(note.run_id)) == note.payload["move"].encode())


def being_driven(run_id: str) -> RunBusy:
    return RunBusy(f"Run {run_id} is being driven. Stop its worker, or let it come to rest.")


class Handovers:
    """Owns runs for just long enough to record that they leave, arrive or are taken over."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self.store, self._committer = store, GroupCommitter(store, clock)

    async def aclose(self) -> None:
        await self._committer.close()

    async def record(
        self, row: RunRow, change: Callable[[Journal], Awaitable[Release | None]]
    ) -> bool:
        """Commit a change to a run that is held already, and release it. False if it made none.

        No wait expires meanwhile: what was due stays due for whoever drives the run.
        """
        journal, release = (await Journal.load(self._committer, row, expire=False))[0], None
        try:
            release = await change(journal)
        except BaseException as error:
            journal.fail(error)
            raise
        finally:
            await journal.close(release)
        return release is not None

    async def move_away(self, run_id: str, move: str, file: Path) -> None:
        """End a run here, unless it is not this store's own. Its mail joins its log first."""
        for _ in range(_TRIES - 1):
            with suppress(RunBusy):
                await self._move_away(run_id, move, file)
                return
        await self._move_away(run_id, move, file)

    async def take_over(self, run_id: str, by: Json, force: bool) -> bool:
        """Make a run this store's own. Returns False if it was so already."""
        if not Summary.of(row := await find_row(self.store, run_id)).custody:
            return False
        notes = [e for e in await read_log(self.store, row) if e.kind in _CHANGES_OF_OWNER]
        if not force and notes and has_arrived(notes[-1]):
            raise arrived_elsewhere(f"Run {run_id}")

        async def take(journal: Journal) -> Release | None:
            return become_ours(journal, kinds.RunTakenOver, by) if journal.state.custody else None

        return await self.record(await self._acquire(run_id), take)

    async def _move_away(self, run_id: str, move: str, file: Path) -> None:
        under_way = False

        async def leave(journal: Journal) -> Release | None:
            nonlocal under_way  # Only this store would hear how such a write ends.
            writes = journal.state.open_writes()
            running = any(still_running((run_id, write.seq)) for write in writes)
            under_way = running or bool(writes and await self.store.lingering(run_id))
            if journal.state.custody or under_way:
                return None
            return move_away(journal, move, to_json(str(file.absolute())))

        await self.record(await self._acquire(run_id), leave)
        if under_way:
            raise RunBusy(f"Run {run_id} has a write that may still be running. Let it end.")

    async def _acquire(self, run_id: str) -> RunRow:
        if (row := await self.store.acquire(run_id)) is None:
            await find_row(self.store, run_id)
            raise being_driven(run_id)
        return row
