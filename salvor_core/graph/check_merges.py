"""Warnings about merges. Arms that exclude each other can merge without losing a value."""

from heapq import heapify, heappop, heappush

from ..values import brief
from .findings import Report, quote
from .plan import Edge, Plan


def check_merges(plan: Plan, report: Report) -> None:
    """Warn where two values can reach a node that has no `input` mapping to take both."""
    arms = _Arms(plan)
    for step in plan.walk:
        if len(step.inbound) < 2:
            continue
        if len(set(step.inbound)) < len(step.inbound):
            report.warn("duplicate_edge", "the same edge leads here twice", node=step.id)
        sources = list(dict.fromkeys(edge.source for edge in step.inbound))
        if len(sources) > 1 and "input" not in step.spec and not arms.exclusive(step.inbound):
            message = (
                f"of the values from {brief(', '.join(map(quote, sources)), 200)} it receives only"
                " the first whose edge is live; an `input` mapping can join them"
            )
            report.warn("merge_drops_value", message, node=step.id, sources=sources)


class _Arms:
    """A tree of the choices that must go one way for a node to run.

    An arm is a number: 0 is "always", and each other is one way out of a branch or of a node with
    outcome edges, beneath the arm of that node.
    """

    def __init__(self, plan: Plan) -> None:
        self._arms: dict[tuple[str, str | None], int] = {}
        self._choice, self._parent, self._depth = [""], [0], [0]
        self._of_node: dict[str, int] = {}
        self._effort_left = 64 * len(plan.edges)  # Past this, give up on precision, not on time.
        self._choosers = {e.source for e in plan.edges if e.label is not None}
        for step in plan.order if self._choosers else ():
            self._of_node[step.id] = self._join(step.inbound)[0]

    def exclusive(self, edges: list[Edge]) -> bool:
        return bool(self._choosers) and self._join(edges)[1]

    def _join(self, edges: list[Edge]) -> tuple[int, bool]:
        """The deepest arm that holds all these edges, and whether at most one can be live."""
        level = [self._of_edge(edge) for edge in dict.fromkeys(edges)]
        arms = set(level)
        exclusive = len(arms) == len(level)
        climbed: dict[int, str] = {}  # The choice by which each arm was reached from beneath.
        deepest = [(-self._depth[arm], arm) for arm in arms]
        heapify(deepest)
        while len(deepest) > 1:
            self._effort_left -= 1
            if self._effort_left < 0:
                return 0, False
            arm = heappop(deepest)[1]
            parent, choice = self._parent[arm], self._choice[arm]
            if parent in arms:
                exclusive = exclusive and climbed.get(parent) == choice
            else:
                arms.add(parent)
                climbed[parent] = choice
                heappush(deepest, (-self._depth[parent], parent))
        return (deepest[0][1] if deepest else 0), exclusive

    def _of_edge(self, edge: Edge) -> int:
        above = self._of_node[edge.source]
        if edge.source not in self._choosers:
            return above
        arm = self._arms.setdefault((edge.source, edge.label), len(self._parent))
        if arm == len(self._parent):
            self._choice.append(edge.source)
            self._parent.append(above)
            self._depth.append(self._depth[above] + 1)
        return arm
