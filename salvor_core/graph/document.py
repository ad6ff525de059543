"""The shape of a graph document. Importing this module imports pydantic.

These models only parse: what they write back is the normalised document, which is what gets
hashed, stored and run.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema, model_validator
from pydantic_core import core_schema

_LONGEST_WAIT = 100 * 365 * 86400

Count = Annotated[int, Field(ge=0, lt=2**32)]
# An integer must stay one: 60 and 60.0 hash differently.
Seconds = Annotated[
    float,
    GetPydanticSchema(
        lambda *_: core_schema.union_schema(
            [core_schema.int_schema(le=_LONGEST_WAIT), core_schema.float_schema(le=_LONGEST_WAIT)],
            custom_error_type="seconds",
            custom_error_message="Input should be a number of seconds up to 100 years",
        )
    ),
]
Amount = Annotated[float, Field(ge=0)]
Arguments = Annotated[dict[str, str], Field(exclude_if=lambda arguments: not arguments)]


class _Model(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)


class _Payload(_Model):
    id: str
    name: str | None = None


class _UsesAgent(_Payload):
    agent_hash: str | None = None
    agent: str | None = None

    @model_validator(mode="after")
    def _one_agent(self) -> Self:
        if self.agent is not None and self.agent_hash is not None:
            raise ValueError("give `agent` or `agent_hash`, not both")
        if self.agent is None and self.agent_hash is None and isinstance(self, AgentPayload):
            raise ValueError("it needs `agent_hash`, or `agent` with a name")
        return self


class AgentPayload(_UsesAgent):
    input: Arguments = Field(default_factory=dict)
    input_schema: Any = None
    output_schema: Any = None


class ToolPayload(_Payload):
    tool: str
    input: Arguments = Field(default_factory=dict)
    input_schema: Any = None
    output_schema: Any = None


class GatePayload(_Payload):
    approval_schema: Any
    prompt: str | None = None
    timeout_seconds: Seconds | None = None


class DelayPayload(_Payload):
    seconds: Seconds


class WhenExpression(_Model):
    kind: Literal["expression"]
    value: str


class WhenModelDecides(_Model):
    kind: Literal["model_decision"]


class Case(_Model):
    name: str
    when: WhenExpression | WhenModelDecides = Field(discriminator="kind")


class BranchPayload(_UsesAgent):
    cases: list[Case]
    on: str | None = None


class NodeBody(_Model):
    kind: Literal["node"]
    value: str


class SubgraphBody(_Model):
    kind: Literal["subgraph"]
    value: Document


class ItemBudgets(_Model):
    max_steps: Count | None = None
    max_tokens: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    max_cost_usd: Amount | None = None
    max_wall_time_seconds: Amount | None = None


class MapPayload(_Payload):
    over: str
    concurrency: Count
    body: NodeBody | SubgraphBody = Field(discriminator="kind")
    output_schema: Any = None
    on_error: Literal["park", "collect"] | None = None
    max_failures: Count | None = None
    budgets: ItemBudgets | None = None
    on_budget: Literal["park", "fail"] | None = None


class JoinBestBy(_Model):
    kind: Literal["best_by"]
    value: str


class JoinByPosition(_Model):
    kind: Literal["last", "all"]


class FoldPayload(_Payload):
    body: NodeBody | SubgraphBody = Field(discriminator="kind")
    max_iterations: Count
    stop_when: str
    join: JoinBestBy | JoinByPosition = Field(discriminator="kind")
    on_bound: Literal["join", "fail"] | None = None
    accumulator_schema: Any = None


class AgentNode(_Model):
    kind: Literal["agent"]
    payload: AgentPayload


class ToolNode(_Model):
    kind: Literal["tool"]
    payload: ToolPayload


class GateNode(_Model):
    kind: Literal["gate"]
    payload: GatePayload


class DelayNode(_Model):
    kind: Literal["delay"]
    payload: DelayPayload


class BranchNode(_Model):
    kind: Literal["branch"]
    payload: BranchPayload


class MapNode(_Model):
    kind: Literal["map"]
    payload: MapPayload


class FoldNode(_Model):
    kind: Literal["fold"]
    payload: FoldPayload


Node = Annotated[
    AgentNode | ToolNode | GateNode | DelayNode | BranchNode | MapNode | FoldNode,
    Field(discriminator="kind"),
]


class Edge(_Model):
    source: str = Field(alias="from")
    to: str
    label: str | None = None


class Document(_Model):
    """A Salvor graph: nodes, and the edges that carry each one's output to the next."""

    schema_version: Count
    nodes: list[Node]
    edges: list[Edge] = Field(default_factory=list)
    concurrency: Count | None = None
