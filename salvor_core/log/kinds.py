"""Every kind of event, as the type of its payload. Fields are in wire order.

A payload is a plain dict, so these types cost nothing once they are defined. `Event[Suspended]` is
an event of one kind. docs/reference/log.md says what each field means.
"""

from typing import Literal, NotRequired, TypedDict

from ..values import Json


class Usage(TypedDict):
    """The tokens of one model call."""

    input_tokens: int
    output_tokens: int
    cache_tokens: NotRequired[int]


class Limit(TypedDict):
    """One limit of a budget, such as `steps` or `cost_usd`."""

    kind: str
    limit: float


class Place(TypedDict):
    """The position of an event in some run."""

    run_id: str
    seq: int


class OpenWrite(TypedDict):
    """A write that had no outcome when its run was abandoned."""

    seq: int
    tool: str


class ForkOrigin(TypedDict):
    """The run that a fork was copied from, and how much of it was copied."""

    run_id: str
    through_seq: int
    from_node: NotRequired[str]
    graph_hash: NotRequired[str]
    acknowledged_writes: list[int]
    copied: NotRequired[int]


class RunStarted(TypedDict):
    agent_def_hash: str
    input: Json
    labels: NotRequired[dict[str, str]]
    forked_from: NotRequired[ForkOrigin]
    name: NotRequired[str]
    definition: NotRequired[str]
    budgets: NotRequired[dict[str, Json]]
    after: NotRequired[str]
    after_events: NotRequired[int]
    lineage: NotRequired[str]
    format: NotRequired[int]
    code: NotRequired[Json]
    messages: NotRequired[list[Json]]
    conversation: NotRequired[str]
    interrupts: NotRequired[bool]
    parent: NotRequired[str]
    allowance: NotRequired[dict[str, Json]]


class GraphRunStarted(TypedDict):
    graph_hash: str
    input: Json
    labels: NotRequired[dict[str, str]]
    forked_from: NotRequired[ForkOrigin]
    unpinned: NotRequired[str]
    definitions: NotRequired[dict[str, str]]
    budgets: NotRequired[dict[str, Json]]
    lineage: NotRequired[str]
    format: NotRequired[int]
    approvals: NotRequired[dict[str, str]]
    code: NotRequired[Json]
    parent: NotRequired[str]
    allowance: NotRequired[dict[str, Json]]


class FlowRunStarted(TypedDict):
    flow: str
    input: Json
    labels: NotRequired[dict[str, str]]
    forked_from: NotRequired[ForkOrigin]
    budgets: NotRequired[dict[str, Json]]
    lineage: NotRequired[str]
    format: NotRequired[int]
    code: NotRequired[Json]
    approvals: NotRequired[dict[str, str]]
    parent: NotRequired[str]
    allowance: NotRequired[dict[str, Json]]


class FormatChanged(TypedDict):
    format: int


class ModelCallRequested(TypedDict):
    seq: int
    request_hash: str
    request_body: NotRequired[dict[str, Json]]
    model: NotRequired[str]
    reserved_usd: NotRequired[float]
    worst_case_usd: NotRequired[float]
    max_tokens: NotRequired[int]
    limited_by: NotRequired[str]
    purpose: NotRequired[str]


class ModelCallCompleted(TypedDict):
    seq: int
    response: dict[str, Json]
    usage: Usage
    cost_usd: NotRequired[float]
    redone: NotRequired[bool]
    retrying: NotRequired[bool]
    rewritten: NotRequired[bool]


class ModelCallFailed(TypedDict):
    seq: int
    error: str
    retryable: NotRequired[bool]
    retrying: NotRequired[bool]
    cost_usd: NotRequired[float]
    unpriced: NotRequired[bool]
    redone: NotRequired[bool]
    kind: NotRequired[str]
    limit: NotRequired[int]
    text: NotRequired[str]


class ModelChanged(TypedDict):
    reason: str
    model: str
    pricing: NotRequired[dict[str, Json]]
    settings: NotRequired[dict[str, Json]]
    max_response_tokens: NotRequired[int]


class HistoryShortened(TypedDict):
    room: int
    cleared: NotRequired[int]
    excerpt: NotRequired[int]
    summarised: NotRequired[int]
    portion: NotRequired[int]
    kept: NotRequired[list[Json]]


class AttachmentsLeftOut(TypedDict):
    places: list[Json]


class HandedOff(TypedDict):
    agent: str
    hash: str
    definition: str


class ToolCallRequested(TypedDict):
    seq: int
    tool: str
    input: Json
    effect: Literal["read", "idempotent", "write"]
    idempotency_key: str | None
    performed_by: NotRequired[str]
    claimed: NotRequired[bool]
    approval: NotRequired[str]
    filled: NotRequired[Json]
    continues: NotRequired[dict[str, Json]]


class ToolCallCompleted(TypedDict):
    seq: int
    output: Json
    deduplicated_from: NotRequired[Place]
    settled_by: NotRequired[str]
    by: NotRequired[str]
    redone: NotRequired[bool]
    traceback: NotRequired[str]
    open_key: NotRequired[str]


class ToolCallInDoubt(TypedDict):
    seq: int
    error: str
    finding: NotRequired[str]
    running_in: NotRequired[str]
    stopped_at: NotRequired[str]
    traceback: NotRequired[str]


class ToolCallInterrupted(TypedDict):
    seq: int
    error: str
    traceback: str


class ToolCallNotPerformed(TypedDict):
    seq: int
    settled_by: str
    by: NotRequired[str]


class WriteResolved(TypedDict):
    seq: int
    performed: bool
    output: NotRequired[Json]
    by: NotRequired[str]
    traceback: NotRequired[str]


class NowObserved(TypedDict):
    now: str


class RandomObserved(TypedDict):
    value: int


class Decided(TypedDict):
    name: str
    value: Json


class PatchApplied(TypedDict):
    name: str


class ContinuedAsNew(TypedDict):
    input: Json
    generation: int
    groups: NotRequired[int]
    carried: NotRequired[dict[str, Json]]
    accounts: NotRequired[dict[str, Json]]


class Suspended(TypedDict):
    reason: str
    input_schema: Json
    kind: NotRequired[str]
    value: NotRequired[Json]
    node: NotRequired[str]
    name: NotRequired[str]
    deadline: NotRequired[str]
    after: NotRequired[int]
    performed: NotRequired[bool]
    called: NotRequired[Json]
    traceback: NotRequired[str]


class Resumed(TypedDict):
    input: Json
    wait: NotRequired[int]
    by: NotRequired[str]
    signal: NotRequired[int]
    mail: NotRequired[str]


class WaitExpired(TypedDict):
    wait: int


class SignalReceived(TypedDict):
    name: str
    payload: Json
    by: NotRequired[str]


class BudgetExceeded(TypedDict):
    budget: Limit
    observed: float
    account: NotRequired[int]
    fails: NotRequired[bool]


class BudgetAwaited(TypedDict):
    wait: int


class LanesOpened(TypedDict):
    count: int


class LaneStarted(TypedDict):
    pass


class LaneFinished(TypedDict):
    failure: NotRequired[dict[str, Json]]
    raised: NotRequired[bool]
    traceback: NotRequired[str]


class LaneFailed(TypedDict):
    error: str


class ChildStarted(TypedDict):
    program: str
    input: Json
    hash: NotRequired[str]
    definition: NotRequired[str]
    definitions: NotRequired[dict[str, str]]
    approvals: NotRequired[dict[str, str]]


class ChildFinished(TypedDict):
    program: str


class ChildRunRequested(TypedDict):
    child: str
    program: str
    input: Json
    labels: NotRequired[dict[str, str]]
    budgets: NotRequired[dict[str, Json]]
    accounts: NotRequired[list[Json]]


class ChildRunStarted(TypedDict):
    child: str


class ChildRunEnded(TypedDict):
    child: str
    state: str
    output: NotRequired[Json]
    error: NotRequired[str]
    spent: NotRequired[dict[str, Json]]


class ChildRunJoined(TypedDict):
    child: str
    state: str
    output: NotRequired[Json]
    error: NotRequired[str]


class BudgetReported(TypedDict):
    number: int
    spent: dict[str, Json]
    held: dict[str, Json]
    wanted: NotRequired[dict[str, Json]]


class BudgetGranted(TypedDict):
    number: int
    granted: bool
    room: dict[str, Json]


class ChildBudgetReported(TypedDict):
    child: str
    report: dict[str, Json]


class ChildBudgetGranted(TypedDict):
    child: str
    grant: dict[str, Json]


class RunCompleted(TypedDict):
    output: Json


class RunFailed(TypedDict):
    error: str


class RunAbandoned(TypedDict):
    reason: NotRequired[str]
    unresolved_write: NotRequired[OpenWrite]
    by: NotRequired[str]


class RunMoved(TypedDict):
    move: str
    file: str
    due_at: NotRequired[str]
    held: NotRequired[str]


class RunCopied(TypedDict):
    due_at: NotRequired[str]
    held: NotRequired[str]


class RunArrived(TypedDict):
    pass


class RunTakenOver(TypedDict):
    by: NotRequired[str]


class NodeEntered(TypedDict):
    node: str
    scope: NotRequired[str]


class NodeExited(TypedDict):
    node: str
    scope: NotRequired[str]
    outcome: NotRequired[str]


class NodeSkipped(TypedDict):
    node: str
    reason: str
    scope: NotRequired[str]


class BranchTaken(TypedDict):
    node: str
    case: str
    scope: NotRequired[str]


class MapFannedOut(TypedDict):
    node: str
    items: list[Json]
    scope: NotRequired[str]


class MapIterationStarted(TypedDict):
    node: str
    index: int
    child_run: str
    scope: NotRequired[str]


class MapIterationJoined(TypedDict):
    node: str
    index: int
    scope: NotRequired[str]


class FoldIterationStarted(TypedDict):
    node: str
    index: int
    scope: NotRequired[str]


class FoldIterationJoined(TypedDict):
    node: str
    index: int
    scope: NotRequired[str]


class FoldConverged(TypedDict):
    node: str
    winner_index: int
    reason: str
    scope: NotRequired[str]


ALL = (
    RunStarted,
    GraphRunStarted,
    FlowRunStarted,
    FormatChanged,
    ModelCallRequested,
    ModelCallCompleted,
    ModelCallFailed,
    ModelChanged,
    HistoryShortened,
    AttachmentsLeftOut,
    HandedOff,
    ToolCallRequested,
    ToolCallCompleted,
    ToolCallInDoubt,
    ToolCallInterrupted,
    ToolCallNotPerformed,
    WriteResolved,
    NowObserved,
    RandomObserved,
    Decided,
    PatchApplied,
    ContinuedAsNew,
    Suspended,
    Resumed,
    WaitExpired,
    SignalReceived,
    BudgetExceeded,
    BudgetAwaited,
    LanesOpened,
    LaneStarted,
    LaneFinished,
    LaneFailed,
    ChildStarted,
    ChildFinished,
    ChildRunRequested,
    ChildRunStarted,
    ChildRunEnded,
    ChildRunJoined,
    BudgetReported,
    BudgetGranted,
    ChildBudgetReported,
    ChildBudgetGranted,
    RunCompleted,
    RunFailed,
    RunAbandoned,
    RunMoved,
    RunCopied,
    RunArrived,
    RunTakenOver,
    NodeEntered,
    NodeExited,
    NodeSkipped,
    BranchTaken,
    MapFannedOut,
    MapIterationStarted,
    MapIterationJoined,
    FoldIterationStarted,
    FoldIterationJoined,
    FoldConverged,
)
