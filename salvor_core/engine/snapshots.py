"""What became of nodes, as the JSON of a snapshot. Values that nothing will read are left out."""

from collections.abc import Iterator, Mapping, Sequence

from ..graph import MISSING, Step, parse_expression, parse_reference
from ..log import Failure, present
from ..values import Json
from .ending import Ending
from .routing import Refusal, Visit

_VALUES = ("value", "data", "hidden")  # Any of them may be `MISSING`, or null.
_BITS = ("bit", "blocked", "cleared")
_PLAIN = {"value", "exit", "failure", "cleared"}


def dump_visit(visit: Visit) -> Json:
    values = {k: v for k in _VALUES if (v := getattr(visit, k, MISSING)) is not MISSING}
    bits = {name: f"{mask:x}" for name in _BITS if (mask := getattr(visit, name))}
    return present(
        exit=visit.exit,
        failure=visit.failure and visit.failure.to_dict(),
        approved=visit.approved or None,
        refusal=visit.refusal and list(visit.refusal),
        verdict=visit.verdict,
    ) | (values | bits)


def load_visit(saved: Json) -> Ending:
    failure = Failure.from_dict(saved["failure"]) if "failure" in saved else None
    visit = Ending(saved.get("value", MISSING), saved.get("exit"), failure)
    vars(visit).update({name: saved[name] for name in (*_VALUES, "approved") if name in saved})
    vars(visit).update({name: int(saved[name], 16) for name in _BITS if name in saved})
    if "refusal" in saved:
        visit.refusal = load_refusal(saved["refusal"])
    if "verdict" in saved:
        visit.verdict = tuple(saved["verdict"])
    return visit


def load_refusal(saved: Json) -> Refusal:
    outcome, value, worded, verdict = saved
    return Refusal(outcome, value, worded, None if verdict is None else tuple(verdict))


def dump_walk(
    steps: Sequence[Step], done: int, visits: Mapping[str, Visit], calls: Mapping[str, Json]
) -> Json:
    """The first `done` steps. One that is not listed ran, and nothing more is asked about it."""
    read = {name for step in steps[done:] for name in _nodes_read_by(step)}
    ran = (step.id for step in reversed(steps[:done]) if visits[step.id].value is not MISSING)
    read.add(next(ran, ""))  # Its value may be the walk's.
    listed = {}
    for step in steps[:done]:
        visit = visits[step.id]
        notable = (
            visit.exit or visit.cleared or visit.value is MISSING or vars(visit).keys() - _PLAIN
        )
        if notable or step.id in read:
            listed[step.id] = saved = dump_visit(visit)
            if not (step.id in read or visit.value is MISSING or visit.refusal):
                saved["value"] = None
    called = read & calls.keys()
    inputs = {step.id: calls[step.id] for step in steps[:done] if step.id in called}
    return {"done": done, "visits": listed, "calls": inputs}


def load_walk(steps: Sequence[Step], saved: Json) -> dict[str, Visit]:
    visits = dict.fromkeys((step.id for step in steps[: saved["done"]]), Visit(None))
    return visits | {name: load_visit(each) for name, each in saved["visits"].items()}


def _nodes_read_by(step: Step) -> Iterator[str]:
    """Every name in a node, or inside it, that could stand for an earlier node's output."""
    yield from (edge.source for edge in step.inbound)
    for spec in (inner.spec for inner in step.with_body()):
        references = [*spec.get("input", {}).values(), *filter(None, map(spec.get, ("on", "over")))]
        paths = list(map(parse_reference, references))
        for case in spec.get("cases", ()):
            if "value" in case["when"]:
                paths += parse_expression(case["when"]["value"]).paths
        yield from (str(path.segments[0]) for path in paths if path.segments)
