"""A gate: a question about the incoming value, whose answer replaces it."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from ..context import Expired, RunCtx
from ..graph import EXPIRED, REJECTED, Step, find_no, is_yes, plain_no
from ..values import Json
from .readers import ignored_edit, is_referenced
from .routing import Refusal, Visit

if TYPE_CHECKING:
    from .walk import Walk


async def run(ctx: RunCtx, walk: Walk, step: Step, value: Json) -> Visit:
    try:
        answer = await _ask(ctx, walk, step, value)
    except Expired:
        return Visit.refused(Refusal(EXPIRED, {"expired": True, "value": value}))
    no = plain_no(answer) if ctx.before_upgrade else find_no(answer)
    if no is None:
        visit = Visit(answer)
        visit.approved = is_yes(answer)
        return visit
    visit = Visit.refused(Refusal(REJECTED, answer, worded=not no.plain))
    visit.verdict = no.path
    if not no.certain and not step.has_edge(REJECTED) and is_referenced(walk, step, no.path):
        visit.exit = None  # The document takes it as data, like the "no" to "Gift wrap?".
    return visit


async def _ask(ctx: RunCtx, walk: Walk, step: Step, value: Json) -> Json:
    """Ask until the answer holds no edit that the graph would ignore."""
    question = prompt = step.spec.get("prompt", f"approval required at gate `{step.id}`")
    schema, timeout = step.spec["approval_schema"], step.spec.get("timeout_seconds")
    while True:
        answer = await ctx.ask(question, schema, value=value, timeout=timeout, node=step.id)
        if not isinstance(answer, dict) or len(answer) < 2 or find_no(answer) or not is_yes(answer):
            return answer
        problem = await ctx.objection("answer", partial(ignored_edit, walk, step, value, answer))
        if problem is None:
            return answer
        question = f"{prompt} (The last answer was refused: {problem})"
