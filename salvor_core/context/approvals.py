"""A person's approval of one tool call, tied to the tool and its exact arguments."""

from ..log import wait_kind
from ..specs import Tool
from ..values import Json
from .attempts import new_call
from .lane import Lane
from .waits import await_answer, open_wait

APPROVAL_SCHEMA = {
    "type": "object",
    "required": ["approved"],
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
}


async def seek_approval(lane: Lane, tool: Tool, input: Json) -> str | None:
    """`granted`, `refused`, `not_required` if a predicate said so, or None if it never came up."""
    if recorded := await lane.replayed():
        if recorded.kind != "Suspended" or wait_kind(recorded) != "approval":
            return None
    elif not tool.asks_approval or not _is_valid(tool, input):
        return None
    elif not await needs_approval(lane, tool, input):
        return "not_required"
    reason = f"approval required to call `{tool.name}`"
    call = {"input": input, "tool": tool.name}
    wait = await open_wait(lane, "approval", reason, APPROVAL_SCHEMA, value=call)
    answer = await await_answer(lane, wait)
    return "granted" if answer.payload["input"]["approved"] is True else "refused"


def _is_valid(tool: Tool, input: Json) -> bool:
    """Nobody should be asked about a call that is going to be refused for its input."""
    try:
        if tool.agent is None:
            tool.bind(input)
    except Exception:
        return False
    return True


async def needs_approval(lane: Lane, tool: Tool, input: Json) -> bool:
    lane.leave_line()  # The predicate is the user's code, and may be slow.
    await lane.commit()
    try:
        return bool(await tool.needs_approval(input, new_call(lane, None, 1)))
    except Exception:
        return True  # A rule that cannot be evaluated must not let the call through.
