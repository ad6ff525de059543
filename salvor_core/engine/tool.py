"""A tool node: one call. A refused approval is the outcome `rejected`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..context import RunCtx
from ..graph import REJECTED, Plan, Step, quote
from ..specs import Tool
from ..values import InvalidValue, Json
from .routing import Refusal, Visit

if TYPE_CHECKING:
    from .walk import Walk


async def run(ctx: RunCtx, walk: Walk, step: Step, value: Json) -> Visit:
    tool, schema = walk.tools[step.spec["tool"]], step.spec.get("output_schema")
    result = await ctx.tool_call(tool, value, output_schema=schema, exact="input" in step.spec)
    walk.bindings.calls[step.id] = result.input if result.edits else value
    if (failure := result.failure) is not None and failure.kind == "rejected":
        return Visit.refused(Refusal(REJECTED, {"approved": False, **failure.to_dict()}), failure)
    visit = Visit(result.output)
    if tool.asks_approval:
        visit.approved = True
    return visit


def check_arguments(plan: Plan, tools: Mapping[str, Tool]) -> None:
    """Raise `InvalidValue` if a node's `input` names an argument that its tool does not take.

    The call would be refused too, but only after the nodes before it had made their writes.
    """
    for (tool, names), step in plan.argument_lists.items():
        try:
            if tools[tool].agent is None:
                tools[tool].check_names(dict.fromkeys(names), True)
        except InvalidValue as error:
            raise InvalidValue(f"node {quote(step.id)}: {error}") from None
