"""What the rest of a run would do with a part of a node's output.

The part is followed along edges and references, into bodies, and out through the maps and folds
around the node. Nothing runs, so every arm counts, and the output of a tool or agent that was given
the part is taken to depend on it.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from ..graph import MISSING, Edge, Path, Plan, Step, keyword, parse_expression, parse_reference
from .routing import Segments

if TYPE_CHECKING:
    from .walk import Walk

_ANY_INDEX = -1


class Held(NamedTuple):
    """Where a value holds the part."""

    at: Segments
    exact: bool = True  # Otherwise it holds something that was made from the part.
    named: bool = False  # On its way here, a reference or a parameter asked for it.

    def inside(self, *segments: str | int) -> Held:
        return self._replace(at=(*segments, *self.at))


class Call(NamedTuple):
    """A tool or agent node that lies ahead, and where its input holds the part."""

    step: Step
    held: list[Held]
    decided: bool  # It comes after a branch that tests the part.
    informed: bool  # It comes after a write that was given the part.
    conditional: bool  # It comes after a branch, or on an outcome.

    @property
    def blind(self) -> bool:
        """Whether it would do the same whatever the part is."""
        return not self.held and not self.decided


class _Way(NamedTuple):
    """What leaves a node along its edges. The flags are those of a `Call`."""

    held: Held | None
    decided: bool = False
    informed: bool = False
    conditional: bool = False


_Outputs = ChainMap[str, Held | None]


class Downstream:
    """Traces one part of the output of `start`, and lists the calls that lie ahead of it.

    With `local`, the trace stops at the end of that node's own graph or body.
    """

    def __init__(self, walk: Walk, start: Step, part: Segments, local: bool = False) -> None:
        self.calls: list[Call] = []
        self.named = False  # A reference, a parameter or a test asks for the part itself.
        self.tested = False  # A branch or `stop_when` tests it, or something made from it.
        self.handed = False  # It is in a value that an agent, a gate or a tool takes whole.
        self._walk = walk
        way = self._follow(walk.plan, _Way(Held(part)), ChainMap(), (walk, start))
        while walk.around is not None and not local:
            walk, step = walk.around
            way = self._follow(walk.plan, self._join(step, way), ChainMap(), (walk, step))
        self.returned = not local and way.held is not None  # It is in the graph's output.
        self.writes = [call for call in self.calls if walk.writes(call.step)]
        self.to_flow = not local and walk.scope is not None  # A flow runs it, and may write.
        self.named |= bool(self.to_flow and way.held and way.held.exact)

    @property
    def guards(self) -> bool:
        return bool(self.writes) or self.to_flow

    @property
    def reaches_effect(self) -> bool:
        """Whether a write, or the choice of one, depends on the part."""
        taken = any(write.held for write in self.writes)
        return taken or self.tested or (self.to_flow and self.returned)

    def _follow(
        self, plan: Plan, entry: _Way, outer: _Outputs, start: tuple[Walk, Step] | None = None
    ) -> _Way:
        """Go through a body from its beginning, or through a walk from the node `start`."""
        walk, first = start or (None, None)
        ways = {} if first is None else {first.id: entry}
        outputs = outer.new_child(dict.fromkeys(plan.steps))
        item = entry.held if first is None else None
        last = entry._replace(held=None)
        for step in plan.walk:
            edges = [e for e in step.inbound if e.source in ways and not _is_outcome(e, first)]
            if edges:
                arriving = _merge(ways, edges, step, walk)
                ways[step.id] = self._visit(step, arriving, outputs, item)
            elif first is None:
                ways[step.id] = self._visit(step, entry, outputs, item)
            elif step is not first:
                continue
            way = ways[step.id]
            outputs[step.id] = way.held
            ends = not step.outbound if step.kind == "branch" else not step.has_edge(None)
            if ends and way.held is not None:
                last = way
        return last

    def _visit(self, step: Step, way: _Way, outputs: _Outputs, item: Held | None) -> _Way:
        def read(text: str, near_first: bool = False) -> Held | None:
            path = parse_reference(text)
            if near_first and (near := _narrow(way.held, path.segments)):
                return near
            if (word := keyword(path, True)) == "$":
                return _narrow(way.held, path.segments)
            source = {"item": item, None: outputs.get(str(path.segments[0]))}.get(word)
            return _narrow(source, path.segments[1:])

        if step.kind == "delay":
            return way
        if step.kind == "gate":  # Its answer replaces the value, but may have the same keys.
            self.handed |= way.held is not None
            return way._replace(held=way.held and way.held._replace(exact=False))
        if step.kind == "branch":
            subject = read(step.spec["on"], True) if "on" in step.spec else way.held
            return way._replace(
                decided=self._branch(step, subject) or way.decided, conditional=True
            )
        if step.kind in ("map", "fold"):
            held = way.held
            if step.kind == "map":
                held = _narrow(read(step.spec["over"], True), (_ANY_INDEX,))
            entry = way._replace(held=held)
            if isinstance(step.body, Plan):
                end = self._follow(step.body, entry, outputs)
            else:
                assert step.body is not None
                end = self._visit(step.body, entry, outputs, held)
            return way._replace(held=self._join(step, end).held, informed=end.informed)
        if "input" in step.spec:
            found = ((name, read(text)) for name, text in step.spec["input"].items())
            given = [self._name(held).inside(name) for name, held in found if held]
        else:
            given = self._take_whole(step, way.held)
        self.calls.append(Call(step, given, *way[1:]))
        if not given:
            return way._replace(held=None)
        made = Held((), exact=False, named=any(held.named for held in given))
        return way._replace(held=made, informed=way.informed or self._walk.writes(step))

    def _branch(self, step: Step, subject: Held | None) -> bool:
        """Whether the choice of a case depends on the part."""
        tests = [case["when"].get("value") for case in step.spec["cases"]]
        paths = [path for text in tests if text for path in parse_expression(text).paths]
        # What `on` selects is also read under its last segment, and an agent sees all of it.
        selected = paths and "on" in step.spec and subject and not subject.at
        if selected or "agent_hash" in step.spec:
            paths = [Path(())]
        return self._test(paths, subject)

    def _test(self, paths: Iterable[Path], subject: Held | None) -> bool:
        found = [self._name(held) for path in paths if (held := _narrow(subject, path.segments))]
        self.tested |= bool(found)
        return bool(found)

    def _take_whole(self, step: Step, held: Held | None) -> list[Held]:
        if held is None:
            return []
        schema = self._walk.tools[step.spec["tool"]].input_schema if step.kind == "tool" else {}
        names = schema.get("properties")
        if held.at and held.at[0] in (names or ()):
            return [self._name(held)]
        if names is not None and (held.at or not names) and not schema.get("additionalProperties"):
            return []
        self.handed = True
        return [held]

    def _name(self, held: Held) -> Held:
        held = held._replace(named=held.named or held.exact)
        self.named |= held.named
        return held

    def _join(self, step: Step, end: _Way) -> _Way:
        """Where the output of a map or fold holds the part, given where its body's output does."""
        if (held := end.held) is None:
            return _Way(None)
        if step.kind == "map":
            collects = step.spec.get("on_error") == "collect"
            return end._replace(held=held.inside(_ANY_INDEX, *["output"] * collects))
        self._test(parse_expression(step.spec["stop_when"]).paths, held)
        return end._replace(
            held=held.inside(_ANY_INDEX) if step.spec["join"]["kind"] == "all" else held
        )


def _is_outcome(edge: Edge, start: Step | None) -> bool:
    return start is not None and edge.source == start.id and edge.label is not None


def _merge(ways: dict[str, _Way], edges: list[Edge], step: Step, walk: Walk | None) -> _Way:
    """What reaches a node by these edges, unless a source with a smaller id gives it a value."""
    held, live = None, set(edges)
    for edge in step.inbound:
        if edge in live:
            if held := ways[edge.source].held:
                break
        else:
            visit = walk and walk.visits.get(edge.source)
            if visit and visit.value is not MISSING and visit.exit == edge.label:
                break
    sources = [ways[edge.source] for edge in edges]
    return _Way(
        held,
        decided=any(way.decided for way in sources),
        informed=any(way.informed for way in sources),
        conditional=any(way.conditional for way in sources) or any(edge.label for edge in edges),
    )


def _narrow(held: Held | None, segments: Segments) -> Held | None:
    """Where the part is in what these segments select."""
    if held is None:
        return None
    for have, want in zip(held.at, segments, strict=False):
        if have != want and not (have == _ANY_INDEX and isinstance(want, int)):
            return None
    if len(segments) > len(held.at):  # A piece of the part, which is not the part.
        return Held((), False, held.named or held.exact)
    return held._replace(at=held.at[len(segments) :])
