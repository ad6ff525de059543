"""Writing runs to a file. It only reads the store, and holds one run in memory at a time."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from pathlib import Path

from ...context import RunBusy, UnknownRun
from ...context.claims import Claim
from ...context.summary import find_row
from ...log import TamperEvident
from ...specs import RunRow, Store
from ..reading import info_of
from .archive import Entry, Item, StoredRun, writing
from .results import Moved
from .selection import PAGE, Selection
from .verifying import Documents, is_genuine, read_run


def holder_of(key: str, value: bytes) -> str:
    """The run that made a claim."""
    kind, _, subject = key.partition(":")
    if kind == "call":
        return Claim.read(value).run_id
    return value.decode() if kind == "after" else subject


async def export_runs(store: Store, path: Path, selection: Selection, all_claims: bool) -> Moved:
    with writing(path) as write:
        export = _Export(store, write)
        async for row in selection.rows(store):
            try:
                await export.add_conversation(row)
            except (RunBusy, TamperEvident, UnknownRun) as error:
                if selection.run_ids is not None:
                    raise
                export.moved.skipped[row.run_id] = str(error)
        await export.add_documents(everything=selection == Selection())
        # Claims are read last, so that none is older than the run that made it.
        await export.add_claims(all_claims)
    return export.moved


class _Export:
    def __init__(self, store: Store, write: Callable[[Item], None]) -> None:
        self.moved = Moved()
        self._store, self._write, self._documents = store, write, Documents(store)
        self._written: set[str] = set()
        self._needed: set[str] = set()

    async def add_conversation(self, row: RunRow) -> None:
        """A run, after the runs that it continues."""
        rows: dict[str, RunRow] = {}
        while row.run_id not in self._written and row.run_id not in rows:
            rows[row.run_id] = row
            if (earlier := info_of(row).after) and earlier not in self._written:
                row = await find_row(self._store, earlier)
        for run_id in reversed(rows):
            await self._add_run(run_id)

    async def add_documents(self, everything: bool) -> None:
        for prefix in [""] if everything else sorted(self._needed):
            for key, body in (await self._store.documents(prefix)).items():
                if is_genuine(key, body):  # A run that needs a damaged one has been skipped.
                    self._write(Entry("document", key, body))
                    self.moved.documents += 1

    async def add_claims(self, everything: bool) -> None:
        async for key, value in self._claims():
            if everything or holder_of(key, value) in self._written:
                self._write(Entry("claim", key, value))
                self.moved.claims += 1

    async def _add_run(self, run_id: str) -> None:
        store = self._store
        row = await find_row(store, run_id)
        run = None if row.driven else await read_run(store, row)
        mail = await store.mail(run_id) if row.unread else ()
        if run is None or row != await find_row(store, run_id):
            raise RunBusy(f"Run {run_id} is being driven. Stop its worker, or let it come to rest.")
        await self._documents.check(run)
        self._write(StoredRun(row, run.records, mail))
        self._written.add(run_id)
        self._needed.update(key for _, key in run.document_keys())
        self.moved.runs.append(run_id)
        self.moved.unfinished += run.state.terminal is None

    async def _claims(self) -> AsyncIterator[tuple[str, bytes]]:
        after = ""
        while page := await self._store.claims(after, PAGE):
            for claim in page:
                yield claim
            after = page[-1][0]
