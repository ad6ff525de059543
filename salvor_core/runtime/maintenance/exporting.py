"""Writing runs to a file, with one run in memory at a time.

A plain export only reads the store. A move first ends each run here, with a `RunMoved` note, and
then writes its log, note and all. So no file hands over a run that can still go on here. The store
keeps the whole log, so if the file never appears or is lost, the next move writes it again.
"""

from __future__ import annotations

import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...journal import RunBusy, UnknownRun, find_row, read_log
from ...log import COPY, MOVED, RunState, TamperEvident
from ...specs import RunRow, Store
from ..queries import info_of
from ..relatives import row_of
from .archive import Entry, Item, StoredRun, writing
from .claims import Outgoing
from .handing_over import Handovers, being_driven, has_arrived, left_from
from .results import Moved
from .selection import PAGE, RunFilter
from .verifying import Documents, SoundRun, is_genuine, read_run

_Move = Callable[[str], Awaitable[object]]  # Ends a run here, because it leaves in this file.


async def export_runs(
    hands: Handovers, path: Path, selection: RunFilter, move: bool, all_claims: bool
) -> Moved:
    """Write the chosen runs to `path`. With `move`, they end in this store."""
    everything, named = selection == RunFilter(), selection.run_ids is not None
    move_id = str(uuid.uuid4())
    move_away = partial(hands.move_away, move=move_id, file=path) if move else None
    with writing(path, move_id if move else None) as write:
        claims = Outgoing(others=all_claims, their_outputs=all_claims and everything)
        export = _Export(hands.store, write, claims, move_away)
        if move and named:  # A refusal must come before any run has ended.
            async for row in export.rows(selection):
                for run_id in await export.with_relatives(row):
                    await export.read(run_id)
        await export.add_runs(selection, strict=named and not move)
        if move:  # Meanwhile some runs have come to rest, and others have been started.
            await export.add_runs(selection, strict=False)
        await export.add_documents(everything)
        # Claims are read last, so that none is older than the run that made it.
        await export.add_claims()
    return export.moved


class _Export:
    """One export in progress: what has been written so far, and what that still needs."""

    def __init__(
        self, store: Store, write: Callable[[Item], None], claims: Outgoing, move: _Move | None
    ) -> None:
        self.moved = Moved()
        self._store, self._write, self._documents = store, write, Documents(store)
        self._claims, self._move = claims, move
        self._written: set[str] = set()
        self._needed: set[str] = set()

    async def rows(self, selection: RunFilter) -> AsyncIterator[RunRow]:
        """The rows of the chosen runs.

        A move chooses a run by the state that it had before it left, so that it can be repeated.
        """
        states = selection.states if self._move else None
        wider = replace(selection, states=None) if states else selection
        async for row in wider.rows(self._store):
            if states and row.run_id not in self._written:
                state = (run := info_of(row)).state
                if run.custody == MOVED:
                    try:
                        state = RunState((await read_log(self._store, row))[:-1]).status()
                    except TamperEvident:  # It may have been meant, so it is reported as skipped.
                        state = next(iter(states))
                if state not in states:
                    continue
            yield row

    async def with_relatives(self, row: RunRow) -> list[str]:
        """A run and all that must go with it: its conversation, and its descendants.

        A family cannot work from two stores, so a move begins at the top of it.
        """
        store = self._store
        if row.run_id in self._written:
            return []
        while self._move and (parent := info_of(row).parent) and parent not in self._written:
            if parent in self.moved.skipped:
                raise RunBusy(f"Run {row.run_id} stays with its parent, run {parent}.")
            if (above := await row_of(store, parent)) is None:
                break
            row = above
        found = await self.conversation(row)
        for member in (members := [row]):  # It grows as their children are found.
            for event in await read_log(store, member) if info_of(member).child_count else ():
                if event.kind == "ChildRunRequested":
                    child = await row_of(store, event.payload["child"])
                    # A fork's log also names the children of its origin.
                    members += [child] if child and info_of(child).parent == member.run_id else []
        return found + [each.run_id for each in members[1:] if each.run_id not in self._written]

    async def conversation(self, row: RunRow) -> list[str]:
        """A run, after the runs that it continues. Those in the file already are left out."""
        found: dict[str, None] = {}
        while row.run_id not in self._written and row.run_id not in found:
            found[row.run_id] = None
            if (earlier := info_of(row).after) and earlier not in self._written:
                row = await find_row(self._store, earlier)
        return list(reversed(found))

    async def read(self, run_id: str) -> tuple[SoundRun, list[bytes]]:
        """A run that is at rest, and its mail."""
        store = self._store
        row = await find_row(store, run_id)
        still = info_of(row).custody == MOVED  # Whoever holds it now will add nothing.
        run = await read_run(store, row) if still or not row.driven else None
        mail = list(await store.mail(run_id)) if row.unread and not still else []
        if run is None or not (still or row == await find_row(store, run_id)):
            raise being_driven(run_id)
        await self._documents.check(run)
        return run, mail

    async def add_runs(self, selection: RunFilter, strict: bool) -> None:
        """Add those that are not in the file yet. Unless `strict`, note why one cannot be."""
        self.moved.skipped.clear()
        async for row in self.rows(selection):
            try:
                family = await self.with_relatives(row)
                for run_id in family if self._move and len(family) > 1 else ():
                    await self.read(run_id)  # None leaves unless all of them can.
                for run_id in family:
                    await self._add_run(run_id)
            except (RunBusy, TamperEvident, UnknownRun) as error:
                if strict:
                    raise
                self.moved.skipped[row.run_id] = str(error)

    async def _add_run(self, run_id: str) -> None:
        run, mail = await self.read(run_id)
        handed = False
        if self._move and run.state.custody == MOVED:
            if handed := await left_from(self._store, run) and not has_arrived(
                run.state.custody_note
            ):
                self.moved.moved_before.append(run_id)
        elif self._move:  # Even a run that has completed can be forked.
            await self._move(run_id)
            run, mail = await self.read(run_id)
            handed = run.state.custody == MOVED
        self._write(StoredRun(run.row, run.records, mail, handed))
        self._written.add(run_id)
        self._needed.update(key for _, key in run.document_keys())
        self._claims.add(run)
        self.moved.runs.append(run_id)
        self.moved.unfinished += run.unfinished if handed else run.state.terminal is None
        if run.state.custody == COPY or (run.can_act and run.state.custody is None):
            self.moved.copies.append(run_id)

    async def add_documents(self, everything: bool) -> None:
        for prefix in [""] if everything else sorted(self._needed):
            for key, body in (await self._store.documents(prefix)).items():
                # A run that needs a damaged one has been skipped.
                if (everything or key == prefix) and is_genuine(key, body):
                    self._write(Entry("document", key, body))
                    self.moved.documents += 1

    async def add_claims(self) -> None:
        after = ""
        while page := await self._store.claims(after, PAGE):
            for key, value in page:
                if (shown := self._claims.shown(key, value)) is not None:
                    self._write(Entry("claim", key, shown))
                    self.moved.claims += 1
            after = page[-1][0]
