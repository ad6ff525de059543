"""A gate: a question about the incoming value, whose answer replaces it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..context import Expired, RunCtx
from ..graph import EXPIRED, REJECTED, Step
from ..values import Json
from .routing import Visit

if TYPE_CHECKING:
    from .walk import Walk


async def run(ctx: RunCtx, walk: Walk, step: Step, value: Json) -> Visit:
    reason = step.spec.get("prompt", f"approval required at gate `{step.id}`")
    schema, timeout = step.spec["approval_schema"], step.spec.get("timeout_seconds")
    try:
        answer = await ctx.ask(reason, schema, value=value, timeout=timeout, node=step.id)
    except Expired:
        return Visit({"expired": True, "value": value}, EXPIRED)
    verdict = answer.get("approved") if isinstance(answer, dict) else answer
    return Visit(answer, REJECTED if verdict is False else None)
