"""Reading as little of a log as will do: what is cached, or the last checkpoint, and what follows.

Whichever it starts from, what is read must chain to the hash in the run's summary.
"""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..log import (
    GENESIS,
    AnyEvent,
    CompactLog,
    RunState,
    TamperEvident,
    checkpoint_before,
    has_checkpoint,
    read_checkpoint,
    unseal,
)
from ..specs import RunRow, Store
from .deadlines import DeadlineQueue
from .summary import Summary
from .weighing import MOST_WEIGHT, weight_of_events, weight_of_log

Records = Sequence[tuple[int, bytes]]

_RECORDS_AT_ONCE = 250  # About 5 ms of work, after which others get a turn.
WORTH_CACHING = 64  # Events. A shorter log is read as quickly as its row.
_MOST_RUNS = 1024


class Backlog(NamedTuple):
    """What a process with no cache must read for a run, and when to checkpoint it again."""

    events: int = 0
    bytes: int = 0  # Of the records since the last checkpoint.
    next_try: int = 0  # In `events`.
    last_size: int = 0  # Of the last checkpoint that was made, whether or not it was stored.

    def plus(self, earlier: Backlog) -> Backlog:
        """With that of the runs before it in its conversation."""
        events, size = self.events + earlier.events, self.bytes + earlier.bytes
        return Backlog(events, size, earlier.next_try, earlier.last_size)


@dataclass
class Loaded:
    """A log as far as it has been read. One that is in the cache is never changed."""

    log: CompactLog = field(default_factory=CompactLog)
    state: RunState = field(default_factory=RunState)
    chain: bytes = GENESIS
    backlog: Backlog = field(default_factory=Backlog)
    deadlines: DeadlineQueue = field(default_factory=DeadlineQueue)

    def copy(self) -> Loaded:
        log, state, deadlines = self.log.plus(), self.state.copy(), self.deadlines.copy()
        return Loaded(log, state, self.chain, self.backlog, deadlines)

    async def extend(self, row: RunRow, records: Records) -> None:
        """Add the records that follow, as far as `row` has them."""
        start = self.state.next_seq
        events, self.chain = await unseal_in_turns(row, records, start, self.chain, self.state)
        self.log += events
        for event in events:
            if event.seq in self.state.waits:
                self.deadlines.add(self.state.waits[event.seq])
        count, size, next_try, last_size = self.backlog
        for seq, record in records:
            size += len(record)
            if has_checkpoint(record):
                count, size, last_size = start - seq, 0, len(record)
        self.backlog = Backlog(count + len(events), size, next_try, last_size)


class LogCache:
    """The logs of the open runs that were used last. It holds data only, and never code."""

    def __init__(self) -> None:
        self._runs: OrderedDict[str, tuple[Loaded, int]] = OrderedDict()  # Each with its weight.
        self._weight = 0

    def get(self, run_id: str) -> Loaded | None:
        if run_id not in self._runs:
            return None
        self._runs.move_to_end(run_id)
        return self._runs[run_id][0]

    def put(self, run_id: str, loaded: Loaded | None) -> None:
        old, weight = self._runs.pop(run_id, (None, 0))
        self._weight -= weight
        if loaded is None or loaded.state.terminal or loaded.state.next_seq < WORTH_CACHING:
            return
        if old and old.log.folded == loaded.log.folded:  # It has only grown.
            weight += weight_of_events(loaded.log[len(old.log) :])
        else:
            weight = weight_of_log(loaded.log)
        if weight <= MOST_WEIGHT:
            self._runs[run_id], self._weight = (loaded, weight), self._weight + weight
        while len(self._runs) > _MOST_RUNS or self._weight > MOST_WEIGHT:
            self._weight -= self._runs.popitem(last=False)[1][1]


async def read_log(store: Store, row: RunRow) -> list[AnyEvent]:
    """The run's events as far as `row` has them, with the whole chain verified."""
    return (await unseal_in_turns(row, await store.read(row.run_id), 0, GENESIS))[0]


async def load_whole(store: Store, row: RunRow) -> Loaded:
    await (loaded := Loaded()).extend(row, await store.read(row.run_id))
    return loaded


async def load(store: Store, row: RunRow, cache: LogCache) -> Loaded:
    """What a replay and the fold need of a log. Copy it before changing it."""
    summary, cached = Summary.of(row), cache.get(row.run_id)
    length = cached.state.next_seq if cached else 0
    if cached and length == row.next_seq and cached.chain.hex() == summary.chain:
        return cached
    loaded = None
    if cached and (summary.checkpoint or 0) < length < row.next_seq:
        with suppress(TamperEvident):  # The id may have come to mean another log, by an import.
            await (newer := cached.copy()).extend(row, await store.read(row.run_id, length))
            loaded = newer
    loaded = loaded or await _from_checkpoint(store, row, summary.checkpoint)
    loaded = replace(loaded, log=loaded.log.since_restart(loaded.state))
    cache.put(row.run_id, loaded)
    return loaded


async def load_from(store: Store, row: RunRow, cache: LogCache, seq: int) -> Loaded:
    """Like `load`, with every event from `seq` on."""
    if (latest := Summary.of(row).checkpoint) is not None:
        if (loaded := await load(store, row, cache)).log.is_whole_from(seq):
            return loaded
        # The first checkpoint that is too late says where the one before it is.
        for at, record in await store.read(row.run_id, min(latest, seq - 1)):
            if has_checkpoint(record):
                for start in (at, checkpoint_before(record)):
                    if 0 < start < seq:
                        loaded = await _from_checkpoint(store, row, start)
                        if loaded.log.is_whole_from(seq):
                            return loaded
                break
    return await load_whole(store, row)


async def _from_checkpoint(store: Store, row: RunRow, seq: int | None) -> Loaded:
    records = () if seq is None else await store.read(row.run_id, seq)
    if not records or (log := read_checkpoint(row.run_id, *records[0])) is None:
        return await load_whole(store, row)
    state, record = log.fold(), records[0][1]
    backlog = Backlog(len(log), 0, 2 * len(log), len(record))
    loaded = Loaded(log, state, record[:32], backlog, DeadlineQueue(state.waits.values()))
    await loaded.extend(row, records[1:])
    return loaded


async def unseal_in_turns(
    row: RunRow, records: Records, seq: int, chain: bytes, state: RunState | None = None
) -> tuple[list[AnyEvent], bytes]:
    """The events from `seq` to the end that `row` names, also applied to `state`."""
    events: list[AnyEvent] = []
    for start in range(0, len(records), _RECORDS_AT_ONCE):
        if start:
            await asyncio.sleep(0)
        some = (
            each for each in records[start : start + _RECORDS_AT_ONCE] if each[0] < row.next_seq
        )
        more, chain = unseal(row.run_id, some, seq + len(events), chain)
        events += more
        for event in more if state else ():
            state.apply(event)  # type: ignore[union-attr]
    if (end := seq + len(events)) != row.next_seq or chain.hex() != Summary.of(row).chain:
        raise TamperEvident(row.run_id, end, "the end of the log is missing or replaced")
    return events, chain
