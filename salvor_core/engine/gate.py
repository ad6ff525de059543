"""A gate: a question about the incoming value, whose answer replaces it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..context import Expired, RunCtx
from ..graph import EXPIRED, REJECTED, Step, plain_no
from ..values import Json
from .answers import Answer
from .routing import Refusal, Visit

if TYPE_CHECKING:
    from .walk import Walk


async def run(ctx: RunCtx, walk: Walk, step: Step, value: Json) -> Visit:
    """Ask, and route on the answer. Checks that use tools' code are recorded, for replays."""
    try:
        answer = await _ask(ctx, walk, step, value)
    except Expired:
        return Visit.refused(Refusal(EXPIRED, {"expired": True, "value": value}))
    given, old = answer.answer, ctx.before_upgrade
    no = plain_no(given) if old else answer.no
    if no is not None:
        visit = Visit.refused(Refusal(REJECTED, given, not no.plain, no.path))
        if not no.certain and not await ctx.objection("refusal", answer.why_refused):
            visit.exit = None  # The graph acts on it, though for a fold or map it is still a no.
        return visit
    visit = Visit(given)
    if answer.is_yes:
        visit.approved = True
    elif await ctx.objection("refusal", answer.why_refused):
        return Visit.refused(Refusal(REJECTED, given, True, next(iter(answer.negatives), None)))
    else:
        visit.data = given
        if answer.is_sole_negative and not old:
            visit.verdict = answer.negatives[0]
    return visit


async def _ask(ctx: RunCtx, walk: Walk, step: Step, value: Json) -> Answer:
    """Ask until the answer is one that the graph can act on as it was meant."""
    question = prompt = step.spec.get("prompt", f"approval required at gate `{step.id}`")
    schema, timeout = step.spec["approval_schema"], step.spec.get("timeout_seconds")
    while True:
        given = await ctx.ask(question, schema, value=value, timeout=timeout, node=step.id)
        answer = Answer(walk, step, value, given)
        if (problem := await ctx.objection("answer", answer.problem)) is None:
            return answer
        question = f"{prompt} (The last answer was refused: {problem})"
