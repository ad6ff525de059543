"""Finding runs. Every query walks one index, chosen here because SQLite has no statistics."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from salvor_core.specs import Listing, RunQuery, RunRow
from salvor_core.toolkit import decode

from .commits import clamp
from .database import Database
from .drivers import NOBODY, Drivers

# Editing a blob with SQL turns it into text, which must still come back as bytes to be judged.
COLUMNS = (
    "driver, id, key, epoch, next_seq, unread, phase, due_at, waiting, CAST(labels AS BLOB),"
    " CAST(summary AS BLOB)"
)
_SAMPLE = 500  # Index entries that are counted to tell a rare condition from a common one.

# One step for each owner, however many runs it has.
_OWNERS_OF_DUE_RUNS = """
WITH RECURSIVE owners (owner) AS (
    SELECT 0 UNION ALL
    SELECT (SELECT min(driver) FROM runs WHERE due_at IS NOT NULL AND driver > owner)
    FROM owners WHERE owner IS NOT NULL
) SELECT owner FROM owners WHERE owner IS NOT NULL
"""


class _Condition(NamedTuple):
    test: str  # For a run that was found some other way.
    values: Sequence[Any]
    source: str  # The tables that yield its own runs, filtered by `seek` or else by `test`.
    seek: str = ""
    order: str = "key"


def find(db: Database, query: RunQuery, drivers: Drivers) -> list[RunRow]:
    if query.due_by is not None:
        owners = [owner for (owner,) in db.rows(_OWNERS_OF_DUE_RUNS)]
        gone = [owner for owner in owners if not drivers.alive(owner)]
        return [to_row(row, lambda _: False) for row in _select(db, query, gone)]
    while True:
        rows = _select(db, query, ())
        unsure = {row[0] for row in rows} - drivers.dead
        alive = set(filter(drivers.alive, unsure))
        # A driver that has only now been found dead may have written more since the rows were read.
        if alive == unsure:
            return [to_row(row, alive.__contains__) for row in rows]


def to_row(row: Sequence[Any], alive: Callable[[int], bool]) -> RunRow:
    owner, run_id, key, epoch, next_seq, unread, phase, due_at, waiting, labels, summary = row
    return RunRow(
        run_id,
        key,
        epoch,
        next_seq,
        owner != NOBODY and alive(owner),
        unread,
        Listing(phase, due_at, bool(waiting)),
        read_labels(labels),
        summary,
    )


def read_labels(stored: bytes | None) -> dict[str, str]:
    """Labels that cannot be read count as none, so that their run hides no other."""
    try:
        return dict(decode(stored)) if stored else {}
    except (TypeError, ValueError):
        return {}


def _select(db: Database, query: RunQuery, gone: Sequence[int]) -> list[Any]:
    if query.phases is not None and not query.phases:
        return []
    lead, *others = _conditions(query, gone) or [_Condition("1", (), "runs")]
    if others and query.run_id is None:
        lead, *others = sorted([lead, *others], key=lambda condition: _count(db, condition))
    tests = [lead.seek or lead.test, *(other.test for other in others)]
    values = [value for condition in (lead, *others) for value in condition.values]
    for name, value in query.without_labels:
        label = "name = ?" if value is None else "name = ? AND value = ? AND run = key"
        tests.append(f"(labels IS NULL OR key NOT IN (SELECT run FROM labels WHERE {label}))")
        values += [name] if value is None else [name, value]
    if query.after is not None:
        tests.append(f"{lead.order} {'<' if query.newest_first else '>'} ?")
        values.append(clamp(query.after))
    direction = "DESC" if query.newest_first else "ASC"
    return db.rows(
        f"SELECT {COLUMNS} FROM runs WHERE key IN ("
        f" SELECT key FROM {lead.source} WHERE {' AND '.join(tests)}"
        f" ORDER BY {lead.order} {direction} LIMIT ?) ORDER BY key {direction}",
        [*values, -1 if query.limit is None else clamp(query.limit)],
    )


def _conditions(query: RunQuery, gone: Sequence[int]) -> list[_Condition]:
    found = []
    if query.run_id is not None:
        found.append(_Condition("id = ?", [query.run_id], "runs"))
    if query.with_mail:
        found.append(_Condition("unread > 0", (), "runs INDEXED BY runs_with_mail"))
    if query.due_by is not None:
        test = f"driver IN ({','.join(map(str, gone))}) AND due_at <= ?"
        found.append(_Condition(test, [clamp(query.due_by)], "runs INDEXED BY runs_due"))
    if query.waiting:
        found.append(_Condition("waiting = 1", (), "runs INDEXED BY runs_waiting"))
    for label in query.labels.items():
        seek = "name = ? AND value = ? AND run = key"
        test = f"EXISTS (SELECT 1 FROM labels WHERE {seek})"
        found.append(_Condition(test, label, "labels CROSS JOIN runs", seek, "run"))
    if query.phases is not None:
        test = f"phase IN ({','.join('?' * len(query.phases))})"
        found.append(_Condition(test, query.phases, "runs INDEXED BY runs_by_phase"))
    return found


def _count(db: Database, condition: _Condition) -> int:
    some = f"SELECT 1 FROM {condition.source} WHERE {condition.seek or condition.test}"
    return int(db.value(f"SELECT count(*) FROM ({some} LIMIT {_SAMPLE})", condition.values))
