"""Applying a group of commits, inside a write transaction.

Each statement serves the whole group. On a thread, every statement and every row gives up the GIL
and must win it back from the event loop, so their number matters more than their size.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from salvor_core.specs import Commit, Listing, Refusal, StoreError, refusal_for
from salvor_core.toolkit import decode, encode

from .database import Database
from .drivers import NOBODY

SPAN = 1 << 32  # The ids that each run has for its records, and for its mail.
_ROWS_AT_ONCE = 250

_HEADS = """SELECT json_group_array(json_array(id, key, driver, epoch, next_seq, unread))
    FROM runs WHERE id IN ({})"""
_CLAIMS = "SELECT key, value FROM claims WHERE key IN ({})"
_LAST_KEY = "SELECT max(highest_key, coalesce((SELECT max(key) FROM runs), 0)) FROM deleted"

_STEP = f"""UPDATE runs SET next_seq = ?1, summary = ?2
    WHERE id = ? AND driver = ? AND epoch = ? AND next_seq = ? AND unread = 0 AND ?1 < {SPAN}"""
_STEP_RECORD = f"INSERT INTO records SELECT key * {SPAN} + ?, ? FROM runs WHERE id = ?"

_CREATE = "INSERT INTO runs VALUES {}"
_LABEL = "INSERT INTO labels VALUES {}"
_RECORD = "INSERT INTO records VALUES {}"
_CLAIM = "INSERT INTO claims VALUES {} ON CONFLICT (key) DO UPDATE SET value = excluded.value"
_UNCLAIM = "DELETE FROM claims WHERE key IN ({})"


def _update(*columns: str) -> str:
    """Set columns of many runs, all known to exist. Indexes of other columns are not touched."""
    changes = ", ".join(f"{column} = excluded.{column}" for column in columns)
    return (
        f"INSERT INTO runs (key, {', '.join(columns)}) VALUES {{}}"
        f" ON CONFLICT (key) DO UPDATE SET {changes}"
    )


_ADVANCE = _update("next_seq", "summary")
_RELIST = _update("next_seq", "summary", "driver", "phase", "due_at", "waiting")
_RELEASE = _update("next_seq", "summary", "driver")


class _Head(NamedTuple):
    key: int
    owner: int
    epoch: int
    next_seq: int
    unread: int


def apply(commits: Sequence[Commit], me: int, db: Database) -> list[Refusal | None]:
    """Make each commit that the driver `me` may make, and return a refusal for each other one."""
    if len(commits) == 1 and commits[0].is_step and _take_one_step(db, commits[0], me):
        return [None]
    found = _execute(db, _HEADS, [(commit.run_id,) for commit in commits])
    heads = {head[0]: _Head(*head[1:]) for (group,) in found for head in decode(group)}
    guarded = [(change.key,) for commit in commits for change in commit.claims if change.guarded]
    claims: dict[str, bytes | None] = dict(_execute(db, _CLAIMS, guarded))
    changed_claims: set[str] = set()
    rows: defaultdict[str, list[tuple[Any, ...]]] = defaultdict(list)
    refusals: list[Refusal | None] = []
    last_key = 0

    for commit in commits:
        head = heads.get(commit.run_id)
        refusals.append(refusal_for(commit, me, head, claims))
        if refusals[-1] is not None:
            continue
        if commit.next_seq >= SPAN:
            raise StoreError(f"Run {commit.run_id} has reached the limit of {SPAN:,} events.")
        owner = NOBODY if commit.release else me
        if head is None:
            key = last_key = (last_key or db.value(_LAST_KEY)) + 1
            rows[_CREATE].append(_new_run(key, owner, commit))
            rows[_LABEL] += [(name, value, key) for name, value in (commit.labels or {}).items()]
        else:
            key = head.key
            row = (key, commit.next_seq, commit.summary)
            if commit.listing is not None:
                rows[_RELIST].append((*row, owner, *_columns(commit.listing)))
            elif commit.release:
                rows[_RELEASE].append((*row, owner))
            else:
                rows[_ADVANCE].append(row)
        if commit.record is not None:
            rows[_RECORD].append((key * SPAN + commit.seq, commit.record))
        if commit.mail:
            db.run("DELETE FROM mail WHERE id BETWEEN ? AND ?", span_of(key))
            db.run("UPDATE runs SET unread = 0 WHERE key = ?", (key,))
        for change in commit.claims:
            claims[change.key] = change.value
            changed_claims.add(change.key)

    for name in changed_claims:
        if claims[name] is None:
            rows[_UNCLAIM].append((name,))
        else:
            rows[_CLAIM].append((name, claims[name]))
    for statement, values in rows.items():
        _execute(db, statement, values)
    return refusals


def _take_one_step(db: Database, commit: Commit, me: int) -> bool:
    """Make a commit that only adds a record. False if it is refused: `apply` then finds why."""
    run_id, seq = commit.run_id, commit.seq
    if not db.run(_STEP, (commit.next_seq, commit.summary, run_id, me, commit.epoch, seq)):
        return False
    db.run(_STEP_RECORD, (seq, commit.record, run_id))
    return True


def span_of(key: int) -> tuple[int, int]:
    return key * SPAN, (key + 1) * SPAN - 1


def clamp(number: int) -> int:
    """The nearest of SQLite's integers, which as nanoseconds end in the year 2262."""
    return max(-(2**63), min(number, 2**63 - 1))


def _columns(listing: Listing) -> tuple[str, int | None, bool]:
    return listing.phase, listing.due_at and clamp(listing.due_at), listing.waiting


def _new_run(key: int, owner: int, commit: Commit) -> tuple[Any, ...]:
    assert commit.listing is not None
    labels = encode(dict(commit.labels)) if commit.labels else None
    listing = _columns(commit.listing)
    return key, commit.run_id, owner, 1, commit.next_seq, 0, *listing, labels, commit.summary


def _execute(db: Database, statement: str, rows: Sequence[tuple[Any, ...]]) -> list[Any]:
    """Run a statement with `rows` in place of its `{}`."""
    results: list[Any] = []
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[start : start + _ROWS_AT_ONCE]
        marks = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
        results += db.rows(statement.format(marks), [value for row in some for value in row])
    return results
