"""One walk over a graph or a body: visit each node, in order or on lanes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from ..context import CallFailed, RunCtx
from ..graph import ERROR, MISSING, Bindings, MissingReference, Plan, Step
from ..specs import Agent, Tool
from ..values import InvalidValue, Json, join_violations, validate_against_schema
from . import agent, branch, delay, fold, gate, map, tool
from .ending import Ending
from .errors import NodeError, NodeSchemaViolation, UnresolvedReference
from .routing import Visit, arrive, recorded_outcome
from .snapshots import dump_visit, dump_walk, load_visit, load_walk

SKIP_REASON = "no live inbound edge: an upstream branch routed to another case"

# These run before their node is entered, so that a failure in them records nothing.
_PREPARE: dict[str, Callable[[RunCtx, Walk, Step, Json], Any]] = {
    "branch": branch.prepare,
    "map": map.prepare,
}
_RUN: dict[str, Callable[[RunCtx, Walk, Step, Any], Awaitable[Visit]]] = {
    "agent": agent.run,
    "branch": branch.run,
    "delay": delay.run,
    "fold": fold.run,
    "gate": gate.run,
    "map": map.run,
    "tool": tool.run,
}


class Walk:
    """Runs one graph or body. `scope` is recorded on its node events, to tell nested nodes apart.

    For a body, `around` is the walk that it is part of, and the map or fold node that runs it.
    """

    __slots__ = (
        "_bits",
        "_branch_bits",
        "agents",
        "around",
        "bindings",
        "plan",
        "scope",
        "tools",
        "visits",
    )

    def __init__(
        self,
        agents: Mapping[str, Agent[Any]],
        tools: Mapping[str, Tool],
        scope: str | None,
        around: tuple[Walk, Step] | None = None,
    ) -> None:
        self.agents, self.tools, self.scope, self.around = agents, tools, scope, around
        self.visits: dict[str, Visit] = {}
        self._bits = self._branch_bits = 0

    async def run(self, ctx: RunCtx, plan: Plan, value: Json, outer: Bindings | None) -> Ending:
        if outer is None and not ctx.replaying:
            try:
                tool.check_arguments(plan, self.tools)
            except InvalidValue as error:  # The tools' code is not recorded, so nor is this.
                raise ctx.stop(error) from None
        self.plan = plan
        self.bindings = Bindings(plan.steps, self.visits, value, outer)
        if plan.concurrency > 1 and len(plan.walk) > 1:
            places = {step.id: index for index, step in enumerate(plan.walk)}
            await ctx.map(
                lambda lane, step: self._visit(lane, plan, step),
                plan.walk,
                concurrency=plan.concurrency,
                after=[[places[edge.source] for edge in step.inbound] for step in plan.walk],
                snapshots=self,
            )
        else:
            loop, start = ctx.loop("walk"), 0
            if (saved := loop.saved) is not None:
                start = saved["done"]
                self.visits.update(load_walk(plan.walk, saved))
                self.bindings.calls.update(saved["calls"])
                self._bits, self._branch_bits = saved["bits"], int(saved["branch_bits"], 16)
            for done in range(start, len(plan.walk)):
                if loop.due():
                    loop.save(partial(self._dump_walk, done, self._bits, self._branch_bits))
                await self._visit(ctx, plan, plan.walk[done])
        ending = Ending.of_walk(plan, self.visits, value)
        if outer is None and self.scope is not None and not ctx.before_upgrade:  # Run by a flow.
            ending.value = ending.reported
        return ending

    async def run_body(self, ctx: RunCtx, step: Step, index: int, value: Json) -> Ending:
        """One item of a map, or one pass of a fold."""
        scope = f"{step.id}[{index}]" if self.scope is None else f"{self.scope}/{step.id}[{index}]"
        inner, body = Walk(self.agents, self.tools, scope, (self, step)), step.body
        assert body is not None
        with ctx.scope(index):
            if isinstance(body, Plan):
                return await inner.run(ctx, body, value, self.bindings)
            inner.bindings = Bindings({}, {}, value, self.bindings)
            try:
                prepared = inner._prepare(ctx, body, value)
                return Ending.of_node(await _RUN[body.kind](ctx, inner, body, prepared))
            except CallFailed as error:
                error.node = body.id
                raise

    def dump(self, index: int, output: None) -> Json:
        """A node that ran on a lane."""
        name = self.plan.walk[index].id
        visit, calls = self.visits[name], self.bindings.calls
        called = [calls[name]] if name in calls else []
        return [dump_visit(visit), bool(visit.bit & self._branch_bits), *called]

    def load(self, index: int, state: Json) -> None:
        name, (saved, routed_refusal, *called) = self.plan.walk[index].id, state
        self.visits[name] = visit = load_visit(saved)
        self.bindings.calls.update((name, input) for input in called)
        self._bits = max(self._bits, visit.bit.bit_length())
        self._branch_bits |= visit.bit if routed_refusal else 0

    def writes(self, step: Step) -> bool:
        """Whether this node, or one inside it, can call a tool that is not a read."""
        tools: list[Tool] = []
        for inner in step.with_body():
            if inner.kind == "tool":
                tools.append(self.tools[inner.spec["tool"]])
            elif inner.kind == "agent":
                tools += self.agents[inner.spec["agent_hash"]].tools.values()
        return any(each.effect != "read" for each in tools)

    def enforce(self, step: Step, field: str, value: Json) -> None:
        """Raise unless `value` matches the schema in the node's `field`, if it has one."""
        if field in step.spec and (violations := validate_against_schema(value, step.spec[field])):
            problem = f"the value does not match its {field}: {join_violations(violations)}"
            raise NodeSchemaViolation(step.id, self.scope, problem)

    async def _visit(self, ctx: RunCtx, plan: Plan, step: Step) -> None:
        value, blocked, cleared = (
            arrive(plan.steps, step, self.visits) if step.inbound else (self.bindings.item, 0, 0)
        )
        # In a format-1 log, a branch that routed a refusal blocked nothing.
        if blocked and value is not MISSING and ctx.before_upgrade:
            blocked &= ~self._branch_bits
        if blocked or value is MISSING:
            await ctx.node_skipped(step.id, SKIP_REASON, self.scope)
            self.visits[step.id] = visit = Visit(MISSING)
            visit.blocked = blocked
            return
        entered = False
        try:
            prepared = self._prepare(ctx, step, value)
            await ctx.node_entered(step.id, self.scope)
            entered = True
            with ctx.scope(step.id):
                if step.catches:
                    with ctx.catching():
                        visit = await _RUN[step.kind](ctx, self, step, prepared)
                else:
                    visit = await _RUN[step.kind](ctx, self, step, prepared)
        except (CallFailed, NodeError) as error:
            error.node = error.node or step.id
            # An `error` edge is not taken after a write that did go out: a person must look at it.
            if error.failure.performed or not step.catches:
                raise
            if not entered:
                await ctx.node_entered(step.id, self.scope)
            visit = Visit(error.failure.to_dict(), ERROR)
            visit.refusal = error.refusal if isinstance(error, NodeError) else None
        outcome = None
        if step.kind == "branch" and step.has_case(visit.exit):
            if branch.routed_refusal(self, step):
                self._branch_bits |= self._give_bit(visit)
        elif visit.exit is not None:
            self._give_bit(visit)
            outcome = recorded_outcome(plan.steps, step, visit)
        visit.cleared = cleared
        self.visits[step.id] = visit
        await ctx.node_exited(step.id, self.scope, outcome)

    def _dump_walk(self, done: int, bits: int, branch_bits: int) -> Json:
        saved = dump_walk(self.plan.walk, done, self.visits, self.bindings.calls)
        return saved | {"bits": bits, "branch_bits": f"{branch_bits:x}"}

    def _give_bit(self, visit: Visit) -> int:
        """Give this outcome a bit of its own, by which `routing` follows it along the edges."""
        visit.bit = 1 << self._bits
        self._bits += 1
        return visit.bit

    def _prepare(self, ctx: RunCtx, step: Step, value: Json) -> Any:
        try:
            if step.kind in _PREPARE:
                return _PREPARE[step.kind](ctx, self, step, value)
            value = self.bindings.arguments(step, value)
        except MissingReference as error:
            raise UnresolvedReference(step.id, self.scope, str(error)) from None
        self.enforce(step, "input_schema", value)
        return value
