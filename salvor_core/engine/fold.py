"""A fold: the body runs on its own output until `stop_when` holds, and the passes are joined.

A pass is refused if any approval in it was refused or expired, whatever ran after that. Once a pass
has been refused, the fold goes on only with one that was approved, or that `stop_when` accepted
with no refusal. If it ends with no such pass, the latest refusal is its outcome.

An answer that is neither a yes nor a no, such as "rework", is for `stop_when` to judge. If that
does not accept the pass, and a write follows the fold, the pass is refused too.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from ..context import RunCtx
from ..graph import (
    MISSING,
    REJECTED,
    Checks,
    Path,
    Step,
    UnclearTest,
    compare,
    mismatch,
    parse_expression,
    parse_reference,
    plain_no,
    prefix_advice,
    quote,
)
from ..specs import structured_part
from ..values import Json, brief_json, same_json
from .downstream import Downstream
from .ending import Ending
from .errors import FoldBoundExceeded, FoldNoComparableCandidate, UnclearCondition
from .routing import Refusal, Segments, Visit
from .snapshots import dump_visit, load_refusal, load_visit

if TYPE_CHECKING:
    from .walk import Walk

Passes: TypeAlias = dict[int, Ending]  # By number, in order.


async def run(ctx: RunCtx, walk: Walk, step: Step, value: Json) -> Visit:
    stop_when, bound = step.spec["stop_when"], step.spec["max_iterations"]
    passes: Passes = {}
    refusal: Refusal | None = None
    value, loop = structured_part(value), ctx.loop("fold")
    if (saved := loop.saved) is not None:
        passes = {index: load_visit(each) for index, each in saved["passes"]}
        refusal = saved["refusal"] and load_refusal(saved["refusal"])
        value = passes[max(passes)].value
    for index in range(max(passes, default=-1) + 1, bound):
        if loop.due(len(passes)) and passes:
            passes = _still_of_use(step, passes)
            dumped = [[number, dump_visit(each)] for number, each in passes.items()]
            loop.save(partial(dict, passes=dumped, refusal=refusal and list(refusal)))
        await ctx.fold_iteration_started(step.id, index, walk.scope)
        ending = await walk.run_body(ctx, step, index, value)
        await ctx.fold_iteration_joined(step.id, index, walk.scope)
        value = ending.value = structured_part(ending.value)
        if ending.exit is not None and not _tries_again(step, ending):
            return ending
        walk.enforce(step, "accumulator_schema", value)
        passes[index] = ending
        refusal = ending.refusal or refusal
        if _stops(ctx, walk, step, ending):
            if ending.refusal is None or (ending.appealed and ending.exit is None):
                ending.refusal, ending.approved = None, ending.approved or refusal is not None
            earlier = [*passes.values()][:-1]
            if ending.refusal is None and _ranks_drafts(step, earlier):
                refusal = await _refuse_data(ctx, walk, step, earlier) or refusal
                ending.approved |= refusal is not None
            ending.data = MISSING
            reason = f"stop_when held after pass {index}: `{stop_when}`"
            break
    else:
        refusal = await _refuse_data(ctx, walk, step, [*passes.values()]) or refusal
        if step.spec.get("on_bound") == "fail":
            problem = f"{quote(stop_when)} did not hold within max_iterations, which is {bound}"
            error = FoldBoundExceeded(step.id, walk.scope, problem)
            error.refusal = None if _may_go_on(passes[bound - 1], refusal) else refusal
            raise error
        reason = (
            f"joined at the max_iterations bound of {bound}; stop_when never held: `{stop_when}`"
        )
    winner = max(passes)
    if step.spec["join"]["kind"] == "best_by":
        old = ctx.before_upgrade
        if rivals := [i for i, each in passes.items() if old or _may_go_on(each, refusal)]:
            winner = _best(walk, step, passes, rivals, checked=not old)
    await ctx.fold_converged(step.id, winner, reason, walk.scope)
    return _join(ctx, step, [*passes.values()], passes[winner], refusal)


def _still_of_use(step: Step, passes: Passes) -> Passes:
    """The passes that the join may yet look at, so that a long fold's state stays small."""
    join, last = step.spec["join"], max(passes)
    if join["kind"] == "last":
        undecided = [
            i for i, each in passes.items() if each.data is not MISSING and not each.refusal
        ]
        return {index: passes[index] for index in (*undecided[-1:], last)}
    if join["kind"] == "all":
        return passes
    scores = {i: parse_reference(join["value"]).read(each.value) for i, each in passes.items()}
    if not all(type(score) in (int, float) for score in scores.values()):
        return passes
    # Passes that nobody was asked about are all rivals or none is, so only their best can win.
    plain = [i for i, p in passes.items() if not (p.approved or p.refusal) and p.data is MISSING]
    beaten = {*plain} - {last, max(plain, key=scores.__getitem__, default=last)}
    return {index: each for index, each in passes.items() if index not in beaten}


async def _refuse_data(ctx: RunCtx, walk: Walk, step: Step, passes: list[Ending]) -> Refusal | None:
    """Refuse those of these passes that were answered with data, and return the last refusal."""
    undecided = [each for each in passes if each.data is not MISSING and each.refusal is None]
    tested = parse_expression(step.spec["stop_when"]).paths

    def why() -> str | None:
        guards = Downstream(walk, step, ()).guards
        return "a pass was answered with no yes, and stop_when did not hold" if guards else None

    # A `stop_when` that tests nothing only counts the passes.
    if not undecided or not tested or not await ctx.objection("refusal", why):
        return None
    for each in undecided:
        verdict = next((p.segments for p in tested if p.read(each.value) is not MISSING), None)
        each.refusal = Refusal(REJECTED, each.value, worded=True, verdict=verdict)
    return undecided[-1].refusal


def _ranks_drafts(step: Step, passes: list[Ending]) -> bool:
    """Whether `best_by` ranks what people were shown, and not what they answered, such as bids."""
    join = step.spec["join"]
    return join["kind"] == "best_by" and all(
        parse_reference(join["value"]).read(each.data) is MISSING for each in passes
    )


def _tries_again(step: Step, ending: Ending) -> bool:
    """Whether a refusal means another pass, as it does in a fold that runs until approved."""
    if ending.exit != REJECTED:
        return False
    paths = parse_expression(step.spec["stop_when"]).paths
    worded = ending.refusal is not None and ending.refusal.worded
    return worded or any(path.segments[-1:] == ("approved",) for path in paths)


def _stops(ctx: RunCtx, walk: Walk, step: Step, ending: Ending) -> bool:
    # A refused pass often has the answer for its value, which `stop_when` was not written for.
    checks = Checks.NONE if ctx.before_upgrade or ending.refusal else Checks.TYPES
    test = parse_expression(step.spec["stop_when"])
    try:
        for path in test.paths if checks else ():
            if _names_body_node(step, path, ending.value):
                raise UnclearTest(f"cannot test {quote(str(path))}: {prefix_advice(path, True)}")
        return test.holds(ending.value, None, checks)
    except UnclearTest as error:
        raise UnclearCondition(step.id, walk.scope, f"stop_when {error}") from None


def _names_body_node(step: Step, path: Path, value: Json) -> bool:
    """Whether this is `review.approved` on the output of `review`, which would never hold."""
    return (
        path.may_name_node
        and Path(path.segments[:1]).read(value) is MISSING
        and path.read(value, 1) is not MISSING
        and any(inner.id == path.segments[0] for inner in step.with_body())
    )


def _may_go_on(ending: Ending, latest: Refusal | None) -> bool:
    return latest is None or (ending.approved and ending.refusal is None)


def _join(
    ctx: RunCtx, step: Step, passes: list[Ending], winner: Ending, latest: Refusal | None
) -> Visit:
    visit = Visit(winner.value, winner.exit)
    if step.spec["join"]["kind"] == "all":
        visit.value = [each.value if ctx.before_upgrade else each.reported for each in passes]
    if _may_go_on(winner, latest):
        visit.approved, visit.data = winner.approved, winner.data
        return visit
    refusal = winner.refusal or latest
    assert refusal is not None
    is_shown = winner.value == refusal.value or _verdict_in(winner.value, refusal) is not None
    visit.refusal = refusal._replace(value=visit.value) if is_shown else refusal
    if not ctx.before_upgrade and (winner.exit is None or refusal.worded):
        visit.exit, visit.verdict = refusal.outcome, _verdict_in(visit.value, refusal)
    return visit


def _verdict_in(value: Json, refusal: Refusal) -> Segments | None:
    """Where the fold's value shows the refusal, for a branch to test."""
    if no := plain_no(value):
        return no.path
    if refusal.verdict is None:
        return None
    found, said = map(Path(refusal.verdict).read, (value, refusal.value))
    return refusal.verdict if found is not MISSING and same_json(found, said) else None


def _best(walk: Walk, step: Step, passes: Passes, rivals: Sequence[int], checked: bool) -> int:
    reference = step.spec["join"]["value"]
    path, winner, best = parse_reference(reference), None, None
    for index in rivals:
        score = path.read(passes[index].value)
        if type(score) not in (int, float, str):
            continue
        if checked and winner is not None and (problem := mismatch(score, ">", best)):
            problem = (
                f"best_by cannot compare {quote(reference)}, which is {brief_json(best)} in pass"
                f" {winner} and {brief_json(score)} in pass {index}: {problem}"
            )
            raise UnclearCondition(step.id, walk.scope, problem)
        if winner is None or compare(score, ">", best):
            winner, best = index, score
    if winner is None and len(rivals) == 1 and max(passes):
        return rivals[0]  # The only pass that was approved needs no score.
    if winner is None:
        problem = f"no pass has a number or text at {quote(reference)} for best_by to compare"
        raise FoldNoComparableCandidate(step.id, walk.scope, problem)
    return winner
