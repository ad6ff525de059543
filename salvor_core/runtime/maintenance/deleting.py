"""Deleting runs that have ended, and nothing that another run or a promise depends on.

A fork has its own copy of its origin's events, and a claim keeps its own outcome, so neither needs
the run. A follow-up does: its conversation is rebuilt from the runs before it. A child stays
until its parent has ended, and a parent until its children have.
"""

from __future__ import annotations

from ...journal import RunBusy, UnknownRun, WrongState, deletion_key, find_row, follow_up_key
from ...log import COPY, MOVED, TamperEvident
from ...specs import ClaimChange, Commit, RunQuery, RunRow, Store
from ..queries import info_of
from ..relatives import row_of
from ..views import run_uuid
from ..worker.schedules.progress import before_deleting
from .handing_over import has_arrived
from .results import Pruned
from .selection import RunFilter, each_row
from .verifying import IMPORTING, Documents, SoundRun, read_run

LINK = 8  # Bytes that a deletion keeps of a record's hash.
NEVER_ACTED = b"*"  # The last words of a run that any export may restore.


def last_words(run: SoundRun) -> bytes:
    """What a deletion keeps of a run: enough to tell an export of all of it from an earlier one.

    That is the start of its last record's hash, and then of each record with which it was moved.
    """
    moves = [run.records[run.index_of(event)] for event in run.events if event.kind == "RunMoved"]
    return b"".join(record[:LINK] for _, record in [run.history[-1], *moves])


async def remove(store: Store, seen: RunRow, claims: list[ClaimChange]) -> None:
    """Change these claims and delete the run. Raises `RunBusy` if it has changed since `seen`."""
    run_id = seen.run_id
    if (row := await store.acquire(run_id)) is None:
        raise _busy(run_id)
    try:
        # The id is retired first, so a crash in between leaves a run that is merely still here.
        at = run_id, row.epoch, seen.next_seq, seen.next_seq
        commit = Commit(*at, None, row.summary, mail=row.unread, claims=claims)
        if (await store.append([commit]))[0] or not await store.delete(run_id, row.epoch):
            raise _busy(run_id)
    except BaseException:
        await store.release(run_id, row.epoch)
        raise


class Deleter:
    """Does the work of one `delete` or `prune`, and remembers the follow-ups that it has seen."""

    def __init__(self, store: Store) -> None:
        self._store, self._documents = store, Documents(store)
        self._follow_ups: dict[str, set[str]] = {}
        self._gone: set[str] = set()
        self._scanned_to: int | None = None

    async def delete(self, run_id: str, damaged: bool) -> None:
        row = await find_row(self._store, run_uuid(run_id))
        self._scanned_to = row.position  # A follow-up is always newer.
        await self._delete(row, damaged, dry_run=False, named=True)

    async def prune(self, selection: RunFilter, dry_run: bool, damaged: bool) -> Pruned:
        result, named = Pruned(dry_run), selection.run_ids is not None
        # Newest first, so that a whole conversation can go at once.
        async for row in selection.rows(self._store, newest_first=True):
            try:
                if named or info_of(row).state.terminal:
                    await self._delete(row, damaged, dry_run, named)
                    result.deleted.append(row.run_id)
            except (WrongState, RunBusy, TamperEvident) as error:
                result.kept[row.run_id] = str(error)
            except UnknownRun:
                continue  # Somebody else has just deleted it.
        result.deleted.reverse()
        return result

    async def _delete(self, row: RunRow, damaged: bool, dry_run: bool, named: bool) -> None:
        run_id, run = row.run_id, None
        if row.driven:
            raise _busy(run_id)
        try:
            run = await self._read(row)
        except TamperEvident as error:
            if not damaged:
                hint = f"{error.detail}. To delete it all the same, say that it is damaged"
                raise TamperEvident(run_id, error.seq, f"{hint} (--damaged)") from None
        if run is not None and run.state.custody != COPY:  # A copy's original is elsewhere.
            self._require_ended(run, named)
            await self._require_family_ended(run)
        words = last_words(run) if run else await self._damaged_last_words(row)
        wrote = run is None or any(e.payload.get("effect", "read") != "read" for e in run.events)
        claims = [ClaimChange(deletion_key(run_id), words)]
        claims += await self._leave_conversation(row, wrote)
        claims += await before_deleting(self._store, row)
        if not dry_run:
            await remove(self._store, row, claims)
        self._gone.add(run_id)

    async def _read(self, row: RunRow) -> SoundRun:
        if (run := await read_run(self._store, row)) is None:
            raise UnknownRun(f"Run {row.run_id} has just been deleted.")
        await self._documents.check(run)
        return run

    async def _damaged_last_words(self, row: RunRow) -> bytes:
        if row.listing.phase == IMPORTING or info_of(row).custody == COPY:
            return await self._store.claim(deletion_key(row.run_id)) or NEVER_ACTED
        return b"%d" % row.next_seq

    def _require_ended(self, run: SoundRun, named: bool) -> None:
        row, note = run.row, run.state.custody_note
        if run.state.custody == MOVED and run.can_act and not (named or has_arrived(note)):
            raise WrongState(
                f"Run {row.run_id} was moved before it was done, and nothing here shows that it"
                " arrived. Once it has, delete it by its id."
            )
        if run.state.terminal is None:
            raise WrongState(
                f"Run {row.run_id} is {run.state.status()}. Let it finish, or abandon it, before"
                " deleting it."
            )
        for write in run.state.open_writes():
            raise WrongState(
                f"Run {row.run_id} is the only record of the write at event {write.seq}, which may"
                " or may not have happened. Resolve it before deleting the run."
            )

    async def _require_family_ended(self, run: SoundRun) -> None:
        run_id, parent = run.row.run_id, info_of(run.row).parent
        for other in filter(None, (parent, *run.state.children.open)):
            row = await row_of(self._store, other)
            if row and not (info := info_of(row)).state.terminal and not info.custody:
                raise WrongState(
                    f"Run {run_id} is {'a child' if other == parent else 'the parent'} of run"
                    f" {other}, which is {info.state}. Let that finish, or abandon it, first."
                )

    async def _leave_conversation(self, row: RunRow, wrote: bool) -> list[ClaimChange]:
        """The claim changes that take a run out of its conversation, if nothing follows it up.

        They are guarded, so a follow-up that starts at this very moment stops the deletion.
        """
        if (run := info_of(row)).kind in ("graph", "flow"):
            return []
        key = follow_up_key(run.id)
        changes = [ClaimChange(key, None, True, await self._store.claim(key))]
        async for other in each_row(self._store, RunQuery(after=self._scanned_to)):
            if earlier := info_of(other).after:
                self._follow_ups.setdefault(earlier, set()).add(other.run_id)
            self._scanned_to = other.position
        for later in sorted(self._follow_ups.get(run.id, set()) - self._gone):
            raise WrongState(
                f"Run {later} continues the conversation of run {run.id}. Delete that one first."
            )
        # A new follow-up's model would not know of this run's writes, and could make them again.
        own = run.id.encode()
        if run.after and not wrote and await self._store.claim(follow_up_key(run.after)) == own:
            changes.append(ClaimChange(follow_up_key(run.after), None, True, own))
        return changes


def _busy(run_id: str) -> RunBusy:
    return RunBusy(f"Run {run_id} is in use just now, and was not deleted. Try again.")
