"""Validation: every pass, in a fixed order, on a document and then on each of its subgraphs."""

from collections.abc import Callable

from . import check_edges, check_nodes
from .check_conditions import check_case_paths
from .check_loops import check_ungated_tools
from .check_merges import check_merges
from .check_references import Use, check_references
from .findings import Report
from .plan import Plan, Step

SCHEMA_VERSION = 1


def validate(plan: Plan) -> tuple[Report, list[Use]]:
    """Every finding, and the references that no node answers."""
    report = Report()
    _run_passes(plan, report)
    return report, check_references(plan, report)


def _run_passes(plan: Plan, report: Report) -> None:
    for check in _PASSES:
        check(plan, report)
    within = report.within
    for step in plan.declared:
        if isinstance(step.body, Plan):
            report.within = (*within, step.id)
            _run_passes(step.body, report)
    report.within = within


def _check_document(plan: Plan, report: Report) -> None:
    if (found := plan.document["schema_version"]) != SCHEMA_VERSION:
        message = f"schema_version {found} is not supported; write {SCHEMA_VERSION}"
        report.error("unsupported_schema_version", message, found=found, supported=SCHEMA_VERSION)
    if plan.concurrency == 0:
        message = "the document's `concurrency` must be more than 0"
        report.error("non_positive_concurrency", message, found=0)


def _check_ids(plan: Plan, report: Report) -> None:
    seen = set()
    for step in plan.declared:
        if step.id in seen:
            report.error("duplicate_node_id", "an earlier node has the same id", node=step.id)
        seen.add(step.id)


def _each_node(check: Callable[[Step, Report], None]) -> Callable[[Plan, Report], None]:
    def check_all(plan: Plan, report: Report) -> None:
        for step in plan.declared:
            check(step, report)

    return check_all


_PASSES = (
    _check_document,
    _check_ids,
    check_edges.check_dangling,
    _each_node(check_nodes.check_fields),
    _each_node(check_nodes.check_name),
    _each_node(check_nodes.check_branch),
    _each_node(check_nodes.check_fold),
    _each_node(check_nodes.check_fold_paths),
    check_edges.check_cycle,
    check_edges.check_edge_types,
    _each_node(check_nodes.check_schemas),
    _each_node(check_nodes.check_body),
    check_edges.check_labels,
    check_edges.check_body_edges,
    check_merges,
    check_case_paths,
    _each_node(check_ungated_tools),
)
