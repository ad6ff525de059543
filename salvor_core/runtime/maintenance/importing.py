"""Adding an export to a store, in an order that is safe to cut short anywhere.

The file is first checked whole, by itself and against the store. Then documents and claims go in,
and only then runs, so no run can go on without them. A run takes one commit for each record, and
until the last it has no summary, so nothing can drive it. Importing the same file again finishes
the job.
"""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import TypeVar

from ...context.claims import DONE, UNFINISHED, Claim
from ...context.summary import Summary
from ...log import TamperEvident
from ...specs import ClaimChange, Commit, Listing, RunRow, Store
from ...values import brief, encode
from ..runs import run_uuid
from ..starts import deletion_key
from .archive import Archive, Entry, StoredRun
from .deleting import last_words
from .exporting import holder_of
from .results import ImportConflict, Moved
from .selection import row_of
from .verifying import IMPORTING, check_run, is_genuine, read_run

T = TypeVar("T", StoredRun, Entry)

_ARRIVING = Listing(IMPORTING, None, False)
# Only a commit can change claims, so an import has a run of its own. That also keeps others out.
_CARRIER = RunRow(run_uuid("salvor import"), 0, 0, 0, False, 0, _ARRIVING, {}, b"")
_BATCH_ITEMS, _BATCH_BYTES = 200, 8 * 2**20


async def import_runs(store: Store, path: Path) -> Moved:
    with Archive.open(path) as archive:
        importer = _Import(store, archive, path)
        await importer.check()
        await importer.apply()
    return importer.moved


class _Import:
    def __init__(self, store: Store, archive: Archive, path: Path) -> None:
        self.moved = Moved()
        self._store, self._archive, self._path = store, archive, path
        self._in_file: set[str] = set()
        self._new: set[str] = set()
        self._mail_owed: dict[str, Sequence[bytes]] = {}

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

    async def apply(self) -> None:
        store = self._store
        epoch = (await self._reserve(_CARRIER)).epoch
        try:
            for entries in _batches(item for item in self._archive if isinstance(item, Entry)):
                await self._add_entries(entries, epoch)
            runs = (item for item in self._archive if isinstance(item, StoredRun))
            for batch in _batches(run for run in runs if run.row.run_id in self._new):
                await self._add_runs(batch)
            for run_id, mail in self._mail_owed.items():
                for message in mail:
                    await store.post(run_id, message)
        finally:
            await store.delete(_CARRIER.run_id, epoch)

    async def _check_run(self, stored: StoredRun) -> None:
        row, run_id = stored.row, stored.row.run_id
        try:
            run = check_run(row, stored.records)
        except TamperEvident as error:
            raise self._archive.refuse(error) from None
        if run_id in self._in_file or (run.after and run.after not in self._in_file):
            raise self._archive.refuse(f"run {run_id} is out of place")
        self._in_file.add(run_id)
        here = await row_of(self._store, run_id)
        restorable = None, last_words(row, True), last_words(row, False)
        if here is not None and here.listing.phase != IMPORTING:
            await self._require_same(stored, here)
        elif await self._store.claim(deletion_key(run_id)) not in restorable:
            raise self._conflict(f"run {run_id} was deleted here after it had gone on differently")
        else:
            begun = list(await self._store.read(run_id)) if here else []
            if begun != stored.records[: len(begun)]:
                raise self._conflict(f"an import of another run {run_id} was cut short here")
            self._new.add(run_id)
            self.moved.unfinished += run.state.terminal is None

    async def _require_same(self, stored: StoredRun, here: RunRow) -> None:
        """The run may have gone on here since an earlier import."""
        run_id, last = here.run_id, stored.records[-1]
        if list(await self._store.read(run_id, last[0]))[:1] != [last]:
            raise self._conflict(f"this store has another run {run_id}, or an earlier state of it")
        self.moved.skipped[run_id] = "it is here already"
        if here.next_seq == stored.row.next_seq:
            have = await self._store.mail(run_id)
            self._mail_owed[run_id] = [message for message in stored.mail if message not in have]

    async def _check(self, entry: Entry) -> None:
        try:
            if entry.kind == "claim":
                await self._change_for(entry)
            elif not is_genuine(entry.key, entry.value):
                raise ValueError
        except (TypeError, ValueError, zlib.error):
            raise self._archive.refuse(f"the {entry.kind} {brief(entry.key)} is damaged") from None

    async def _change_for(self, entry: Entry) -> ClaimChange | None:
        """What a claim in the file does to the store's. No write is ever freed to happen again."""
        _, key, value = entry
        store, kind, holder = self._store, key.partition(":")[0], holder_of(key, value)
        here = await store.claim(key)
        take = ClaimChange(key, value, True, here)
        if here == value or (key == deletion_key(holder) and (here or holder in self._new)):
            return None
        # What this store knows of its own runs is at least as new as what the file does.
        known = holder not in self._new and bool(
            await row_of(store, holder) or await store.claim(deletion_key(holder))
        )
        status = Claim.read(value).status if kind == "call" else None
        if here is None:
            return None if known and status != DONE else take
        if holder_of(key, here) == holder:
            return None if known else take
        if status is not None:
            status_here = Claim.read(here).status
            if known or status == UNFINISHED or status == status_here == DONE:
                return None
            if status_here == UNFINISHED:
                return take
        elif known:
            return None
        both = f"runs {holder} and {holder_of(key, here)} both"
        if status is None:
            raise self._conflict(f"{both} follow up run {key.partition(':')[2]}")
        raise self._conflict(f"{both} hold one idempotency key; resolve the write that is open")

    async def _add_entries(self, entries: list[Entry], epoch: int) -> None:
        documents = {entry.key: entry.value for entry in entries if entry.kind == "document"}
        await self._store.put_documents(documents)
        self.moved.documents += len(documents)
        changes = [await self._change_for(entry) for entry in entries if entry.kind == "claim"]
        if claims := list(filter(None, changes)):
            await self._commit([Commit(_CARRIER.run_id, epoch, 0, 0, None, b"", claims=claims)])
            self.moved.claims += len(claims)

    async def _add_runs(self, runs: list[StoredRun]) -> None:
        """They are made one by one, which keeps their order, and filled side by side."""
        store, held = self._store, {}
        try:
            plans = []
            for run in runs:
                row = await self._reserve(run.row)
                held[row.run_id] = row.epoch
                plans.append(_commits(run, row))
            for commits in zip_longest(*plans):
                await self._commit(list(filter(None, commits)))
            for run in runs:
                for message in run.mail:
                    await store.post(run.row.run_id, message)
            held = {run.row.run_id: held[run.row.run_id] for run in runs if run.mail}
        finally:
            for run_id, epoch in held.items():
                await store.release(run_id, epoch)
        for run in runs:
            if arrived := await row_of(store, run.row.run_id):
                await read_run(store, arrived)
            self.moved.runs.append(run.row.run_id)

    async def _reserve(self, row: RunRow) -> RunRow:
        """Make an empty run, or take up what an import that was cut short left of it."""
        if await row_of(self._store, row.run_id) is None:
            await self._commit([Commit(row.run_id, 0, 0, 0, None, b"", _ARRIVING, row.labels)])
            return row._replace(epoch=1, next_seq=0)
        if (left := await self._store.acquire(row.run_id)) is None:
            raise ImportConflict("Another import into this store is under way. Let it finish.")
        return left

    async def _commit(self, commits: list[Commit]) -> None:
        for refusal in filter(None, await self._store.append(commits)):
            raise ImportConflict(
                f"The store changed during the import of {self._path} ({refusal}). Import it again."
            )

    def _conflict(self, why: str) -> ImportConflict:
        return ImportConflict(f"Nothing was imported from {self._path}: {why}.")


def _commits(run: StoredRun, here: RunRow) -> Iterator[Commit]:
    row, run_id = run.row, run.row.run_id
    ends = [*(seq for seq, _ in run.records[1:]), row.next_seq]
    for (seq, record), end in zip(run.records, ends, strict=True):
        commit = Commit(run_id, here.epoch, seq, end, record, b"")
        if end == row.next_seq:
            commit.summary = encode(tuple(Summary.of(row)._replace(epoch=here.epoch)))
            # A run with mail must not go on without it, and posting makes it due.
            commit.listing = row.listing._replace(due_at=None) if run.mail else row.listing
            commit.release = not run.mail
            commit.claims = [ClaimChange(deletion_key(run_id), None)]
        if seq >= here.next_seq:
            yield commit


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
