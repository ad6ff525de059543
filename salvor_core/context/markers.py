"""The operations that mark a run's head, its end and its way through a graph."""

import asyncio
from collections.abc import Mapping

from ..log import Event, present
from ..values import Json, clone, hash_value, to_json, validate_labels
from .budgets import Account, budgets_of
from .scheduling.lane import Lane
from .unawaited import must_be_awaited


class Markers:
    """Part of `RunCtx`. `scope` tells a node of a nested graph from a top-level one."""

    __slots__ = ("_lane",)

    def __init__(self, lane: Lane) -> None:
        self._lane = lane

    async def begin(
        self, agent_hash: str, input: object, labels: Mapping[str, str] | None = None
    ) -> Json:
        """Record the head of an agent run, and return the input as it was recorded."""
        return await self._begin("RunStarted", {"agent_def_hash": agent_hash}, input, labels)

    async def begin_graph(
        self, graph_hash: str, input: object, labels: Mapping[str, str] | None = None
    ) -> Json:
        return await self._begin("GraphRunStarted", {"graph_hash": graph_hash}, input, labels)

    async def begin_flow(
        self, name: str, input: object, labels: Mapping[str, str] | None = None
    ) -> Json:
        return await self._begin("FlowRunStarted", {"flow": name}, input, labels)

    async def complete_run(self, output: object) -> None:
        await self._end("RunCompleted", {"output": to_json(output)})

    @must_be_awaited
    async def fail_run(self, error: str) -> None:
        """End the run as failed, for good."""
        await self._end("RunFailed", {"error": to_json(str(error))})

    async def node_entered(self, node: str, scope: str | None = None) -> None:
        await self._mark("NodeEntered", {"node": node}, scope)

    async def node_exited(
        self, node: str, scope: str | None = None, outcome: str | None = None
    ) -> None:
        fields = {"node": node} if outcome is None else {"node": node, "outcome": outcome}
        await self._mark("NodeExited", fields, scope)

    async def node_skipped(self, node: str, reason: str, scope: str | None = None) -> None:
        await self._mark("NodeSkipped", {"node": node, "reason": reason}, scope)

    async def branch_taken(self, node: str, case: str, scope: str | None = None) -> None:
        await self._mark("BranchTaken", {"node": node, "case": case}, scope)

    async def map_fanned_out(self, node: str, items: list[Json], scope: str | None = None) -> None:
        await self._mark("MapFannedOut", {"node": node, "items": to_json(items)}, scope)

    async def map_iteration_started(self, node: str, index: int, scope: str | None = None) -> None:
        lane, fields = self._lane, {"node": node, "index": index, **present(scope=scope)}
        child_run = hash_value({"index": index, "node": node, "parent_run": lane.session.run_id})
        with lane:  # A fork derives other child ids, so they are not compared.
            await lane.record("MapIterationStarted", {**fields, "child_run": child_run}, fields)

    async def map_iteration_joined(self, node: str, index: int, scope: str | None = None) -> None:
        await self._mark("MapIterationJoined", {"node": node, "index": index}, scope)

    async def fold_iteration_started(self, node: str, index: int, scope: str | None = None) -> None:
        await self._mark("FoldIterationStarted", {"node": node, "index": index}, scope)

    async def fold_iteration_joined(self, node: str, index: int, scope: str | None = None) -> None:
        await self._mark("FoldIterationJoined", {"node": node, "index": index}, scope)

    async def fold_converged(
        self, node: str, winner_index: int, reason: str, scope: str | None = None
    ) -> None:
        fields = {"node": node, "winner_index": winner_index, "reason": reason}
        await self._mark("FoldConverged", fields, scope)

    async def _mark(self, kind: str, fields: dict[str, Json], scope: str | None) -> None:
        lane = self._lane
        if scope is not None:
            fields["scope"] = scope
        with lane:
            if lane.session.live and lane.batched:
                lane.emit(kind, fields)
            elif lane.batched and lane.next_if(kind):
                lane.take(kind, fields)
            else:
                await lane.record(kind, fields)

    async def _begin(
        self, kind: str, program: dict[str, Json], input: object, labels: Mapping[str, str] | None
    ) -> Json:
        lane, session = self._lane, self._lane.session
        if session.head is not None:
            raise lane.misuse("the run was begun twice")
        with lane:
            if await lane.replayed():
                head = lane.take(kind, program)
            else:
                fields = present(labels=None if labels is None else validate_labels(labels))
                head = lane.emit(kind, {**program, "input": to_json(input), **fields})
                session.journal.owes = True
            self._adopt(head)
            await lane.hand_over()
        return clone(head.payload["input"])

    def _adopt(self, head: Event) -> None:
        self._lane.session.head = head
        if budgets := budgets_of(head):
            self._lane.accounts = (Account(budgets, fails=False, whole_run=True),)

    async def _end(self, kind: str, payload: dict[str, Json]) -> None:
        lane = self._lane
        if lane.name:
            raise lane.misuse("a branch tried to end the whole run")
        if not lane.batched:
            await asyncio.sleep(0)  # So that a task which the flow left behind shows itself.
        with lane:
            worded_earlier = kind == "RunFailed" and lane.before_upgrade
            await lane.record(kind, payload, {} if worded_earlier else None)
            if lane.session.live:
                await lane.commit()
        lane.session.halt()
