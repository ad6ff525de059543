"""Works out from a run's events which agent makes each model call, and whether it is internal.

A chat shows its user the text of some model calls only. *Internal* text is that of a sub-agent, of
anything that a sub-agent runs, of the reply by which a branch node chooses its case, and of a
summary.

To tell them apart, each lane is given a *place*: the run's program, a child, a graph node, or one
pass of a node's body. Places nest, and a new lane begins in the place of its parent. An agent is a
sub-agent if it starts while the place around it is waiting for its model's tool calls.

A child that fails records no `ChildFinished`, so its place is left when the failure is seen.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..context import Reply
from ..graph import Graph, Plan, Step
from ..log import HEADS, NOTES, AnyEvent, Event, Head, kinds, parent_lane
from ..values import Json, same_json

LoadDocument = Callable[[str], Awaitable[Json | None]]

# With any other stop reason, an agent gives up.
_GOES_ON = (
    *(None, "end_turn", "stop_sequence", "tool_use"),
    *("pause_turn", "compaction", "schema_enforcement_failed"),
)
_CUT_OFF = ("max_tokens", "model_context_window_exceeded")
_REMEDIES = ("ModelChanged", "HistoryShortened")  # After a failure, these mean that it goes on.


class Speaker(NamedTuple):
    """The name of the agent that makes a model call, and whether its text is internal."""

    agent: str | None = None
    internal: bool = False


class _Place(NamedTuple):
    """Where in the program a lane is."""

    outer: _Place | None
    kind: str  # agent, graph, flow, node or body
    name: str = ""  # An agent's name, a node's id, or the key of a graph's document.
    mark: object = None  # What later events call it: a child's label, or a node and its scope.
    definitions: Mapping[str, str] = {}  # The keys of the documents of a graph's agents.
    internal: bool = False
    tool_calls: Sequence[Json] = ()  # Those of the latest reply here, until the next request.
    handed_to: str | None = None  # The agent that has taken the conversation over.

    def outwards(self) -> Iterator[_Place]:
        place: _Place | None = self
        while place is not None:
            yield place
            place = place.outer


class Speakers:
    """Takes a run's events in order, and knows the speaker of each model call that is open."""

    def __init__(self) -> None:
        self.missing: set[str] = set()  # Documents that say who speaks in a graph's nodes.
        self._documents: dict[str, Json | None] = {}
        self._places: dict[str, _Place] = {}  # By lane.
        self._calls: dict[int, tuple[_Place, kinds.ModelCallRequested]] = {}  # Open model calls.
        self._failing: set[str] = set()  # Lanes whose last event is a failure that ends an agent.
        self._plans: dict[str, Plan] = {}

    def apply(self, event: AnyEvent) -> None:
        if self._failing and event.lane in self._failing and event.kind not in NOTES:
            self._failing.remove(event.lane)
            retried = event.kind == "Suspended" and "after" in event.payload
            if not (retried or event.kind in _REMEDIES or "purpose" in event.payload):
                self._leave_agents(event.lane)
        if rule := _RULES.get(event.kind):
            rule(self, event)

    async def fetch(self, load: LoadDocument) -> None:
        """Get the `missing` documents, which `of` needs."""
        for key in list(self.missing):
            self._documents[key] = await load(key)
            self.missing.discard(key)

    def of(self, seq: int) -> Speaker | None:
        """The speaker of the model call at `seq`, while it is open."""
        if seq not in self._calls:
            return None
        place, intent = self._calls[seq]
        if "purpose" in intent:
            place = place._replace(internal=True)
        if place.kind == "agent":
            return Speaker(place.handed_to or place.name or None, place.internal)
        step, definitions = self._step_at(place)
        if step is None:
            return Speaker(place.handed_to, place.internal)
        key = definitions.get(step.spec.get("agent_hash") or step.spec.get("agent", ""))
        name = ((key and self._documents.get(key)) or {}).get("name")
        return Speaker(place.handed_to or name, place.internal or step.kind == "branch")

    def _step_at(self, place: _Place) -> tuple[Step | None, Mapping[str, str]]:
        """The graph node that a place stands for, and where that graph's agents are stored."""
        path = []
        for graph in place.outwards():
            if graph.kind not in ("node", "body"):
                break
            path.append(graph)
        plan, step = self._plan_of(graph.name) if graph.kind == "graph" else None, None
        for each in reversed(path) if plan else ():
            step = plan.steps.get(each.name) if plan else None
            if step is not None and each.kind == "body":
                plan, step = (step.body, None) if isinstance(step.body, Plan) else (plan, step.body)
        return step, graph.definitions

    def _plan_of(self, key: str) -> Plan | None:
        if key not in self._plans and (document := self._documents.get(key)) is not None:
            self._plans[key] = Graph.load(document).plan
        return self._plans.get(key)

    def _place(self, lane: str) -> _Place:
        while lane not in self._places:
            lane = parent_lane(lane)
        return self._places[lane]

    def _find(self, lane: str, mark: object) -> _Place | None:
        """The innermost place around the lane that has this mark."""
        return next((place for place in self._place(lane).outwards() if place.mark == mark), None)

    def _leave_agents(self, lane: str) -> None:
        """A failed model call ends its agent, and every agent that was waiting for that one."""
        place = self._place(lane)
        while place.kind == "agent" and place.outer:
            place = place.outer
        self._places[lane] = place._replace(tool_calls=())

    def _start_run(self, head: Head) -> None:
        if head.kind == "GraphRunStarted":
            key, agents = f"graph:{head.payload['graph_hash']}", head.payload.get("definitions", {})
            self._enter(head.lane, _Place(None, "graph", key, definitions=agents))
        elif head.kind == "RunStarted":
            self._enter(head.lane, _Place(None, "agent", head.payload.get("name", "")))
        else:
            self._enter(head.lane, _Place(None, "flow"))

    def _start_lane(self, event: Event) -> None:
        self._places[event.lane] = self._place(parent_lane(event.lane))

    def _finish_lane(self, event: Event[kinds.LaneFinished]) -> None:
        self._places.pop(event.lane, None)
        if "raised" in event.payload:
            self._leave_agents(parent_lane(event.lane))

    def _start_child(self, event: Event[kinds.ChildStarted]) -> None:
        outer, label = self._place(event.lane), event.payload["program"]
        kind, _, name = label.partition(" ")
        calls = outer.tool_calls
        if outer.kind == "flow":  # It may drive an agent's loop itself, or do something else next.
            calls = [call for call in calls if _hands_over(call, event.payload["input"])]
        internal = outer.internal or outer.kind == "agent" or bool(calls)
        name = f"graph:{event.payload.get('hash')}" if kind == "graph" else name
        definitions = event.payload.get("definitions", {})
        self._enter(event.lane, _Place(outer, kind, name, label, definitions, internal))

    def _enter(self, lane: str, place: _Place) -> None:
        self._places[lane] = place
        if place.definitions:
            self.missing |= {place.name, *place.definitions.values()} - self._documents.keys()

    def _finish_child(self, event: Event[kinds.ChildFinished]) -> None:
        if (child := self._find(event.lane, event.payload["program"])) and child.outer:
            self._places[event.lane] = child.outer

    def _move_in_graph(self, event: Event[kinds.NodeEntered]) -> None:
        """Enter a node, begin a pass of its body, or exit it."""
        place = self._place(event.lane)
        if place.kind == "graph" and not place.definitions:
            return  # It has no agents, so none of its nodes speaks.
        kind = "node" if event.kind == "NodeEntered" else "body"
        mark = event.payload["node"], event.payload.get("scope")
        if kind == "body" and (found := self._find(event.lane, mark)):
            place = found.outer if found.kind == "body" and found.outer else found
        if event.kind != "NodeExited":
            self._places[event.lane] = _Place(place, kind, mark[0], mark, internal=place.internal)
        elif place.kind == "node" and place.outer:
            self._places[event.lane] = place.outer

    def _hand_off(self, event: Event[kinds.HandedOff]) -> None:
        place = self._place(event.lane)
        self._places[event.lane] = place._replace(handed_to=event.payload["agent"], tool_calls=())

    def _request(self, event: Event[kinds.ModelCallRequested]) -> None:
        self._calls[event.seq] = self._place(event.lane), event.payload

    def _reply(self, event: Event[kinds.ModelCallCompleted]) -> None:
        place, intent = self._calls.pop(event.payload["seq"])
        if "purpose" in intent or "retrying" in event.payload:
            return
        reply = Reply(event.payload["response"], event)
        if reply.stop_reason in _GOES_ON:
            calls = [block for block in reply.content if block.get("type") == "tool_use"]
            place = place._replace(tool_calls=calls)
        elif reply.stop_reason in _CUT_OFF and "max_tokens" in intent:  # Format 1 gave up.
            self._failing.add(event.lane)
        elif place.kind == "agent" and place.outer:
            place = place.outer
        else:
            place = place._replace(tool_calls=())
        self._places[event.lane] = place

    def _fail_call(self, event: Event[kinds.ModelCallFailed]) -> None:
        del self._calls[event.payload["seq"]]
        if "retrying" not in event.payload:
            self._failing.add(event.lane)

    def _exceed_budget(self, event: Event[kinds.BudgetExceeded]) -> None:
        if event.payload.get("fails"):
            self._failing.add(event.lane)


# A rule takes the kinds that it is listed under, which the type of a dict cannot say.
_RULES: dict[str, Callable[[Speakers, Any], None]] = {
    **dict.fromkeys(HEADS, Speakers._start_run),
    "LaneStarted": Speakers._start_lane,
    "LaneFinished": Speakers._finish_lane,
    "ChildStarted": Speakers._start_child,
    "ChildFinished": Speakers._finish_child,
    **dict.fromkeys(("NodeEntered", "NodeExited"), Speakers._move_in_graph),
    **dict.fromkeys(("MapIterationStarted", "FoldIterationStarted"), Speakers._move_in_graph),
    "HandedOff": Speakers._hand_off,
    "ModelCallRequested": Speakers._request,
    "ModelCallCompleted": Speakers._reply,
    "ModelCallFailed": Speakers._fail_call,
    "BudgetExceeded": Speakers._exceed_budget,
}


def _hands_over(call: Json, task: Json) -> bool:
    return same_json(call.get("input"), task) or same_json(call.get("input"), {"input": task})
