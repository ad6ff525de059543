"""Validation passes that look at one node at a time."""

import re
from contextlib import suppress

from ..values import schema_problem
from .expressions import parse_expression
from .findings import Report, quote
from .paths import ExpressionError, Path, parse_reference
from .plan import Step
from .schema_paths import follow

MAX_NAME_LENGTH = 64

_AGENT_HASH = re.compile("sha256:[0-9a-f]{64}")
_POSITIVE = {
    "concurrency": "non_positive_concurrency",
    "max_iterations": "non_positive_max_iterations",
    "seconds": "non_positive_delay",
    "timeout_seconds": "non_positive_timeout",
}
_SCHEMAS = ("input_schema", "output_schema", "approval_schema", "accumulator_schema")


def check_fields(step: Step, report: Report) -> None:
    spec = step.spec
    if step.kind == "agent":
        _check_agent_hash(step, report)
    for field in _POSITIVE.keys() & spec.keys():
        if spec[field] <= 0:
            message = f"`{field}` must be more than 0"
            report.error(_POSITIVE[field], message, node=step.id, found=spec[field])
    if step.kind == "gate" and not isinstance(spec.get("approval_schema"), dict):
        message = "`approval_schema` must be an object; `{}` accepts any answer"
        report.error("approval_schema_not_object", message, node=step.id)


def check_name(step: Step, report: Report) -> None:
    if (name := step.spec.get("name")) is None:
        return
    if not name.strip():
        report.error("blank_node_name", "`name` is blank", node=step.id)
    elif len(name) > MAX_NAME_LENGTH:
        message = f"`name` has {len(name)} characters; the limit is {MAX_NAME_LENGTH}"
        report.error(
            "node_name_too_long", message, node=step.id, len=len(name), max=MAX_NAME_LENGTH
        )


def check_branch(step: Step, report: Report) -> None:
    if step.kind != "branch":
        return
    _check_agent_hash(step, report)
    if not step.spec["cases"]:
        report.error("branch_without_cases", "a branch needs at least one case", node=step.id)
    seen = set()
    for case in step.spec["cases"]:
        name, expression = case["name"], case["when"].get("value")
        place = {"node": step.id, "case": name}
        if name in seen:
            report.error("duplicate_case", f"two cases are named {quote(name)}", **place)
        seen.add(name)
        if expression is not None:
            try:
                parse_expression(expression)
            except ExpressionError as error:
                message = f"case {quote(name)} does not parse: {error}"
                report.error("invalid_branch_expression", message, **place, error=str(error))
        elif "agent_hash" not in step.spec and "agent" not in step.spec:
            message = f"case {quote(name)} is a model's decision, but the branch has no agent"
            report.error("model_decision_without_agent", message, **place)


def check_fold(step: Step, report: Report) -> None:
    if step.kind != "fold":
        return
    try:
        parse_expression(step.spec["stop_when"])
    except ExpressionError as error:
        message = f"`stop_when` does not parse: {error}"
        report.error("invalid_fold_stop_expression", message, node=step.id, error=str(error))
    if (reference := step.spec["join"].get("value")) is not None:
        try:
            parse_reference(reference)
        except ExpressionError as error:
            report.error(
                "invalid_fold_join_reference",
                f"`best_by` is not a reference: {error}",
                node=step.id,
                reference=reference,
                error=str(error),
            )


def check_fold_paths(step: Step, report: Report) -> None:
    if step.kind != "fold" or not isinstance(body := step.body, Step):
        return

    def check(path: Path, code: str, key: str, text: str) -> None:
        if follow(body.spec.get("output_schema"), path.segments) in ("unlisted", "forbidden"):
            message = f"{quote(text)} is not in the output_schema of its body {quote(body.id)}"
            report.error(code, message, node=step.id, **{key: text}, body=body.id)

    # What does not parse has been reported by the pass before.
    with suppress(ExpressionError):
        for path in parse_expression(step.spec["stop_when"]).paths:
            check(path, "fold_stop_path_not_in_body_schema", "path", str(path))
    with suppress(ExpressionError):
        if (text := step.spec["join"].get("value")) is not None:
            check(
                parse_reference(text), "fold_join_reference_not_in_body_schema", "reference", text
            )


def check_schemas(step: Step, report: Report) -> None:
    for field in _SCHEMAS:
        if (schema := step.spec.get(field)) is None:
            continue
        reported = field == "approval_schema" and not isinstance(schema, dict)
        if not reported and (problem := schema_problem(schema)):
            message = f"`{field}` is not valid JSON Schema: {problem}"
            report.error("invalid_schema", message, node=step.id, field=field, error=problem)


def check_body(step: Step, report: Report) -> None:
    if isinstance(body := step.body, Step) and body.kind not in ("agent", "tool"):
        message = f"its body {quote(body.id)} is a {body.kind} node, which needs a subgraph body"
        report.error(f"unsupported_{step.kind}_body", message, node=step.id, body=body.id)
    if "max_failures" in step.spec and step.spec.get("on_error") != "collect":
        message = '`max_failures` has no effect without "on_error": "collect"'
        report.error("max_failures_without_collect", message, node=step.id)


def _check_agent_hash(step: Step, report: Report) -> None:
    digest = step.spec.get("agent_hash")
    if digest is not None and not _AGENT_HASH.fullmatch(digest):
        message = (
            f"{quote(digest)} is not `sha256:` and 64 hex digits; an agent's name goes in `agent`"
        )
        report.error("malformed_agent_hash", message, node=step.id, hash=digest)
