"""A tool node: one call. A refused approval is the outcome `rejected`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..context import RunCtx
from ..graph import REJECTED, Step
from ..values import Json
from .routing import Visit

if TYPE_CHECKING:
    from .walk import Walk


async def run(ctx: RunCtx, walk: Walk, step: Step, value: Json) -> Visit:
    tool, schema = walk.tools[step.spec["tool"]], step.spec.get("output_schema")
    result = await ctx.tool_call(tool, value, output_schema=schema)
    if (failure := result.failure) is not None and failure.kind == "rejected":
        return Visit({"approved": False, **failure.to_dict()}, REJECTED, failure)
    return Visit(result.output)
