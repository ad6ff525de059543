"""Finding runs. Each query is planned for its own values, so it suits the tables as they are."""

import json
from collections.abc import Sequence
from typing import Any

from salvor_core.specs import Listing, RunQuery, RunRow

from .commits import clamp, label_key

COLUMNS = "id, key, epoch, next_seq, unread, phase, due_at, waiting, labels, summary, owner"

_LAPSED = "(SELECT salvor.lapsed($1))::bigint[]"  # A subquery is run once, and only if needed.
_DRIVEN = f"CASE WHEN owner IS NULL THEN false ELSE owner <> ALL ({_LAPSED}) END"
# Each has an index, so looking for work costs nothing for runs that are driven or asleep.
_WAYS_TO_BE_DUE = (
    "owner IS NULL AND due_at <= 0",
    "owner IS NULL AND due_at > 0",
    f"owner = ANY ({_LAPSED})",
)


def select(query: RunQuery, me: int) -> tuple[str, list[object]]:
    """A statement whose rows are `COLUMNS` and whether the run is driven."""
    values: list[object] = [me]

    def bind(value: object) -> str:
        values.append(value)
        return f"${len(values)}"

    tests = ["true"]
    if query.run_id is not None:
        tests.append(f"id = {bind(query.run_id)}")
    if query.phases is not None:
        tests.append(f"phase IN ({', '.join(map(bind, query.phases)) or 'NULL'})")
    for label in query.labels.items():
        tests.append(
            f"key IN (SELECT run FROM salvor.labels WHERE label = {bind(label_key(*label))})"
        )
    for name, value in query.without_labels:
        line = label_key(name, "").removesuffix('"]') if value is None else label_key(name, value)
        tests.append(f"strpos(concat(chr(10), labels), chr(10) || {bind(line)}) = 0")
    if query.waiting:
        tests.append("waiting")
    if query.with_mail:
        tests.append("unread > 0")
    if query.after is not None:
        tests.append(f"key {'<' if query.newest_first else '>'} {bind(clamp(query.after))}")
    order = f"ORDER BY key {'DESC' if query.newest_first else 'ASC'}"
    if query.limit is not None:
        order += f" LIMIT {bind(clamp(query.limit))}"
    source = f"FROM salvor.runs WHERE {' AND '.join(tests)}"
    if query.due_by is None:
        return f"SELECT {COLUMNS}, {_DRIVEN} {source} {order}", values
    source += f" AND due_at <= {bind(clamp(query.due_by))}"
    ways = (f"(SELECT {COLUMNS}, false {source} AND {way} {order})" for way in _WAYS_TO_BE_DUE)
    return f"{' UNION ALL '.join(ways)} {order}", values


def to_row(row: Sequence[Any]) -> RunRow:
    run_id, key, epoch, next_seq, unread, phase, due_at, waiting, labels, summary, _, driven = row
    listing, labels = (
        Listing(phase, due_at, waiting),
        dict(map(json.loads, (labels or "").splitlines())),
    )
    return RunRow(run_id, key, epoch, next_seq, driven, unread, listing, labels, summary)
