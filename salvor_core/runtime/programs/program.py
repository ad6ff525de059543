"""A program: an agent, a graph or a flow, together with all the code that it needs.

Each kind has a subclass, which knows how that kind is recorded, checked and run. `loader` makes
them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, TypeAlias

from ...context import CallFailed, RunCtx
from ...engine import EngineError, NodeError, check_arguments
from ...engine.run import walk_graph
from ...graph import Graph
from ...log import Head, present
from ...loop import AgentStopped, Dialogue, drive_loop
from ...specs import Agent, Tool
from ...values import Json, LimitExceeded, Typed
from ..code.agent_definitions import describe_agent
from ..code.flow import Flow
from ..code.namesakes import Part
from .flow_approvals import flow_approvals
from .inputs import accept_state, check_state

Target: TypeAlias = Agent[Any] | Graph | Flow[Any]
ReadDocument: TypeAlias = Callable[[str], Awaitable[Json]]


@dataclass(eq=False, repr=False)
class Program(ABC):
    """What a run executes. One that is rebuilt from a log needs no `fields` or `documents`."""

    head_kind: ClassVar[str]  # The kind of a run's first event.

    target: Target
    fields: dict[str, Json] = field(default_factory=dict)  # What that event says about it.
    documents: dict[str, Json] = field(default_factory=dict)  # To store before that event.
    agents: Mapping[str, Agent[Any]] = field(default_factory=dict)  # As its nodes name them.
    tools: Mapping[str, Tool] = field(default_factory=dict)
    lent: Target | None = None  # The code that a caller passed, unless just that is registered.

    @property
    def output_type(self) -> Typed[Any] | None:
        return output_type_of(self.target)

    def check_input(self, input: Json) -> None:  # noqa: B027
        """Raise `InvalidValue` if a run could not get through with this input."""

    @abstractmethod
    def parts(self) -> list[Part]:
        """Its code, piece by piece, for comparing with other code of the same name."""

    @abstractmethod
    async def is_program_of(self, head: Head, read: ReadDocument) -> bool:
        """Whether the run that began with `head` is a run of this program."""

    @abstractmethod
    async def run(self, ctx: RunCtx, input: Json, dialogue: Dialogue | None = None) -> None:
        """Drive a whole run, whose head is in the log already. Only agents take a `dialogue`."""

    @abstractmethod
    def as_child(self) -> tuple[str, dict[str, Json]]:
        """For `ChildStarted`: a label, which a replay compares, and fields, which it does not."""

    @abstractmethod
    async def run_as_child(self, ctx: RunCtx, input: Json, old: bool) -> Any:
        """Run inside another run and return the output. `old` if it began under format 1."""


class AgentProgram(Program):
    """An agent, which answers one input."""

    head_kind = "RunStarted"
    target: Agent[Any]

    @classmethod
    def of(cls, agent: Agent[Any]) -> AgentProgram:
        key, document = describe_agent(agent)
        fields = present(agent_def_hash=agent.hash, name=agent.name, definition=key)
        return cls(agent, fields, {key: document}, {agent.hash: agent})

    def parts(self) -> list[Part]:
        return [("agent", self.target)]

    async def is_program_of(self, head: Head, read: ReadDocument) -> bool:
        if head.kind != "RunStarted":
            return False
        name, same_hash = self.target.name, head.payload["agent_def_hash"] == self.target.hash
        if "definition" not in head.payload:  # It was begun by hand, so no name was recorded.
            return same_hash
        # The name is enough, because a deploy may have changed the prompt and so the hash.
        return head.payload.get("name") == name and (name is not None or same_hash)

    async def run(self, ctx: RunCtx, input: Json, dialogue: Dialogue | None = None) -> None:
        try:
            async with ctx.batch():
                input = await ctx.begin(self.target.hash, input)
                await ctx.complete_run(await (dialogue or Dialogue(self.target)).ask(ctx, input))
        except (EngineError, LimitExceeded, CallFailed) as error:
            final = isinstance(error, AgentStopped) and error.final
            if not final and _can_go_on_after(error, ctx):
                raise
            await ctx.fail_run(str(error))

    def as_child(self) -> tuple[str, dict[str, Json]]:
        label = f"agent {self.target.name}" if self.target.name else "agent"
        return label, {"hash": self.target.hash, "definition": self.fields["definition"]}

    async def run_as_child(self, ctx: RunCtx, input: Json, old: bool) -> Any:
        return await drive_loop(ctx, self.target, input)


class GraphProgram(Program):
    """A graph, with the agent or the tool of each of its nodes."""

    head_kind = "GraphRunStarted"
    target: Graph

    def check_input(self, input: Json) -> None:
        self.target.check_input(input)
        check_arguments(self.target.plan, self.tools)

    def parts(self) -> list[Part]:
        agents = [(f"agent {agent.name or key}", agent) for key, agent in self.agents.items()]
        return [*agents, *((f"tool {name}", tool) for name, tool in self.tools.items())]

    async def is_program_of(self, head: Head, read: ReadDocument) -> bool:
        if head.kind != "GraphRunStarted":
            return False
        hashes = {head.payload["graph_hash"], head.payload.get("unpinned")}
        if self.target.hash not in hashes and self.fields.get("unpinned", "") not in hashes:
            return False
        names = {(await read(key))["name"] for key in head.payload.get("definitions", {}).values()}
        attached = self.lent.attached if isinstance(self.lent, Graph) else ()
        return names <= {a.name for a in (*self.agents.values(), *attached) if isinstance(a, Agent)}

    async def run(self, ctx: RunCtx, input: Json, dialogue: Dialogue | None = None) -> None:
        try:
            await walk_graph(ctx, self.target, self.target.hash, input, self.agents, self.tools)
        except (EngineError, LimitExceeded, CallFailed) as error:
            if _can_go_on_after(error, ctx):
                raise
            await ctx.fail_run(str(error))

    def as_child(self) -> tuple[str, dict[str, Json]]:
        fields = {"hash": self.target.hash, "definitions": self.fields.get("definitions", {})}
        return "graph", fields | present(approvals=self.fields.get("approvals"))

    async def run_as_child(self, ctx: RunCtx, input: Json, old: bool) -> Any:
        graph = self.target
        return (await walk_graph(ctx, graph, graph.hash, input, self.agents, self.tools)).output


class FlowProgram(Program):
    """A flow. Its tools and agents are not known until it calls them."""

    head_kind = "FlowRunStarted"
    target: Flow[Any]

    @classmethod
    def of(cls, flow: Flow[Any]) -> FlowProgram:
        return cls(flow, present(flow=flow.name, approvals=flow_approvals(flow)))

    def check_input(self, input: Json) -> None:
        self.target.arguments(input)

    def parts(self) -> list[Part]:
        return [("flow", self.target)]

    async def is_program_of(self, head: Head, read: ReadDocument) -> bool:
        return head.kind == "FlowRunStarted" and head.payload["flow"] == self.target.name

    async def run(self, ctx: RunCtx, input: Json, dialogue: Dialogue | None = None) -> None:
        flow = self.target
        input = await ctx.begin_flow(flow.name, input)

        def run(state: Json) -> Awaitable[object]:
            if state is not input:  # A deploy may have renamed a field since it was recorded.
                check_state(flow, state)
            return flow.run(ctx, state, ctx.before_upgrade)

        try:
            output = await ctx.generations(input, run, partial(accept_state, flow))
        except NodeError as error:  # A graph that it ran would fail again on the recorded values.
            await ctx.fail_run(str(error))
        await ctx.complete_run(output)

    def as_child(self) -> tuple[str, dict[str, Json]]:
        return f"flow {self.target.name}", {}

    async def run_as_child(self, ctx: RunCtx, input: Json, old: bool) -> Any:
        return await self.target.run(ctx, input, old)


def output_type_of(target: Target | None) -> Typed[Any] | None:
    if isinstance(target, Flow):
        return target.output_type()
    return target.output if isinstance(target, Agent) else None


def _can_go_on_after(error: EngineError | LimitExceeded | CallFailed, ctx: RunCtx) -> bool:
    """Whether a later drive could get past this error. If not, the run must be failed."""
    if isinstance(error, EngineError):
        return not error.permanent
    if isinstance(error, LimitExceeded):  # Recorded values add up to it, so it would never pass.
        return False
    # If nothing was recorded after the failed call, the run can park and make that call again.
    return error.event is not None and error.event.seq == ctx.place[1]
