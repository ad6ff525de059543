"""A branch: the first expression that holds chooses the case, and failing that, the agent."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ..context import RunCtx
from ..graph import MISSING, Step, parse_expression, parse_reference
from ..loop import Dialogue
from ..values import Json, as_text, brief_json
from .errors import BranchDecisionUnmatched, NoBranchCaseMatched
from .routing import Visit

if TYPE_CHECKING:
    from .walk import Walk

# These texts feed request hashes, so they never change.
_QUESTION = "{}\n\nChoose one case for the above. Reply with only its name, exactly as listed:\n{}"
_AGAIN = "That is not the name of a case. Reply with only one of these names:\n{}"


class Routing(NamedTuple):
    incoming: Json
    subject: Json
    case: str | None


def prepare(walk: Walk, step: Step, value: Json) -> Routing:
    subject = walk.bindings.subject(step, value)
    selected = parse_reference(step.spec["on"]).segments if "on" in step.spec else ()
    for case in step.spec["cases"]:
        text = case["when"].get("value")
        if text and parse_expression(text).holds(subject, selected[-1] if selected else None):
            return Routing(value, subject, case["name"])
    subject = None if subject is MISSING else subject
    if "agent_hash" not in step.spec:
        problem = f"no case holds for {brief_json(subject)}; a last case of `true` takes the rest"
        raise NoBranchCaseMatched(step.id, walk.scope, problem)
    return Routing(value, subject, None)


async def run(ctx: RunCtx, walk: Walk, step: Step, routing: Routing) -> Visit:
    case = await _ask(ctx, walk, step, routing.subject) if routing.case is None else routing.case
    await ctx.branch_taken(step.id, case, walk.scope)
    return Visit(routing.incoming, case)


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
