"""Which edges are live, and so whether a node runs and on what value.

A node that ends in an outcome gets a bit. Its ordinary edges carry the bit as `blocked`, and
skipped nodes pass that on; the outcome's own edges carry it as `cleared`, and nodes that run pass
that on. A node with a blocked bit that is not cleared is skipped, whatever else is live. So no
outcome needs a search of the graph.
"""

from collections.abc import Iterable, Mapping

from ..graph import EXPIRED, MISSING, REJECTED, Plan, Step, parse_expression, parse_reference
from ..log import Failure
from ..values import Json


class Visit:
    """What became of a node. `exit` is the label of its live edges: a case, an outcome or None."""

    __slots__ = ("bit", "blocked", "cleared", "exit", "failure", "value")

    def __init__(
        self, value: Json, exit: str | None = None, failure: Failure | None = None
    ) -> None:
        self.value = value  # `MISSING` if the node was skipped.
        self.exit = exit
        self.failure = failure
        self.bit = self.blocked = self.cleared = 0


def arrive(plan: Plan, step: Step, visits: Mapping[str, Visit]) -> tuple[Json, int, int]:
    """The value of the smallest live source or `MISSING`, and the blocked and cleared bits."""
    value: Json = MISSING
    blocked = cleared = 0
    for name, _, label in step.inbound:
        source = visits[name]
        if source.value is MISSING:
            blocked |= source.blocked
        elif label == source.exit or (
            label is None and _tests_refusal(step, plan.steps[name], source, value is MISSING)
        ):
            cleared |= source.cleared | source.bit
            if value is MISSING:
                value = source.value
        elif label is None:
            blocked |= source.bit
    blocked &= ~cleared
    return MISSING if blocked else value, blocked, cleared


def recorded_outcome(plan: Plan, step: Step, visit: Visit) -> str | None:
    """A refusal is no outcome if all that follows its gate are branches that test it."""
    tested = step.outbound and all(
        edge.label != REJECTED
        and (edge.label or _tests_refusal(plan.steps[edge.target], step, visit, arrives=True))
        for edge in step.outbound
    )
    return None if tested and step.has_edge(None) else visit.exit


def gravest(exits: Iterable[str | None]) -> str | None:
    """The one outcome that stands for several inside a body. An `error` there was dealt with."""
    found = set(exits)
    return next((outcome for outcome in (REJECTED, EXPIRED) if outcome in found), None)


def _tests_refusal(branch: Step, gate: Step, visit: Visit, arrives: bool) -> bool:
    """Whether a case reads the gate's `false`. `arrives` is whether it is the branch's input."""
    if (branch.kind, gate.kind, visit.exit) != ("branch", "gate", REJECTED):
        return False
    on = parse_reference(branch.spec.get("on", "$"))
    by_id = not on.rooted and on.segments[0] == gate.id
    if not (by_id or arrives):
        return False
    selected = on.segments[1:] if by_id else on.segments
    verdict = ("approved",) if isinstance(visit.value, dict) else ()
    if selected not in ((), verdict):
        return False
    spellings = {(), on.segments[-1:]} if selected == verdict else {verdict}
    return any(
        path.segments in spellings
        for case in branch.spec["cases"]
        if "value" in case["when"]
        for path in parse_expression(case["when"]["value"]).paths
    )
