"""Checking that what a store holds is what was written."""

from __future__ import annotations

import asyncio
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter

from ...graph import Graph
from ...journal import ACTIVE, Records, Summary
from ...log import (
    COPY,
    AnyEvent,
    Event,
    RunState,
    TamperEvident,
    has_checkpoint,
    read_checkpoint,
    unpack,
    unseal,
)
from ...specs import RunRow, Store
from ...values import SalvorError, brief, brief_json, hash_value
from ..relatives import row_of
from .results import Damage, Verified
from .selection import RunFilter

IMPORTING = "importing"  # The phase of a run that has not yet arrived whole.

_LONG_LOG = 5000  # Events. Checking more would keep the event loop for over 10 ms.


@dataclass
class SoundRun:
    """A run whose records and summary have been checked."""

    row: RunRow
    records: Records
    events: list[AnyEvent]
    state: RunState

    @property
    def after(self) -> str | None:
        """The run whose conversation it continues."""
        head = self.events[0]
        return head.payload.get("after") if head.kind == "RunStarted" else None

    @property
    def can_act(self) -> bool:
        """Whether it may yet make a call or have a write resolved, in the store that owns it."""
        state = self.state
        return self.unfinished or state.open_write_count + state.writes_moved > 0

    @property
    def unfinished(self) -> bool:
        """Whether nothing but a move has ended it."""
        end = self.state.terminal
        return end is None or self.events[end.seq].kind == "RunMoved"

    @property
    def history(self) -> Records:
        """Its records. For a copy, only those that it shares with the original."""
        note = self.state.custody_note
        if note is None or self.state.custody != COPY:
            return self.records
        return self.records[: self.index_of(note)]

    def index_of(self, event: Event) -> int:
        """Which of the records holds this event."""
        return bisect_right(self.records, event.seq, key=itemgetter(0)) - 1

    def document_keys(self) -> Iterator[tuple[int, str]]:
        """The documents that it needs, each with the event that names it."""
        for event in self.events:
            if event.kind == "GraphRunStarted":
                yield event.seq, f"graph:{event.payload['graph_hash']}"
            elif event.kind == "ChildStarted" and "definitions" in event.payload:
                yield event.seq, f"graph:{event.payload['hash']}"
            elif (
                event.kind in ("RunStarted", "ChildStarted", "HandedOff")
                and "definition" in event.payload
            ):
                yield event.seq, event.payload["definition"]
            if event.kind in ("GraphRunStarted", "ChildStarted"):
                yield from ((event.seq, k) for k in event.payload.get("definitions", {}).values())


def check_run(row: RunRow, records: Records) -> SoundRun:
    """Raise `TamperEvident` unless the records chain and the row says what they add up to."""
    run_id = row.run_id
    if row.listing.phase == IMPORTING:
        raise TamperEvident(run_id, row.next_seq, "its import has not finished; import it again")
    events, chain = unseal(run_id, records)
    summary = Summary.of(row)
    if len(events) > row.next_seq:
        raise TamperEvident(run_id, row.next_seq, "the log goes on past its recorded end")
    if len(events) < row.next_seq or not events:
        raise TamperEvident(run_id, len(events), "the end of the log is missing")
    if chain.hex() != summary.chain:
        raise TamperEvident(run_id, records[-1][0], "the log does not end as its summary says")
    try:
        state = RunState(events)
        truth = Summary.from_state(state, summary.epoch, chain, summary.held)
        truth = truth._replace(checkpoint=_last_checkpoint(run_id, records, state))
    except (AssertionError, AttributeError, LookupError, TypeError, ValueError):
        raise TamperEvident(run_id, 0, "its events do not make a run") from None
    status = state.status().value
    facts = [
        *zip(Summary._fields, summary, truth, strict=True),
        ("custody", summary.custody or "own", state.custody or "own"),
        ("labels", dict(row.labels), events[0].payload.get("labels", {})),
        ("phase", status if row.listing.phase == ACTIVE else row.listing.phase, status),
    ]
    for name, said, true in facts:
        if said != true and not (said is None and name in Summary._field_defaults):
            detail = f"its summary has {name} {brief_json(said)}, but its log {brief_json(true)}"
            raise TamperEvident(run_id, len(events) - 1, detail)
    return SoundRun(row, list(records), events, state)


def _last_checkpoint(run_id: str, records: Records, state: RunState) -> int | None:
    """Where it is. With the records after it, it must add up to what the whole log does."""
    for at in reversed(range(len(records))):
        seq, record = records[at]
        if has_checkpoint(record):
            if (log := read_checkpoint(run_id, seq, record)) is not None:
                log += unseal(run_id, records[at + 1 :], log.length, record[:32])[0]
                fold = log.fold()
                if (fold.totals(), fold.to_dict()) != (state.totals(), state.to_dict()):
                    raise TamperEvident(run_id, seq, "its checkpoint differs from its events")
            return seq
    return None


async def read_run(store: Store, row: RunRow) -> SoundRun | None:
    """A run as it stood at one moment, checked. None if it has just been deleted."""
    records = await store.read(row.run_id)
    if (later := await row_of(store, row.run_id)) is None:
        return None
    if later.next_seq > row.next_seq:  # It is being driven.
        records = [record for record in records if record[0] < row.next_seq]
    if row.next_seq > _LONG_LOG:
        return await asyncio.to_thread(check_run, row, records)
    return check_run(row, records)


def is_genuine(key: str, body: bytes) -> bool:
    """Whether a document has the hash that its key promises. Other plugins' keys promise none."""
    kind, _, digest = key.partition(":")
    try:
        if kind == "graph":
            return Graph.load(unpack(body)).hash == digest
        return kind != "agent" or hash_value(unpack(body))[-16:] == digest.rpartition(":")[2]
    except (SalvorError, AttributeError, LookupError, TypeError, ValueError, zlib.error):
        return False


class Documents:
    """Reads and checks each document once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._sound: set[str] = set()

    async def check(self, run: SoundRun) -> None:
        for seq, key in run.document_keys():
            if key not in self._sound:
                body = (await self._store.documents(key)).get(key)
                if body is None and seq == 0 and key.startswith("graph:") and run.state.terminal:
                    continue  # A graph that was driven by hand, with `run_graph`, is not stored.
                if body is None or not is_genuine(key, body):
                    what = "is missing" if body is None else "was changed"
                    raise TamperEvident(run.row.run_id, seq, f"its document {brief(key)} {what}")
                self._sound.add(key)


async def verify(store: Store, selection: RunFilter) -> Verified:
    result, documents = Verified(), Documents(store)
    async for row in selection.rows(store):
        result.runs += 1
        try:
            if run := await read_run(store, row):
                result.events += len(run.events)
                await documents.check(run)
        except TamperEvident as error:
            result.damaged.append(Damage(error.run_id, error.seq, error.detail))
    return result
