"""Reading a family of runs."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from ..context import used_by
from ..journal import LogCache, Summary, load
from ..log import AnyEvent, RunState, State, TamperEvident, present
from ..specs import RunQuery, RunRow, Store
from ..values import Json


async def row_of(store: Store, run_id: str) -> RunRow | None:
    return next(iter(await store.runs(RunQuery(run_id=run_id))), None)


async def state_of(store: Store, row: RunRow) -> RunState:
    return (await load(store, row, LogCache())).state


def has_ended(row: RunRow) -> bool:
    return State(Summary.of(row).state).terminal


def children_in(events: Iterable[AnyEvent]) -> list[str]:
    """The children that are known to have been made."""
    made = (e for e in events if e.kind == "ChildRunStarted" or e.kind == "ChildRunEnded")
    return list(dict.fromkeys(event.payload["child"] for event in made))


async def open_children(store: Store, row: RunRow) -> list[str]:
    """Those whose end the run has not recorded. Its log is read only if it has any."""
    counts = Summary.of(row).children
    return [*(await state_of(store, row)).children.open] if counts and counts[1] else []


async def is_at_work(store: Store, row: RunRow, is_resting: Callable[[RunRow], bool]) -> bool:
    """Whether a run, or a descendant that it may be waiting for, is driven or due."""
    if not is_resting(row):
        return True
    children: list[str] = []
    with suppress(TamperEvident):  # Nothing will drive a damaged run.
        children = [] if has_ended(row) else await open_children(store, row)
    for child in children:
        if (found := await row_of(store, child)) and await is_at_work(store, found, is_resting):
            return True
    # A child tells its parent before it comes to rest, so a second look misses nothing.
    return bool(children) and await row_of(store, row.run_id) != row


def end_of(state: RunState) -> dict[str, Json]:
    """An ended run, as its parent records it."""
    assert state.terminal is not None
    end, status = state.terminal.run_id, state.status_fields()
    spent = {kind: amount for kind, amount in used_by(state).held.items() if amount}
    return {"child": end, "state": state.status().value} | present(
        output=status.get("output"),
        error=status.get("error", status.get("reason")),
        spent=spent or None,
    )


def lost_end(child: str, why: str) -> dict[str, Json]:
    """The end of a child that has no log."""
    return {"child": child, "state": State.ABANDONED.value, "error": why}
