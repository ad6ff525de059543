"""A normalised document, linked up for walking. Nothing here validates."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from heapq import heapify, heappop, heappush
from operator import attrgetter
from typing import Final

from msgspec import Struct

from ..values import Json

REJECTED: Final = "rejected"
EXPIRED: Final = "expired"
ERROR: Final = "error"
OUTCOME_LABELS: Final = (REJECTED, EXPIRED, ERROR)
_label_of = attrgetter("label")


class Edge(Struct, frozen=True, gc=False):
    """Carries the output of one node to another. `label` is a case or an outcome."""

    source: str
    target: str
    label: str | None


class Step:
    """One node. `spec` is its payload, and `inbound` is sorted by source."""

    __slots__ = ("body", "catches", "id", "inbound", "kind", "outbound", "spec")

    def __init__(self, node: dict[str, Json]) -> None:
        self.kind: str = node["kind"]
        self.spec: dict[str, Json] = node["payload"]
        self.id: str = self.spec["id"]
        self.inbound: list[Edge] = []
        self.outbound: list[Edge] = []
        self.catches = False  # Whether an `error` edge leaves it. Every visit asks.
        self.body: Step | Plan | None = None

    def has_edge(self, label: str | None) -> bool:
        """Whether an edge leaves on this outcome, or with None, an ordinary edge."""
        return label in map(_label_of, self.outbound) and not self.has_case(label)

    def has_case(self, name: str | None) -> bool:
        """A case may be named like an outcome, and the edges with that label are then its own."""
        return self.kind == "branch" and any(case["name"] == name for case in self.spec["cases"])

    def with_body(self) -> Iterator[Step]:
        """This node, and every node inside it."""
        yield self
        if isinstance(self.body, Plan):
            yield from self.body.all_steps()
        elif self.body is not None:
            yield self.body

    @property
    def declared_output(self) -> Json:
        return self.spec.get("approval_schema" if self.kind == "gate" else "output_schema")


class Plan:
    """`steps` has every node by id. `walk` has them in walk order, without the bodies."""

    def __init__(self, document: dict[str, Json]) -> None:
        self.document = document
        self.concurrency: int = document.get("concurrency", 1)
        self.declared = [Step(node) for node in document["nodes"]]
        self.steps = steps = {step.id: step for step in self.declared}
        self.edges = [Edge(e["from"], e["to"], e.get("label")) for e in document["edges"]]
        for edge in self.edges:
            if edge.source in steps and edge.target in steps:
                steps[edge.source].outbound.append(edge)
                steps[edge.target].inbound.append(edge)
                if edge.label == ERROR:
                    steps[edge.source].catches = not steps[edge.source].has_case(ERROR)
        self.bodies: set[str] = set()
        for step in self.declared:
            if len(step.inbound) > 1:
                step.inbound.sort(key=lambda edge: edge.source)
            if (body := step.spec.get("body")) is None:
                continue
            if body["kind"] == "subgraph":
                step.body = Plan(body["value"])
            else:
                step.body = steps.get(body["value"])
                self.bodies.add(body["value"])
        self.order = list(_in_walk_order(steps))
        self.walk = [step for step in self.order if step.id not in self.bodies]

    @cached_property
    def argument_lists(self) -> dict[tuple[str, tuple[str, ...]], Step]:
        """Each tool with each list of argument names that it is given, and the first such node.

        Nodes with an `error` edge are left out, since they may be meant to fail.
        """
        found: dict[tuple[str, tuple[str, ...]], Step] = {}
        for step in self.all_steps():
            if step.kind == "tool" and "input" in step.spec and not step.catches:
                found.setdefault((step.spec["tool"], tuple(step.spec["input"])), step)
        return found

    def all_steps(self) -> Iterator[Step]:
        """Every node, those of subgraphs included."""
        for step in self.declared:
            yield step
            if isinstance(step.body, Plan):
                yield from step.body.all_steps()


def _in_walk_order(steps: dict[str, Step]) -> Iterable[Step]:
    """Always the smallest id that is ready. Nodes on a cycle or after one never come."""
    waiting = {name: len(step.inbound) for name, step in steps.items()}
    ready = [name for name, count in waiting.items() if not count]
    heapify(ready)
    while ready:
        step = steps[heappop(ready)]
        yield step
        for edge in step.outbound:
            waiting[edge.target] -= 1
            if not waiting[edge.target]:
                heappush(ready, edge.target)
