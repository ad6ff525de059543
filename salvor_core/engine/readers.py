"""Which parts of a gate's answer the rest of the graph reads."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..graph import (
    MISSING,
    AnswerSchema,
    Path,
    Plan,
    Step,
    parse_expression,
    parse_reference,
    quote,
)
from ..values import Json, same_json
from .routing import Segments

if TYPE_CHECKING:
    from .walk import Walk

_REMARKS = {"approved", "reason", "note", "notes", "comment", "comments", "feedback"}
_EDITS = {"input", "edit", "edits", "changes", "args", "arguments", "value", "overrides"}
_RECORD_KEEPING = re.compile(
    r"(.*_)?(by|at|id|user|reviewer|approver|time|timestamp|meta|metadata|ticket|tags)"
)


def ignored_edit(walk: Walk, gate: Step, reviewed: Json, answer: dict[str, Json]) -> str | None:
    """What is wrong with a yes that tries to change something, if nothing would read the change.

    Other extra keys are remarks, which the log keeps.
    """
    listed = AnswerSchema(gate.spec["approval_schema"]).keys
    shown = reviewed if isinstance(reviewed, dict) else {}
    for key in sorted(answer.keys() - listed.keys() - _REMARKS):
        if key in shown:
            edits = not same_json(shown[key], answer[key])
        elif key in _EDITS or _is_argument(walk, key):
            edits = True
        else:
            edits = type(answer[key]) in (int, float, list, dict)
            edits = edits and not _RECORD_KEEPING.fullmatch(key)
        if edits and not is_referenced(walk, gate, (key,)) and not _arrives(walk, gate, key):
            return (
                f"nothing after this gate reads {quote(key)}, so it would change nothing. Approve"
                " without it, or refuse"
            )
    return None


def is_referenced(walk: Walk, gate: Step, part: Segments) -> bool:
    """Whether a node names this part of the gate's answer, by the gate's id."""
    return any(
        not path.rooted and path.segments[0] == gate.id and _overlap(path.segments[1:], part)
        for step in walk.bindings.steps.values()
        for inner in with_body(step)
        for path in _references(inner)
    )


def with_body(step: Step) -> Iterator[Step]:
    """A node, and every node inside it."""
    yield step
    if isinstance(step.body, Plan):
        yield from step.body.all_steps()
    elif step.body is not None:
        yield step.body


def _arrives(walk: Walk, gate: Step, key: str) -> bool:
    """Whether the edges carry this key of the answer to a reader, or out as the output."""
    carriers, seen = [gate], set()
    while carriers:
        carrier = carriers.pop()
        edges = [e for e in carrier.outbound if e.label is None or carrier.kind == "branch"]
        if not edges:
            return True
        for step in (walk.bindings.steps[edge.target] for edge in edges):
            if step.id in seen or _is_outranked(walk, carrier, step):
                continue
            seen.add(step.id)
            if _reads(walk, step, key):
                return True
            if step.kind in ("branch", "delay"):
                carriers.append(step)
    return False


def _is_outranked(walk: Walk, source: Step, target: Step) -> bool:
    """Whether the target is going to receive the value of a source with a smaller id."""
    rivals = ((walk.visits.get(e.source), e.label) for e in target.inbound if e.source < source.id)
    return any(v and v.value is not MISSING and v.exit == label for v, label in rivals)


def _reads(walk: Walk, step: Step, key: str) -> bool:
    """Whether a node uses this key of the value that reaches it."""
    if step.kind == "branch":
        tests = filter(None, (case["when"].get("value") for case in step.spec["cases"]))
        paths = [*_references(step), *(p for text in tests for p in parse_expression(text).paths)]
        return any(path.segments[:1] == (key,) for path in paths)
    if step.kind == "map" or "input" in step.spec:
        near = (path for path in _references(step) if path.rooted or step.kind == "map")
        return any(_overlap(path.segments, (key,)) for path in near)
    if step.kind == "tool":
        schema = walk.tools[step.spec["tool"]].input_schema
        names = schema.get("properties")
        return names is None or key in names or bool(schema.get("additionalProperties"))
    return step.kind in ("agent", "fold", "gate")


def _is_argument(walk: Walk, key: str) -> bool:
    """Whether a node that is still to come is given an argument of this name."""
    later = (step for step in walk.bindings.steps.values() if step.id not in walk.visits)
    return any(key in inner.spec.get("input", ()) for step in later for inner in with_body(step))


def _references(step: Step) -> Iterator[Path]:
    written = [*step.spec.get("input", {}).values(), *map(step.spec.get, ("on", "over"))]
    return map(parse_reference, filter(None, written))


def _overlap(left: Segments, right: Segments) -> bool:
    return left[: len(right)] == right[: len(left)]
