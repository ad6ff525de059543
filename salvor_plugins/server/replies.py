"""The shapes of responses, for the OpenAPI document. Any of them may gain keys."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from salvor_core import State

Object = dict[str, Any]


class Problem(TypedDict):
    code: str
    message: str
    details: NotRequired[Object]


class Error(TypedDict):
    error: Problem


class Status(TypedDict):
    state: State
    output: NotRequired[Any]
    error: NotRequired[str]
    reason: NotRequired[str]
    input_schema: NotRequired[Any]
    budget: NotRequired[Object]
    observed: NotRequired[float]
    wake_at: NotRequired[str]
    unresolved_write: NotRequired[Object]


class Usage(TypedDict):
    input_tokens: int
    output_tokens: int


class Row(TypedDict):
    run: str
    status: Status
    kind: str
    program: str
    event_count: int
    first_recorded_at: str
    last_recorded_at: str
    usage: Usage
    cost_usd: float
    unpriced_calls: int
    step_count: int
    open_waits: int
    name: NotRequired[str]
    agent_def_hash: NotRequired[str]
    labels: NotRequired[dict[str, str]]
    driver: NotRequired[Literal["attached", "none"]]
    held: NotRequired[str]
    custody: NotRequired[Literal["copy", "moved"]]
    forked_from: NotRequired[str]
    parent: NotRequired[str]
    child_count: NotRequired[int]
    open_children: NotRequired[int]
    after: NotRequired[str]


class Wait(TypedDict):
    id: int
    run_id: str
    kind: str
    reason: str
    input_schema: Any
    value: Any
    node: str | None
    lane: str
    opened_at: str
    deadline: str | None


class Doubt(TypedDict):
    seq: int
    run_id: NotRequired[str]
    tool: str
    input: Any
    idempotency_key: str | None
    recorded_at: str
    error: str


class Run(Row):
    pending: Object | None
    waits: list[Wait]
    doubts: list[Doubt]


class Runs(TypedDict):
    runs: list[Row]
    next: NotRequired[str]


class Waits(Runs):
    waits: list[Wait]
    doubts: list[Doubt]


class Replay(TypedDict):
    status: Status
    usage: Usage
    next_seq: int
    pending: Object | None
    waits: list[Wait]


class Receipt(TypedDict):
    run: str
    status: Literal["running"]
    outcome: NotRequired[Literal["driving"]]
    forked_from: NotRequired[Object]


class Recorded(TypedDict):
    run: str
    status: Status


class Ended(Recorded):
    outcome: str


class Resolved(Recorded):
    resolved: bool


class Abandoned(Recorded):
    abandoned: bool
    appended_seq: int


class Messages(TypedDict):
    messages: list[Object]


class Sent(Recorded):
    waits: list[Wait]
    doubts: list[Doubt]


class Conversation(Messages):
    run: str | None
    open_runs: list[str]
    waits: list[Wait]
    doubts: list[Doubt]


class ForkPlan(TypedDict):
    dry_run: bool
    origin: str
    from_node: str | None
    through_seq: int
    graph_hash: str | None
    prefix_event_count: int
    writes: list[Object]
    idempotent_calls: list[Object]
    unacknowledged_writes: list[int]
    origin_open: bool
    needs_choice: bool
    other_runs: list[Object]
    unacknowledged_runs: list[str]
    approvals: list[int]
    would_proceed: bool


class Forks(TypedDict):
    run: str
    derived: bool
    forks: list[Object]


class Projection(TypedDict):
    graph_hash: str
    nodes: list[Object]
    current_node: NotRequired[str]
    forked_from: NotRequired[Object]


class AgentName(TypedDict):
    agent: str
    name: NotRequired[str]


class AgentText(AgentName):
    format: Literal["toml", "json"]
    definition: str


class Agents(TypedDict):
    agents: list[AgentName]


class AgentRegistered(TypedDict):
    agent: str
    created: bool


class Flows(TypedDict):
    flows: list[Object]


class Tools(TypedDict):
    tools: list[Object]


class GraphSaved(TypedDict):
    graph: str
    created: bool


class GraphDocument(TypedDict):
    graph: str
    document: Object


class Graphs(TypedDict):
    graphs: list[Object]


class Validation(TypedDict):
    valid: bool
    graph: NotRequired[str]
    summary: NotRequired[Object]
    warnings: NotRequired[list[Object]]
    errors: NotRequired[list[Object]]
