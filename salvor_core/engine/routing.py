"""Which edges are live, and so whether a node runs and on what value.

If a gate is refused, nothing after it runs, even a node that another live edge reaches. The
exception is a node that the gate's `rejected` edge leads to as well. Other outcomes work alike.

Searching the graph for each outcome would be slow, so outcomes travel along the edges as bits:

- A node that ends in an outcome is given a bit of its own.
- Its ordinary edges carry the bit as `blocked`, and nodes that are skipped pass it on.
- The edges labelled with the outcome carry it as `cleared`, and nodes that run pass it on.
- A node is skipped if a bit reaches it blocked and not cleared.

A branch that routes a refusal is given a bit too. The edges of its other cases carry it as blocked.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..graph import EXPIRED, MISSING, REJECTED, Step, parse_expression, parse_reference
from ..log import Failure
from ..values import Json

Segments = tuple[str | int, ...]


class Refusal(NamedTuple):
    """A no or an expiry, with the value that its edge carries."""

    outcome: str
    value: Json
    worded: bool = False  # It is in a schema's own words, such as `"reject"`.
    verdict: Segments | None = None  # Where `value` says so.


class Visit:
    """What became of a node. `exit` is the label of its live edges: a case, an outcome or None."""

    # Few visits have these, so they cost nothing until they are set.
    bit = blocked = cleared = 0
    approved = False  # Somebody said yes, here or inside.
    data: Json = MISSING  # An answer, here or inside, that was neither a yes nor a no.
    refusal: Refusal | None = None  # Somebody did not say yes, even if an edge has dealt with that.
    verdict: Segments | None = None  # Where `value` says no, for a branch to test.

    def __init__(
        self, value: Json, exit: str | None = None, failure: Failure | None = None
    ) -> None:
        self.value = value  # `MISSING` if the node was skipped.
        self.exit = exit
        self.failure = failure

    @classmethod
    def refused(cls, refusal: Refusal, failure: Failure | None = None) -> "Visit":
        visit = cls(refusal.value, refusal.outcome, failure)
        visit.refusal, visit.verdict = refusal, refusal.verdict
        return visit


def arrive(
    steps: Mapping[str, Step], step: Step, visits: Mapping[str, Visit]
) -> tuple[Json, int, int]:
    """The value of the smallest live source or `MISSING`, and the blocked and cleared bits."""
    value: Json = MISSING
    blocked = cleared = 0
    for edge in step.inbound:
        name, label = edge.source, edge.label
        source = visits[name]
        if source.value is MISSING:
            blocked |= source.blocked
        elif label == source.exit or (
            label is None and verdict_paths(step, name, source, value is MISSING)
        ):
            cleared |= source.cleared | source.bit
            if value is MISSING:
                value = source.value
        elif label is None or steps[name].kind == "branch":
            blocked |= source.bit
    return value, blocked & ~cleared, cleared


def recorded_outcome(steps: Mapping[str, Step], step: Step, visit: Visit) -> str | None:
    """A refusal is no outcome if all that follows its gate are branches that test it."""
    tested = step.outbound and all(
        edge.label != REJECTED
        and (edge.label or verdict_paths(steps[edge.target], step.id, visit, arrives=True))
        for edge in step.outbound
    )
    return None if tested and step.has_edge(None) else visit.exit


def gravest(exits: Iterable[str | None]) -> str | None:
    """The one outcome that stands for several inside a body. An `error` there was dealt with."""
    found = set(exits)
    return next((outcome for outcome in (REJECTED, EXPIRED) if outcome in found), None)


def verdict_paths(branch: Step, source: str, visit: Visit, arrives: bool) -> set[Segments]:
    """The paths by which a branch's cases read the no in `visit`. Empty if they do not.

    `arrives` is whether its value is the branch's input.
    """
    verdict = visit.verdict
    if branch.kind != "branch" or visit.exit not in (REJECTED, None) or verdict is None:
        return set()
    on = parse_reference(branch.spec.get("on", "$"))
    by_id = not on.rooted and on.segments[0] == source
    if not (by_id or arrives):
        return set()
    selected = on.segments[1:] if by_id else on.segments
    if selected not in ((), verdict):
        return set()
    spellings = {(), on.segments[-1:]} if selected == verdict else {verdict}
    return spellings & {
        path.segments
        for case in branch.spec["cases"]
        if "value" in case["when"]
        for path in parse_expression(case["when"]["value"]).paths
    }
