"""Checks on `input`, `on` and `over`: each parses, and a node that it names is an ancestor."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from .findings import Report, quote
from .paths import ExpressionError, Path, parse_reference
from .plan import Plan, Step
from .references import keyword
from .schema_paths import follow


class Use(NamedTuple):
    """One reference, in `field` of `node`, inside the subgraphs of `within`."""

    node: str
    field: str
    text: str
    path: Path
    within: tuple[str, ...]


def check_references(plan: Plan, report: Report) -> list[Use]:
    """Report bad references, and return those that name no node of this graph or beneath it."""
    within, unbound = report.within, []
    distant: dict[str, list[Use]] = defaultdict(list)
    for step in plan.walk:
        uses = list(_uses(step, report, in_body=bool(within)))
        if isinstance(step.body, Step):
            uses += _uses(step.body, report, in_body=True)
        elif step.body is not None:
            report.within = (*within, step.id)
            uses += check_references(step.body, report)
            report.within = within
        parents = {edge.source for edge in step.inbound} if uses else ()
        for use in uses:
            name = use.path.segments[0]
            if keyword(use.path, in_body=False) or name not in plan.steps:
                unbound.append(use)
                continue
            if name not in parents:
                distant[step.id].append(use)
            if use.path.called:
                _check_called(use, plan.steps[str(name)], report)
            elif use.field == "input":
                _check_against_schema(use, plan.steps[str(name)], report)
    for use in _not_from_ancestors(plan, distant):
        name = str(use.path.segments[0])
        report.within = use.within
        # `over` reads the incoming value first, and that may well have such a key.
        (report.warn if use.field == "over" and not use.path.called else report.error)(
            "reference_not_an_ancestor",
            f"{use.field} {quote(use.text)} names node {quote(name)}, but no edges lead from there"
            " to here; add one, or start with `input.` for the run's input or `$.` for the value"
            " that reaches the node",
            node=use.node,
            reference=use.text,
        )
    report.within = within
    for use in () if within else unbound:
        if use.path.called:
            _check_called(use, None, report)
    return unbound


def _uses(step: Step, report: Report, in_body: bool) -> Iterator[Use]:
    written = [("input", text) for text in step.spec.get("input", {}).values()]
    written += [(field, step.spec[field]) for field in ("on", "over") if field in step.spec]
    for field, text in written:
        try:
            path = parse_reference(text)
        except ExpressionError as error:
            report.error(
                f"invalid_{field}_reference",
                f"{field} {quote(text)} is not a reference: {error} (constants are not allowed)",
                node=step.id,
                reference=text,
                error=str(error),
            )
            continue
        if keyword(path, in_body) not in ("$", "item"):
            yield Use(step.id, field, text, path, report.within)


def _check_called(use: Use, source: Step | None, report: Report) -> None:
    if source is None or source.kind != "tool":
        within, report.within = report.within, use.within
        message = f"in {quote(use.text)}, `@input` must follow the id of a tool node"
        report.error("reference_not_a_tool", message, node=use.node, reference=use.text)
        report.within = within


def _check_against_schema(use: Use, source: Step, report: Report) -> None:
    rest = use.path.segments[1:]
    # An outcome carries a value of its own, and an MCP tool wraps what its schema describes.
    if source.declared_output is None or rest[:1] in (("structuredContent",), ("content",)):
        return
    verdict = follow(source.declared_output, rest)
    if verdict in ("unlisted", "forbidden") and not any(e.label for e in source.outbound):
        within, report.within = report.within, use.within
        (report.error if verdict == "forbidden" else report.warn)(
            "reference_not_in_schema",
            f"input {quote(use.text)} is not in the schema of node {quote(source.id)}",
            node=use.node,
            reference=use.text,
        )
        report.within = within


def _not_from_ancestors(plan: Plan, uses: dict[str, list[Use]]) -> Iterator[Use]:
    """One pass for all uses: each node that is named gets a bit, which flows down the edges."""
    if not uses:
        return
    named = {use.path.segments[0] for each in uses.values() for use in each}
    bits: dict[str | int, int] = {}
    inherited: dict[str, int] = {}
    for step in plan.order:
        ancestors = inherited.pop(step.id, 0)
        for use in uses.get(step.id, ()):
            bit = bits.get(use.path.segments[0])
            if bit is None or not ancestors >> bit & 1:
                yield use
        if step.id in named:
            ancestors |= 1 << bits.setdefault(step.id, len(bits))
        for edge in step.outbound:
            inherited[edge.target] = inherited.get(edge.target, 0) | ancestors
