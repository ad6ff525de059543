"""Checks that a branch's cases test its subject, and do not name a node as a reference would."""

from contextlib import suppress

from .expressions import parse_expression
from .findings import Report, quote
from .paths import ExpressionError, Path, parse_reference
from .plan import Plan, Step
from .schema_paths import follow


def check_case_paths(plan: Plan, report: Report) -> None:
    for step in plan.declared:
        for case in step.spec.get("cases", ()):
            with suppress(ExpressionError):  # What does not parse has been reported already.
                for path in parse_expression(case["when"].get("value", "true")).paths:
                    if path.may_name_node and path.segments[0] in plan.steps:
                        _check_path(plan, step, case["name"], path, report)


def prefix_advice(path: Path, is_subject: bool) -> str:
    """How to write a test whose path starts with a node's id."""
    node, rest = Path(path.segments[:1]), Path(path.segments[1:], isinstance(path.segments[1], int))
    on = "" if is_subject else f"set `on` to {quote(str(node))} and "
    return f"a test reads one value, and cannot name a node; {on}write {quote(str(rest))}"


def _check_path(plan: Plan, branch: Step, case: str, path: Path, report: Report) -> None:
    source = _source_of(plan, branch)
    verdict = follow(source and source.declared_output, path.segments[:1])
    if verdict == "listed":
        return
    advice = prefix_advice(path, source is not None and source.id == path.segments[0])
    if verdict == "unknown":
        advice += f". If the value has such a key, write {quote(str(path._replace(rooted=True)))}"
    (report.warn if verdict == "unknown" else report.error)(
        "case_path_names_node",
        f"case {quote(case)} tests {quote(str(path))}, but {advice}",
        node=branch.id,
        case=case,
        path=str(path),
    )


def _source_of(plan: Plan, branch: Step) -> Step | None:
    """The node whose whole output a branch tests, if that is always the same one."""
    if "on" in branch.spec:
        on = parse_reference(branch.spec["on"])
        whole = len(on.segments) == 1 and not on.rooted and not on.called
        return plan.steps.get(str(on.segments[0])) if whole else None
    step = branch
    for _ in plan.steps:  # The edges may yet turn out to form a cycle.
        if len(step.inbound) != 1:
            break
        (edge,) = step.inbound
        step = plan.steps[edge.source]
        if edge.label is not None and not step.has_case(edge.label):  # An outcome's own value.
            break
        if step.kind not in ("branch", "delay"):
            return step
    return None
