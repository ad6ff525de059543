"""A branch: the first expression that holds chooses the case, and failing that, the agent."""

from __future__ import annotations

from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

from ..context import RunCtx
from ..graph import (
    MISSING,
    Checks,
    Path,
    Step,
    UnclearTest,
    parse_expression,
    parse_reference,
    prefix_advice,
    quote,
)
from ..loop import Dialogue
from ..values import Json, as_text, brief_json
from .errors import BranchDecisionUnmatched, NoBranchCaseMatched, UnclearCondition
from .routing import Segments, Visit, verdict_paths

if TYPE_CHECKING:
    from .walk import Walk

# These texts feed request hashes, so they never change.
_QUESTION = "{}\n\nChoose one case for the above. Reply with only its name, exactly as listed:\n{}"
_AGAIN = "That is not the name of a case. Reply with only one of these names:\n{}"


class Routing(NamedTuple):
    """What a branch works out before it is entered, including its case if a test picks one."""

    incoming: Json
    subject: Json
    case: str | None
    checked: bool


def prepare(ctx: RunCtx, walk: Walk, step: Step, value: Json) -> Routing:
    subject, checked = walk.bindings.subject(step, value), not ctx.before_upgrade
    case = _first_case(walk, step, subject, checked)
    if checked and (refusal := routed_refusal(walk, step)):
        _check_refusal_counts(walk, step, subject, case, *refusal)
    subject = None if subject is MISSING else subject
    if case is None and "agent_hash" not in step.spec:
        problem = f"no case holds for {brief_json(subject)}; a last case of `true` takes the rest"
        raise NoBranchCaseMatched(step.id, walk.scope, problem)
    return Routing(value, subject, case, checked)


async def run(ctx: RunCtx, walk: Walk, step: Step, routing: Routing) -> Visit:
    if not routing.checked and not ctx.before_upgrade:  # It was entered then, but is decided now.
        routing = prepare(ctx, walk, step, routing.incoming)
    case = await _ask(ctx, walk, step, routing.subject) if routing.case is None else routing.case
    await ctx.branch_taken(step.id, case, walk.scope)
    return Visit(routing.incoming, case)


def routed_refusal(walk: Walk, step: Step) -> tuple[str, set[Segments]] | None:
    """The node whose refusal this branch is to route, and the paths by which its cases read it."""
    for edge in step.inbound:
        source = walk.visits[edge.source]
        if edge.label is None and (paths := verdict_paths(step, edge.source, source, True)):
            return edge.source, paths
    return None


def _first_case(walk: Walk, step: Step, subject: Json, checked: bool) -> str | None:
    selected = parse_reference(step.spec["on"]).segments if "on" in step.spec else ()
    steps = walk.bindings.steps
    reviewed = {edge.label for edge in step.outbound if steps[edge.target].kind == "gate"}
    for case in step.spec["cases"]:
        name, text = case["name"], case["when"].get("value")
        checks = (Checks.REVIEW if name in reviewed else Checks.VALUES) if checked else Checks.NONE
        try:
            if text and checked:
                _check_prefixes(walk, text, subject, selected)
            if text and parse_expression(text).holds(
                subject, selected[-1] if selected else None, checks
            ):
                return str(name)
        except UnclearTest as error:
            problem = f"case {quote(name)} {error}. {_way_on(walk, step)}"
            raise UnclearCondition(step.id, walk.scope, problem) from None
    return None


def _check_prefixes(walk: Walk, text: str, subject: Json, selected: Segments) -> None:
    """Raise if a test starts with a node's id, as in `lookup.amount`. Only references may."""
    for path in parse_expression(text).paths:
        if not path.may_name_node:
            continue
        first = Path(path.segments[:1])
        is_own = not isinstance(subject, dict) and first.segments == selected[-1:]
        if is_own or first.read(subject) is not MISSING:
            continue
        if walk.bindings.find(path) is not MISSING:
            advice = prefix_advice(path, walk.bindings.find(first) is subject)
            raise UnclearTest(f"cannot test {quote(str(path))}: {advice}")


def _way_on(walk: Walk, step: Step) -> str:
    """Advice on how to go on. A run cannot change its graph or values, so it takes a new run."""
    while walk.around is not None:
        walk, step = walk.around
    on = parse_reference(step.spec.get("on", "$"))
    source = None if on.rooted else walk.plan.steps.get(str(on.segments[0]))
    source = source or step
    while source.kind in ("branch", "delay"):
        ran = [e.source for e in source.inbound if walk.visits[e.source].value is not MISSING]
        if not ran:
            return "Correct the input or the test, and `start` a new run"
        source = walk.plan.steps[ran[0]]
    where = f" at {quote(source.id)}" if walk.scope is None else ""
    return f"Correct the value and `fork` the run{where}, or correct the test and `start` a new run"


def _check_refusal_counts(
    walk: Walk, step: Step, subject: Json, taken: str | None, source: str, paths: set[Segments]
) -> None:
    """Raise if the cases send this no where they would have sent a yes."""
    key = next((path[0] for path in paths if path), None)
    if subject is False:
        approved: Json = True
    elif isinstance(subject, dict) and subject.get(key) is False:
        approved = {**subject, key: True}
    else:
        return  # A no in a schema's own words has no opposite to try.
    if taken != _first_case(walk, step, approved, checked=False):
        return
    cases = step.spec["cases"]
    tests = {c["name"]: parse_expression(c["when"]["value"]) for c in cases if "value" in c["when"]}
    if taken is not None and tests[taken].paths:
        # `!approved || ...` is there for a refusal.
        meant = tests[taken].given(paths, False) and not tests[taken].given(paths, True)
    else:
        # After `approved && ...`, so is the catch-all.
        earlier = [tests[name] for name in takewhile(lambda name: name != taken, tests)]
        meant = any(
            test.given(paths, False) is False and test.given(paths, True) is not False
            for test in earlier
        )
    if meant:
        return
    where = "no case holds" if taken is None else f"case {quote(taken)} is taken"
    problem = (
        f"{quote(source)} was refused, but {where} just as if it had been approved; start with a"
        f" case for the refusal, such as `{key or '$'} == false`"
    )
    raise UnclearCondition(step.id, walk.scope, problem)


async def _ask(ctx: RunCtx, walk: Walk, step: Step, subject: Json) -> str:
    # A case whose expression was false is not the model's to overrule, unless all are like that.
    cases = step.spec["cases"]
    open_cases = [case for case in cases if case["when"]["kind"] == "model_decision"] or cases
    names = [case["name"] for case in open_cases]
    listed = "\n".join(names)
    dialogue = Dialogue(walk.agents[step.spec["agent_hash"]], output_schema=None)
    for question in (_QUESTION.format(as_text(subject), listed), _AGAIN.format(listed)):
        reply: str = (await dialogue.ask(ctx, question)).strip()
        if reply in names:
            return reply
    problem = (
        f"asked twice, the agent said {brief_json(reply)}, not one of {brief_json(names, 200)}"
    )
    raise BranchDecisionUnmatched(step.id, walk.scope, problem)
