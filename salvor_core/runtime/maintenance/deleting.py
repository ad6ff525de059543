"""Deleting runs that have ended, and nothing that another run or a promise depends on.

A fork has its own copy of its origin's events, and a claim keeps its own outcome, so neither needs
the run. A follow-up does: its conversation is rebuilt from the runs before it.
"""

from __future__ import annotations

from ...context import RunBusy, UnknownRun, WrongState
from ...context.summary import Summary, find_row
from ...log import TamperEvident
from ...specs import ClaimChange, Commit, RunQuery, RunRow, Store
from ..reading import info_of
from ..runs import run_uuid
from ..starts import deletion_key, follow_up_key
from .results import Pruned
from .selection import Selection, each_row
from .verifying import Documents, read_run


def last_words(row: RunRow, sound: bool) -> bytes:
    """What a deletion keeps of a run: enough to tell an export of all of it from an earlier one."""
    return bytes.fromhex(Summary.of(row).chain)[:8] if sound else b"%d" % row.next_seq


class Deleter:
    def __init__(self, store: Store) -> None:
        self._store, self._documents = store, Documents(store)
        self._followers: dict[str, set[str]] = {}
        self._gone: set[str] = set()
        self._scanned_to: int | None = None

    async def delete(self, run_id: str, damaged: bool) -> None:
        row = await find_row(self._store, run_uuid(run_id))
        self._scanned_to = row.position  # A follow-up is always newer.
        await self._delete(row, damaged, dry_run=False)

    async def prune(self, selection: Selection, dry_run: bool, damaged: bool) -> Pruned:
        result, named = Pruned(dry_run), selection.run_ids is not None
        # Newest first, so that a whole conversation can go at once.
        async for row in selection.rows(self._store, newest_first=True):
            try:
                if named or info_of(row).state.terminal:
                    await self._delete(row, damaged, dry_run)
                    result.deleted.append(row.run_id)
            except (WrongState, RunBusy, TamperEvident) as error:
                result.kept[row.run_id] = str(error)
            except UnknownRun:
                continue  # Somebody else has just deleted it.
        result.deleted.reverse()
        return result

    async def _delete(self, row: RunRow, damaged: bool, dry_run: bool) -> None:
        run_id, sound = row.run_id, True
        if row.driven:
            raise _busy(run_id)
        try:
            await self._require_ended(row)
        except TamperEvident as error:
            if not damaged:
                hint = f"{error.detail}. To delete it all the same, say that it is damaged"
                raise TamperEvident(run_id, error.seq, f"{hint} (--damaged)") from None
            sound = False
        retirement = ClaimChange(deletion_key(run_id), last_words(row, sound))
        claims = [retirement, *await self._leave_conversation(row)]
        if not dry_run:
            await self._remove(row, claims)
        self._gone.add(run_id)

    async def _require_ended(self, row: RunRow) -> None:
        if (run := await read_run(self._store, row)) is None:
            raise UnknownRun(f"Run {row.run_id} has just been deleted.")
        await self._documents.check(run)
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

    async def _leave_conversation(self, row: RunRow) -> list[ClaimChange]:
        """Guarded, so that a follow-up which starts at this moment stops the deletion."""
        if (run := info_of(row)).kind in ("graph", "flow"):
            return []
        key = follow_up_key(run.id)
        changes = [ClaimChange(key, None, True, await self._store.claim(key))]
        async for other in each_row(self._store, RunQuery(after=self._scanned_to)):
            if earlier := info_of(other).after:
                self._followers.setdefault(earlier, set()).add(other.run_id)
            self._scanned_to = other.position
        for follower in sorted(self._followers.get(run.id, set()) - self._gone):
            raise WrongState(
                f"Run {follower} continues the conversation of run {run.id}. Delete that one first."
            )
        own = run.id.encode()
        if run.after and await self._store.claim(follow_up_key(run.after)) == own:
            changes.append(ClaimChange(follow_up_key(run.after), None, True, own))
        return changes

    async def _remove(self, seen: RunRow, claims: list[ClaimChange]) -> None:
        store, run_id = self._store, seen.run_id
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


def _busy(run_id: str) -> RunBusy:
    return RunBusy(f"Run {run_id} is in use just now, and was not deleted. Try again.")
