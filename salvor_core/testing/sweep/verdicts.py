"""Judging a trial: by the runtime's own promises, and beside the clean run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, TypeAlias

from ...runtime import Run
from ...values import brief
from .incarnation import Note

Verdict: TypeAlias = tuple[str, str]  # A kind of fault, and its message.


def broken_promises(
    notes: Sequence[Note], records: Mapping[str, Mapping[int, bytes]]
) -> Iterator[Verdict]:
    """What the notes of a trial's incarnations show, beside each run's final records."""
    by_run: dict[str, list[Note]] = {}
    for note in notes:
        by_run.setdefault(note.get("run", ""), []).append(note)
    for run_id, own in by_run.items():
        yield from _broken_in(own, records.get(run_id, {}))


def _broken_in(notes: Sequence[Note], records: Mapping[int, bytes]) -> Iterator[Verdict]:
    durable, acknowledged, writes = 0, 0, set()
    for note in notes:
        if "error" in note:
            yield "diverged" if note.get("code") == "divergence" else "error", note["error"]
        elif "found" in note:
            durable = note["found"]
        elif "committed" in note:
            seq = note["committed"]
            if seq < acknowledged or records.get(seq, b"")[:32].hex() != note["chain"]:
                yield "lost", f"the store did not keep the acknowledged commit at event {seq}"
            durable = acknowledged = note["next"]
        elif note.get("kind") in ("write", "idempotent", "model"):
            if note["started"] >= durable:
                yield "lost", f"{note['detail']} started before its intent was durable"
            if note["kind"] == "write" and note["started"] in writes:
                yield "repeated", f"{note['detail']} at event {note['started']} started twice"
            writes.add(note["started"])


def orphans(runs: Sequence[Run[Any]]) -> Iterator[Verdict]:
    ended = {run.id for run in runs if run.state.terminal}
    for run in runs:
        if run.parent in ended and run.id not in ended:
            yield "lost", f"a child is still {run.state}, though its parent has ended"


def repeated_writes(clean: Sequence[Note], notes: Sequence[Note]) -> Iterator[Verdict]:
    allowed = _writes(clean)
    for (tool, key), count in _writes(notes).items():
        if count > max(allowed[tool, key], 1):
            yield "repeated", f"write `{tool}` returned {count} times under one idempotency key"


def ending_of(run: Run[Any]) -> object:
    """What is compared by default. Positions are left out, since a crash may add events."""
    if run.state.terminal:
        return run.state.value, run.status.get("output", run.error)
    return run.state.value, sorted((wait.kind, wait.node or wait.reason) for wait in run.waits)


def compare_worlds(clean: object, observed: object, finished: bool) -> Iterator[Verdict]:
    """A run that rests in doubt has done less, so only what it has done too often counts."""
    expected, found = _entries(clean), _entries(observed)
    if expected is None or found is None:
        if finished and observed != clean:
            yield "differs", f"observed {show(observed)}, but the clean run left {show(clean)}"
        return
    extra = found - expected
    if repeats := [entry for entry in extra if entry in expected]:
        entry = repeats[0]
        yield (
            "repeated",
            f"observed {brief(entry, 200)} {found[entry]} times, not {expected[entry]}",
        )
    elif finished and (missing := expected - found):
        instead = f", but {brief(next(iter(extra)), 200)}" if extra else ""
        yield "differs", f"did not observe {brief(next(iter(missing)), 200)}{instead}"
    elif finished and extra:
        yield "differs", f"observed {brief(next(iter(extra)), 200)}, which the clean run lacks"


def show(value: object) -> str:
    return brief(repr(value), 200)


def _writes(notes: Sequence[Note]) -> Counter[tuple[str, str]]:
    return Counter((note["wrote"], note["key"]) for note in notes if "wrote" in note)


def _entries(observed: object) -> Counter[str] | None:
    """A ledger's entries. Their order is left out, since lanes may finish in any."""
    if isinstance(observed, str | bytes):
        observed = observed.splitlines()
    return Counter(map(repr, observed)) if isinstance(observed, Sequence | Set) else None
