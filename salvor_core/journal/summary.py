"""A run's summary: rewritten by every commit, so that listing runs reads no logs."""

from collections.abc import Sequence
from typing import NamedTuple

from ..log import HEADS, AnyEvent, Head, MalformedLog, RunState, State, TamperEvident
from ..specs import RunQuery, RunRow, Store
from ..values import brief, decode, serialize_recorded
from .errors import UnknownRun

ACTIVE = "active"  # The phase of a run that is driven, or whose driver died.


class Summary(NamedTuple):
    """Stored as an array in this order. New fields go last, and read as None where missing."""

    state: str  # As it reads while a driver is at work.
    writing: bool  # Whether a write is open, which is a doubt once there is no driver.
    epoch: int  # The last in which a driver recorded something or released the run.
    chain: str  # The last record's hash, by which a cut-off log is noticed.
    updated_at: int
    input_tokens: int
    output_tokens: int
    cost_usd: float
    steps: int
    waits: int
    held: str | None
    started_at: int
    kind: str
    program: str  # A hash, or a flow's name.
    name: str | None
    forked_from: str | None
    after: str | None
    cache_tokens: int
    unpriced_calls: int | None = None
    open_cost_usd: float | None = None  # These two count once no driver can finish the calls.
    open_unpriced_calls: int | None = None
    custody: str | None = None
    parent: str | None = None
    children: tuple[int, int, int] | None = None  # Started, open, and waits for them.
    checkpoint: int | None = None  # Where the last record that holds one starts.

    @classmethod
    def of(cls, row: RunRow) -> "Summary":
        try:
            return cls(*decode(row.summary)[: len(cls._fields)])
        except (ValueError, TypeError, KeyError):
            raise TamperEvident(row.run_id, 0, "its summary cannot be read") from None

    @classmethod
    def from_state(cls, state: RunState, epoch: int, chain: bytes, held: str | None) -> "Summary":
        return cls(*decode(summarize(state, epoch, chain, held)))

    def status(self, driven: bool) -> State:
        state = State(self.state)
        in_doubt = self.writing and not driven and not state.terminal
        return State.NEEDS_RECONCILIATION if in_doubt else state


def head_of(events: Sequence[AnyEvent]) -> Head:
    head = events[0]
    if head.kind not in HEADS:
        raise MalformedLog(0, "a log has one head, at its start")
    return head


def program_of(head: Head) -> tuple[str, str]:
    """`agent`, `graph` or `flow`, and its hash or name."""
    if head.kind == "RunStarted":
        return "agent", head.payload["agent_def_hash"]
    if head.kind == "GraphRunStarted":
        return "graph", head.payload["graph_hash"]
    return "flow", head.payload["flow"]


def summarize(
    state: RunState, epoch: int, chain: bytes, held: str | None, checkpoint: int | None = None
) -> bytes:
    head = state.head
    assert head is not None
    origin, kin = head.payload.get("forked_from"), state.children
    return serialize_recorded(
        (
            state.status(driven=True),
            state.open_write_count + state.writes_moved > 0,
            epoch,
            chain.hex(),
            state.updated_at,
            state.input_tokens,
            state.output_tokens,
            state.cost_usd,
            state.steps,
            len(state.waits),
            held,
            head.at,
            *program_of(head),
            head.payload.get("name"),
            origin and origin["run_id"],
            head.payload.get("after"),
            state.cache_tokens,
            state.unpriced_calls,
            state.open_cost_usd or 0,
            state.open_unpriced_calls,
            state.custody,
            head.payload.get("parent"),
            (kin.count, len(kin.open), kin.join_count) if kin.count else None,
            checkpoint,
        )
    )


async def find_row(store: Store, run_id: str) -> RunRow:
    rows = await store.runs(RunQuery(run_id=run_id))
    if not rows:
        raise UnknownRun(f"There is no run {brief(run_id)} in this store.")
    return rows[0]


async def is_stranded(store: Store, holder: str) -> bool:
    """Whether an open claim's run was deleted, is a copy, or lives in another store."""
    rows = await store.runs(RunQuery(run_id=holder))
    try:
        return all(run.custody or not run.writing for run in map(Summary.of, rows))
    except TamperEvident:  # It is still being imported, or has to be restored or deleted first.
        return False
