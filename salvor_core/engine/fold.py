"""A fold: the body runs on its own output until `stop_when` holds, and the passes are joined."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..context import RunCtx
from ..graph import REJECTED, Step, compare, parse_expression, parse_reference, quote
from ..specs import structured_part
from ..values import Json
from .errors import FoldBoundExceeded, FoldNoComparableCandidate
from .routing import Visit

if TYPE_CHECKING:
    from .walk import Walk


async def run(ctx: RunCtx, walk: Walk, step: Step, value: Json) -> Visit:
    stop_when, bound = step.spec["stop_when"], step.spec["max_iterations"]
    stop = parse_expression(stop_when)
    # A fold that runs until it is approved takes a refusal as a reason for another pass.
    awaits_approval = any(path.segments[-1:] == ("approved",) for path in stop.paths)
    passes: list[Visit] = []
    value = structured_part(value)
    for index in range(bound):
        await ctx.fold_iteration_started(step.id, index, walk.scope)
        visit = await walk.run_body(ctx, step, index, value)
        await ctx.fold_iteration_joined(step.id, index, walk.scope)
        value = visit.value = structured_part(visit.value)
        if visit.exit is not None and not (visit.exit == REJECTED and awaits_approval):
            return visit
        walk.enforce(step, "accumulator_schema", value)
        passes.append(visit)
        if stop.holds(value):
            reason = f"stop_when held after pass {index}: `{stop_when}`"
            break
    else:
        if step.spec.get("on_bound") == "fail":
            problem = f"{quote(stop_when)} did not hold within max_iterations, which is {bound}"
            raise FoldBoundExceeded(step.id, walk.scope, problem)
        reason = (
            f"joined at the max_iterations bound of {bound}; stop_when never held: `{stop_when}`"
        )
    join = step.spec["join"]
    winner = _best(walk, step, passes) if join["kind"] == "best_by" else len(passes) - 1
    await ctx.fold_converged(step.id, winner, reason, walk.scope)
    if join["kind"] == "all":
        return Visit([visit.value for visit in passes], passes[winner].exit)
    return passes[winner]


def _best(walk: Walk, step: Step, passes: list[Visit]) -> int:
    reference = step.spec["join"]["value"]
    path, winner, best = parse_reference(reference), None, None
    for index, visit in enumerate(passes):
        score = path.read(visit.value)
        if type(score) in (int, float, str) and (winner is None or compare(score, ">", best)):
            winner, best = index, score
    if winner is None:
        problem = f"no pass has a number or text at {quote(reference)} for best_by to compare"
        raise FoldNoComparableCandidate(step.id, walk.scope, problem)
    return winner
