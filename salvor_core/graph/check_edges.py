"""Validation passes on how nodes are connected."""

from ..values import Json, brief, same_json
from .findings import Report, did_you_mean, quote
from .plan import ERROR, EXPIRED, OUTCOME_LABELS, REJECTED, Edge, Plan, Step

_POSSIBLE_OUTCOMES = {
    "agent": (ERROR,),
    "tool": (REJECTED, ERROR),
    "gate": (REJECTED,),
    "delay": (),
}


def check_dangling(plan: Plan, report: Report) -> None:
    def dangling(code: str, missing: str, **place: Json) -> None:
        suggestion = report.suggest(missing, plan.steps)
        message = f"there is no node {quote(missing)}{did_you_mean(suggestion)}"
        report.error(code, message, **place, missing=missing, suggestion=suggestion)

    for edge in plan.edges:
        for end in (edge.source, edge.target):
            if end not in plan.steps:
                dangling("dangling_edge", end, edge=_ends(edge))
    for step in plan.declared:
        if step.body is None and "body" in step.spec:
            dangling(f"dangling_{step.kind}_body", step.spec["body"]["value"], node=step.id)


def check_cycle(plan: Plan, report: Report) -> None:
    if len(plan.order) == len(plan.steps):
        return
    finished: set[str] = set()
    for root in plan.steps.values():
        trail = {} if root.id in finished else {root.id: iter(root.outbound)}
        stack = list(trail)
        while stack:
            edge = next(trail[stack[-1]], None)
            if edge is None:
                finished.add(trail.popitem()[0])
                stack.pop()
            elif edge.target in trail:
                path = " -> ".join([*stack[stack.index(edge.target) :], edge.target])
                message = f"the edges form a cycle, {brief(path, 200)}; to repeat, use a fold"
                report.error("cycle", message, path=path)
                return
            elif edge.target not in finished:
                trail[edge.target] = iter(plan.steps[edge.target].outbound)
                stack.append(edge.target)


def check_edge_types(plan: Plan, report: Report) -> None:
    for edge in plan.edges:
        source, target = plan.steps.get(edge.source), plan.steps.get(edge.target)
        # A mapping builds a new value, and an outcome carries its own.
        if not source or not target or "input" in target.spec or edge.label in OUTCOME_LABELS:
            continue
        gives, takes = source.spec.get("output_schema"), target.spec.get("input_schema")
        if gives is not None and takes is not None and not same_json(gives, takes):
            message = "the source's output_schema differs from the target's input_schema"
            report.error("edge_type_mismatch", message, edge=_ends(edge))


def check_labels(plan: Plan, report: Report) -> None:
    for step in plan.steps.values():
        is_branch = step.kind == "branch"
        labels = {ERROR, *(c["name"] for c in step.spec["cases"])} if is_branch else OUTCOME_LABELS
        for edge in step.outbound:
            if edge.label is None:
                if is_branch:
                    message = "an edge that leaves a branch needs the name of a case as its label"
                    report.error("unlabelled_branch_edge", message, edge=_ends(edge))
            elif edge.label not in labels:
                what = "case of the branch" if is_branch else "outcome (rejected, expired, error)"
                suggestion = report.suggest(edge.label, labels)
                report.error(
                    "unknown_edge_label",
                    f"label {quote(edge.label)} names no {what}{did_you_mean(suggestion)}",
                    edge=_ends(edge),
                    label=edge.label,
                    suggestion=suggestion,
                )
            elif not is_branch and not _can_end(step, edge.label):
                message = f"this {step.kind} node never has the outcome {quote(edge.label)}"
                report.warn("edge_never_live", message, edge=_ends(edge))


def check_body_edges(plan: Plan, report: Report) -> None:
    for edge in plan.edges if plan.bodies else ():
        if body := next((end for end in (edge.source, edge.target) if end in plan.bodies), None):
            message = f"{quote(body)} is a body; connect its map or fold instead"
            report.error("edge_touches_body", message, edge=_ends(edge))


def _can_end(step: Step, outcome: str) -> bool:
    if outcome == EXPIRED and "timeout_seconds" in step.spec:
        return True
    return outcome in _POSSIBLE_OUTCOMES.get(step.kind, OUTCOME_LABELS)


def _ends(edge: Edge) -> dict[str, str]:
    return {"from": edge.source, "to": edge.target}
