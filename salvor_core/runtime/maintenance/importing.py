"""Adding an export to a store, in an order that is safe to cut short anywhere.

The file is first checked whole, by itself and against the store. Then documents and claims go in,
and only then runs, so no run can go on without them. A run takes one commit for each record, and
until the last it has no summary, so nothing can drive it. If the run could still act, that last
commit is the note which says whether it may do so here. Importing the same file again finishes the
job.
"""

from __future__ import annotations

import asyncio
import uuid
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import TypeVar

from ...journal import (
    Command,
    Journal,
    Release,
    Summary,
    away_key,
    become_copy,
    become_ours,
    deletion_key,
    stand_still,
)
from ...log import COPY, MOVED, TamperEvident, kinds
from ...specs import ClaimChange, Commit, Listing, RunRow
from ...values import Json, brief, encode
from ..queries import info_of
from ..relatives import row_of
from ..views import run_uuid
from .archive import Archive, Entry, StoredRun, add_receipt, receipt_in
from .claims import Incoming
from .deleting import LINK, NEVER_ACTED, last_words, remove
from .handing_over import Handovers, arrived_elsewhere, left_from
from .results import ImportConflict, Moved
from .verifying import IMPORTING, SoundRun, check_run, is_genuine, read_run

T = TypeVar("T", StoredRun, Entry)

_ARRIVING = Listing(IMPORTING, None, False)
# Only a commit can change claims, so an import has a run of its own. That also keeps others out.
_CARRIER = RunRow(run_uuid("salvor import"), 0, 0, 0, False, 0, _ARRIVING, {}, b"")
_BATCH_ITEMS, _BATCH_BYTES = 200, 8 * 2**20


async def import_runs(
    hands: Handovers, path: Path, take_over: bool, by: Json, force: bool
) -> Moved:
    with Archive.open(path) as archive:
        importer = _Import(hands, archive, take_over, by)
        await importer.check()
        if take_over and not force:
            await importer.require_unclaimed()
        await importer.apply()
    return importer.moved


class _Import:
    """One import. `check` works out what the store needs from the file, and `apply` adds that."""

    def __init__(self, hands: Handovers, archive: Archive, take_over: bool, by: Json) -> None:
        self.moved = Moved()
        self._store, self._archive, self._path = hands.store, archive, archive.path
        self._hands, self._take_over, self._by = hands, take_over, by
        self._in_file: set[str] = set()
        self._deleted: set[str] = set()  # Runs that came in an earlier move, and have gone since.
        self._new: set[str] = set()  # Runs to add, or to bring up to date. Among them:
        self._noted: set[str] = set()  # those that could act, or are not their store's own;
        self._left_here: set[str] = set()  # those that this store moved away, in this state;
        self._earlier: dict[str, RunRow] = {}  # and those of which it has an earlier state.
        self._to_take: list[str] = []  # Runs that are here already, to be taken over.
        self._receives = False  # Whether a run that the file hands over may go on here.
        self._first = True  # False if the file says that another store has imported it.
        self._claims = Incoming(self._store, self._new, self._conflict)

    async def check(self) -> None:
        conflict = None
        for item in self._archive:
            await asyncio.sleep(0)
            try:
                await (self._check_run(item) if isinstance(item, StoredRun) else self._check(item))
            except ImportConflict as error:
                conflict = conflict or error  # It may yet turn out that the file is damaged.
        if conflict:
            raise conflict

    async def require_unclaimed(self) -> None:
        """Refuse to take over the runs of a move whose file has another store's receipt."""
        if self._receives and (move := self._archive.move):
            own = await self._store.claim(_signature_key(move))
            if receipt_in(self._path, move) not in (None, own and own.decode()):
                raise arrived_elsewhere(str(self._path))

    async def apply(self) -> None:
        store = self._store
        epoch = (await self._reserve(_CARRIER)).epoch
        try:
            if self._receives and self._archive.move:
                self._first = await self._sign(self._archive.move, epoch)
            for entries in _batches(item for item in self._archive if isinstance(item, Entry)):
                await self._add_entries(entries, epoch)
            await self._change_claims(await self._claims.releases(), epoch)
            runs = (item for item in self._archive if isinstance(item, StoredRun))
            for batch in _batches(run for run in runs if run.row.run_id in self._new):
                await self._add_runs(batch)
            for run_id in self._to_take:
                if await self._hands.take_over(run_id, self._by, force=True):
                    self.moved.taken_over.append(run_id)
        finally:
            await store.delete(_CARRIER.run_id, epoch)

    async def _check_run(self, stored: StoredRun) -> None:
        run_id = stored.row.run_id
        try:
            run = check_run(stored.row, stored.records)
        except TamperEvident as error:
            raise self._archive.refuse(error) from None
        if run_id in self._in_file or (run.after and run.after not in self._in_file):
            raise self._archive.refuse(f"run {run_id} is out of place")
        self._in_file.add(run_id)
        left_here = await left_from(self._store, run)
        here = await row_of(self._store, run_id)
        if here is None or here.listing.phase == IMPORTING:
            wanted = await self._may_add(run)
        else:
            wanted = await self._is_newer(run, here, stored.moved, left_here)
        if not wanted:
            return
        if run.after in self._deleted:
            raise self._conflict(f"run {run_id} continues run {run.after}, which was deleted here")
        self._new.add(run_id)
        if run.can_act or run.state.custody:
            self._noted.add(run_id)
        if left_here:
            self._left_here.add(run_id)
        if stored.moved:
            self._receives |= self._take_over or not left_here
        if stored.moved or not run.can_act:  # No store has a later state of it.
            await self._claims.expect(run)

    async def _may_add(self, run: SoundRun) -> bool:
        """Whether to add a run that the store does not have, or has only begun to import."""
        run_id, links = run.row.run_id, [record[:LINK] for _, record in run.history]
        words = await self._store.claim(deletion_key(run_id)) or NEVER_ACTED
        if words not in (NEVER_ACTED, b"%d" % run.row.next_seq) and words[:LINK] not in links:
            if links[-1] not in (words[i : i + LINK] for i in range(0, len(words), LINK)):
                raise self._conflict(
                    f"run {run_id} was deleted here after it had gone on differently"
                )
            self.moved.skipped[run_id] = "it arrived earlier, and has been deleted"
            self._deleted.add(run_id)
            return False
        begun = list(await self._store.read(run_id))
        if begun != run.records[: len(begun)]:
            raise self._conflict(
                f"an import of another run {run_id} was cut short here; finish that import, or"
                " delete the run as damaged"
            )
        return True

    async def _is_newer(self, run: SoundRun, here: RunRow, handed: bool, left_here: bool) -> bool:
        """Whether the file has a later state of a run than the store, where it may have gone on."""
        store, run_id, theirs = self._store, here.run_id, run.history
        custody = info_of(here).custody
        if list(await store.read(run_id, theirs[-1][0]))[:1] != [theirs[-1]]:
            mine = await read_run(store, here)
            # Only a run that cannot have done anything here gives way to a later state of itself.
            is_earlier = mine and mine.history == theirs[: len(mine.history)]
            if not (mine and is_earlier) or (mine.can_act and not custody):
                raise self._conflict(
                    f"this store has another run {run_id}, or an earlier state of it"
                )
            self._earlier[run_id] = here
            return True
        unclaimed = handed and custody == MOVED and here.next_seq == run.row.next_seq
        if unclaimed and not left_here:  # A plain export of its old store came first.
            self._earlier[run_id] = here
            return True
        self.moved.skipped[run_id] = "it is here already"
        if self._take_over and (unclaimed or custody == COPY):
            self._to_take.append(run_id)
            self._receives |= handed
        elif unclaimed:
            self.moved.moved_before.append(run_id)
        return False

    async def _check(self, entry: Entry) -> None:
        try:
            if entry.kind == "claim":
                await self._claims.change_for(entry.key, entry.value)
            elif not is_genuine(entry.key, entry.value):
                raise ValueError
        except (TypeError, ValueError, zlib.error):
            raise self._archive.refuse(f"the {entry.kind} {brief(entry.key)} is damaged") from None

    async def _sign(self, move: str, epoch: int) -> bool:
        """Leave a receipt in the file of a move. False if another store's comes before ours."""
        key = _signature_key(move)
        if (name := await self._store.claim(key)) is None:
            name = uuid.uuid4().hex.encode()
            await self._change_claims([ClaimChange(key, name)], epoch)
        if receipt_in(self._path, move) is None:
            add_receipt(self._path, move, name.decode())
        return receipt_in(self._path, move) in (None, name.decode())

    async def _add_entries(self, entries: list[Entry], epoch: int) -> None:
        documents = {entry.key: entry.value for entry in entries if entry.kind == "document"}
        await self._store.put_documents(documents)
        self.moved.documents += len(documents)
        claims = (entry for entry in entries if entry.kind == "claim")
        found = [await self._claims.change_for(claim.key, claim.value) for claim in claims]
        await self._change_claims(changes := list(filter(None, found)), epoch)
        self.moved.claims += len(changes)

    async def _change_claims(self, changes: list[ClaimChange], epoch: int) -> None:
        if changes:
            await self._commit([Commit(_CARRIER.run_id, epoch, 0, 0, None, b"", claims=changes)])

    async def _add_runs(self, runs: list[StoredRun]) -> None:
        """Create the runs one by one, which keeps their order, and then fill them side by side."""
        store, held = self._store, {}
        try:
            plans = []
            for run in runs:
                await self._remove_older_copy(run_id := run.row.run_id)
                row = await self._reserve(run.row)
                held[run_id] = row.epoch
                plans.append(_commits(run, row, finish=run_id not in self._noted))
            for commits in zip_longest(*plans):
                await self._commit(list(filter(None, commits)))
            for run in runs:
                if (run_id := run.row.run_id) in self._noted:
                    row = run.row._replace(epoch=held[run_id], unread=0)
                    await self._hands.record(row, partial(self._receive, run))
                del held[run_id]
        finally:
            for run_id, epoch in held.items():
                await store.release(run_id, epoch)
        for run in runs:
            if arrived := await row_of(store, run.row.run_id):
                await read_run(store, arrived)
            self.moved.runs.append(run.row.run_id)

    async def _receive(self, run: StoredRun, journal: Journal) -> Release:
        """Record whether a run may act in this store."""
        run_id, state = journal.run_id, journal.state
        handed, left_here = run.moved and state.custody == MOVED, run_id in self._left_here
        for message in run.mail:
            journal.apply(Command.from_bytes(message))
        if handed and self._first and not left_here:
            release = become_ours(journal, kinds.RunArrived)
        elif self._take_over and (handed or state.custody != MOVED):
            release = become_ours(journal, kinds.RunTakenOver, self._by)
            self.moved.taken_over.append(run_id)
        elif state.custody is None or (handed and not left_here):
            release = become_copy(journal)
        else:
            move = await self._store.claim(away_key(run_id)) if left_here else None
            release = stand_still(journal, move)
        assert state.head is not None
        journal.change_claim(state.head, ClaimChange(deletion_key(run_id), None))
        self.moved.unfinished += state.terminal is None
        if state.custody == COPY:
            self.moved.copies.append(run_id)
        if handed and state.custody:
            self.moved.moved_before.append(run_id)
        return release

    async def _remove_older_copy(self, run_id: str) -> None:
        """Delete a copy that is out of date. It has notes of its own, so it cannot be added to."""
        here = self._earlier.get(run_id)
        if here and info_of(here).custody == COPY and (copy := await read_run(self._store, here)):
            await remove(self._store, here, [ClaimChange(deletion_key(run_id), last_words(copy))])

    async def _reserve(self, row: RunRow) -> RunRow:
        """Make an empty run, or take up the part of it that the store has."""
        run_id, store = row.run_id, self._store
        if await row_of(store, run_id) is None:
            await self._commit([Commit(run_id, 0, 0, 0, None, b"", _ARRIVING, row.labels)])
            return row._replace(epoch=1, next_seq=0)
        if (left := await store.acquire(run_id)) is None:
            if run_id == _CARRIER.run_id:
                raise ImportConflict("Another import into this store is under way. Let it finish.")
            raise self._changed(f"run {run_id} is in use")
        try:
            seen = self._earlier.get(run_id)
            if left.listing.phase != IMPORTING and not (seen and seen.next_seq == left.next_seq):
                raise self._changed(f"run {run_id} has gone on")
            at = run_id, left.epoch, left.next_seq, left.next_seq
            await self._commit([Commit(*at, None, b"", _ARRIVING, mail=left.unread)])
        except BaseException:
            await store.release(run_id, left.epoch)
            raise
        return left

    async def _commit(self, commits: list[Commit]) -> None:
        for refusal in filter(None, await self._store.append(commits)):
            raise self._changed(str(refusal))

    def _changed(self, how: str) -> ImportConflict:
        return ImportConflict(
            f"The store changed during the import of {self._path} ({how}). Import it again."
        )

    def _conflict(self, why: str) -> ImportConflict:
        back = " To keep its runs in the store that they left, import it there with --take-over."
        hint = back if self._archive.move else ""
        return ImportConflict(f"Nothing was imported from {self._path}: {why}.{hint}")


def _signature_key(move: str) -> str:
    """The claim that keeps the name by which this store signs for a move."""
    return f"import:{move}"


def _commits(run: StoredRun, here: RunRow, finish: bool) -> list[Commit]:
    """The commits that add the missing records. With `finish`, the last makes the run whole."""
    row, run_id = run.row, run.row.run_id
    ends = [*(seq for seq, _ in run.records[1:]), row.next_seq]
    commits = [
        Commit(run_id, here.epoch, seq, end, record, b"")
        for (seq, record), end in zip(run.records, ends, strict=True)
        if seq >= here.next_seq
    ]
    if finish:
        commits = commits or [Commit(run_id, here.epoch, row.next_seq, row.next_seq, None, b"")]
        last = commits[-1]
        last.summary = encode(tuple(Summary.of(row)._replace(epoch=here.epoch)))
        last.listing, last.release = row.listing._replace(due_at=None), True
        last.claims = [ClaimChange(key(run_id), None) for key in (deletion_key, away_key)]
    return commits


def _batches(items: Iterable[T]) -> Iterator[list[T]]:
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        size += len(item.value) if isinstance(item, Entry) else sum(len(r) for _, r in item.records)
        if len(batch) >= _BATCH_ITEMS or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
