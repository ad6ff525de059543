"""A whole store in memory, as plain synchronous code, for other stores to build on.

A store adds durability, and a way to know which drivers are alive.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from heapq import nsmallest
from itertools import islice

from .store import (
    Commit,
    Listing,
    Refusal,
    RunQuery,
    RunRow,
    refusal_for,
)


@dataclass(slots=True)
class _Run:
    position: int
    owner: str | None
    listing: Listing
    labels: dict[str, str]
    epoch: int = 1
    next_seq: int = 0
    summary: bytes = b""
    records: list[tuple[int, bytes]] = field(default_factory=list)
    mail: list[bytes] = field(default_factory=list)

    @property
    def unread(self) -> int:
        return len(self.mail)

    def row(self, run_id: str, alive: Callable[[str], bool]) -> RunRow:
        return RunRow(
            run_id,
            self.position,
            self.epoch,
            self.next_seq,
            self.owner is not None and alive(self.owner),
            self.unread,
            self.listing,
            dict(self.labels),
            self.summary,
        )

    def matches(self, query: RunQuery, alive: Callable[[str], bool]) -> bool:
        phase, due_at, waiting = self.listing
        direction = -1 if query.newest_first else 1
        return (
            (not query.with_mail or bool(self.mail))
            and (query.due_by is None or (due_at is not None and due_at <= query.due_by))
            and (query.phases is None or phase in query.phases)
            and (not query.waiting or waiting)
            and (query.after is None or (self.position - query.after) * direction > 0)
            and query.labels.items() <= self.labels.items()
            and not any(
                name in self.labels and value in (None, self.labels[name])
                for name, value in query.without_labels
            )
            and (query.due_by is None or self.owner is None or not alive(self.owner))
        )


@dataclass(slots=True)
class Tables:
    """Each method does what its namesake in `Store` does. `Store.claims` is `claims_after` here.

    A `driver` is a name used for one opening only, and `alive` says whether it is still open.

    The same calls in the same order always build the same tables, so a list of calls is a log.
    """

    by_id: dict[str, _Run] = field(default_factory=dict)
    claims: dict[str, bytes] = field(default_factory=dict)
    by_key: dict[str, bytes] = field(default_factory=dict)
    created: int = 0

    def append(self, commits: Sequence[Commit], driver: str) -> list[Refusal | None]:
        return [self._commit(commit, driver) for commit in commits]

    def read(self, run_id: str, from_seq: int = 0) -> list[tuple[int, bytes]]:
        records = run.records if (run := self.by_id.get(run_id)) else []
        return records[bisect_left(records, (from_seq, b"")) :]

    def runs(self, query: RunQuery, alive: Callable[[str], bool]) -> list[RunRow]:
        ids: Iterable[str] = reversed(self.by_id) if query.newest_first else self.by_id
        if query.run_id is not None:
            ids = self.by_id.keys() & {query.run_id}
        found = (run_id for run_id in ids if self.by_id[run_id].matches(query, alive))
        return [self.by_id[run_id].row(run_id, alive) for run_id in islice(found, query.limit)]

    def acquire(self, run_id: str, driver: str, alive: Callable[[str], bool]) -> RunRow | None:
        run = self.by_id.get(run_id)
        if run is None or (run.owner is not None and alive(run.owner)):
            return None
        run.owner, run.epoch = driver, run.epoch + 1
        return run.row(run_id, lambda _: True)

    def release(self, run_id: str, epoch: int, driver: str) -> bool:
        run = self.by_id.get(run_id)
        if run is None or (run.owner, run.epoch) != (driver, epoch):
            return False
        run.owner = None
        return True

    def post(self, run_id: str, message: bytes) -> bool:
        if run := self.by_id.get(run_id):
            run.mail.append(message)
            run.listing = run.listing._replace(due_at=0)
        return run is not None

    def mail(self, run_id: str) -> list[bytes]:
        return list(run.mail) if (run := self.by_id.get(run_id)) else []

    def claim(self, key: str) -> bytes | None:
        return self.claims.get(key)

    def claims_after(self, after: str, limit: int) -> list[tuple[str, bytes]]:
        return nsmallest(limit, (claim for claim in self.claims.items() if claim[0] > after))

    def put_documents(self, documents: Mapping[str, bytes]) -> bool:
        """Returns whether any was new."""
        new = {key: body for key, body in documents.items() if key not in self.by_key}
        self.by_key.update(new)
        return bool(new)

    def documents(self, prefix: str) -> dict[str, bytes]:
        return {key: body for key, body in self.by_key.items() if key.startswith(prefix)}

    def delete(self, run_id: str, epoch: int, driver: str) -> bool:
        if held := self.release(run_id, epoch, driver):
            del self.by_id[run_id]
        return held

    def _commit(self, commit: Commit, driver: str) -> Refusal | None:
        run = self.by_id.get(commit.run_id)
        if refusal := refusal_for(commit, driver, run, self.claims):
            return refusal
        if run is None:
            assert commit.listing is not None
            self.created += 1
            run = _Run(self.created, driver, commit.listing, dict(commit.labels or {}))
            self.by_id[commit.run_id] = run
        run.next_seq, run.summary = commit.next_seq, commit.summary
        run.listing = commit.listing or run.listing
        run.mail.clear()
        if commit.record is not None:
            run.records.append((commit.seq, commit.record))
        if commit.release:
            run.owner = None
        for change in commit.claims:
            if change.value is None:
                self.claims.pop(change.key, None)
            else:
                self.claims[change.key] = change.value
        return None
