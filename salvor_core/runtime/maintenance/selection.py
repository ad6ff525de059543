"""Choosing runs, a page at a time."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field, replace

from ...journal import find_row
from ...log import State, from_datetime
from ...specs import RunQuery, RunRow, Store
from ...values import to_json
from ..queries import Names, as_list, info_of, parse_states
from ..views import run_uuid

PAGE = 500


async def each_row(store: Store, query: RunQuery) -> AsyncIterator[RunRow]:
    query = replace(query, limit=PAGE)
    while True:
        rows = await store.runs(query)
        for row in rows:
            yield row
        if len(rows) < PAGE:
            return
        query.after = rows[-1].position


@dataclass
class RunFilter:
    """Which runs a maintenance verb applies to. A run must meet every condition that is set."""

    run_ids: list[str] | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    states: set[State] | None = None
    idle_since: int | None = None

    @classmethod
    def of(cls, run_ids: Names, labels: Mapping[str, str] | None, state: Names) -> RunFilter:
        ids = None if run_ids is None else list(dict.fromkeys(map(run_uuid, as_list(run_ids))))
        return cls(ids, to_json(labels or {}), parse_states(state))

    async def rows(self, store: Store, newest_first: bool = False) -> AsyncIterator[RunRow]:
        """The chosen runs, in order of creation. An unknown id raises before any is yielded."""
        async for row in self._candidates(store, newest_first):
            if self._wants(row):
                yield row
                await asyncio.sleep(0)  # A quick store never yields, and runs share the loop.

    async def _candidates(self, store: Store, newest_first: bool) -> AsyncIterator[RunRow]:
        if self.run_ids is None:
            query = RunQuery(labels=self.labels, newest_first=newest_first)
            async for row in each_row(store, query):
                yield row
        else:
            rows = [await find_row(store, run_id) for run_id in self.run_ids]
            for row in sorted(rows, key=lambda row: row.position, reverse=newest_first):
                yield row

    def _wants(self, row: RunRow) -> bool:
        run = info_of(row)
        return (
            self.labels.items() <= row.labels.items()
            and (self.states is None or run.state in self.states)
            and (self.idle_since is None or from_datetime(run.updated_at) <= self.idle_since)
        )
