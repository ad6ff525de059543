"""The tool calls of one model turn: the order in which they may run, and their results."""

from collections.abc import Mapping

from ..context import CallFailed, Result, RunCtx
from ..log import Failure
from ..specs import ANSWER_TOOL, Tool
from ..values import Json, as_text
from .content import as_blocks, result_content, tool_result
from .failures import FailureTracker
from .inputs import unwrap_input

_READS_AT_ONCE = 16

NOT_ALONE = (
    f"`{ANSWER_TOOL}` was called alongside other tools; it ends the turn, so call it alone once"
    " the tool work it depends on has come back."
)
_EDITED = "The person who approved this call changed these arguments first: {}. Its result:"


class AgentStopped(CallFailed):
    """The model stopped without an answer: it refused, or its reply was cut off."""

    code = "agent_stopped"


class Turn:
    """Runs the tool calls of one model reply, and turns their results into the next message."""

    def __init__(self, calls: list[Json], tools: Mapping[str, Tool], structured: bool) -> None:
        self.calls = calls
        self.results: dict[int, Result] = {}
        self.places: dict[int, tuple[str, int]] = {}  # Lane and last seq before each call.
        self._tools = tools
        self._structured = structured

    async def run(self, ctx: RunCtx) -> None:
        wanted = [index for index, call in enumerate(self.calls) if self._mistake(call) is None]
        if len(wanted) == 1:
            await self._call(ctx, wanted[0])
        elif wanted:
            tools = [self._tools[self.calls[index]["name"]] for index in wanted]
            # If a call needs approval, lanes run one at a time, so that writes never overlap.
            at_once = 1 if any(tool.asks_approval for tool in tools) else _READS_AT_ONCE
            await ctx.map(self._call, wanted, concurrency=at_once, after=_order(tools))

    def blocks(self, tracker: FailureTracker) -> list[Json]:
        """One result for each call, in order."""
        blocks = []
        for index, call in enumerate(self.calls):
            if mistake := self._mistake(call):
                blocks.append(tool_result(call, mistake, is_error=True))
                continue
            result = self.results[index]
            if result.failure is None:
                tracker.success()
                content = result_content(result.output)
            else:
                content = tracker.failure(call["name"], result.failure.message)
            if edits := result.edits:
                content = _after_note(_EDITED.format(as_text(edits)), content)
            blocks.append(tool_result(call, content, is_error=result.failure is not None))
        return blocks

    async def _call(self, ctx: RunCtx, index: int) -> None:
        call = self.calls[index]
        tool = self._tools[call["name"]]
        input = unwrap_input(call.get("input"), tool.input_schema)
        self.places[index] = ctx.place
        try:
            result = await ctx.tool_call(tool, input, exact=True)
        except AgentStopped as error:  # A sub-agent that gives up is a result like any other.
            result = Result(error=error)
        _ = result.failure  # The model is told of it, once the whole turn is over.
        self.results[index] = result

    def _mistake(self, call: Json) -> str | None:
        name = call.get("name")
        if problem := call.get("invalid_arguments"):
            return f"The call was not made, because its arguments were not valid JSON: {problem}"
        if name == ANSWER_TOOL and self._structured:
            return NOT_ALONE
        return None if isinstance(name, str) and name in self._tools else f"unknown tool `{name}`"


def unfinished(message: str, edits: Json = None) -> Result:
    return Result(error=CallFailed(Failure("handler", message)), edits=edits)


def _after_note(note: str, content: Json) -> Json:
    return f"{note}\n{content}" if isinstance(content, str) else as_blocks(note) + content


def _order(tools: list[Tool]) -> list[list[int]]:
    """For each call, the earlier ones that it waits for.

    Reads go together, and so do sub-agents. Anything else keeps its place, except that a call
    which may need approval does not wait for an earlier approval: a turn asks for them all at once.
    """
    order: list[list[int]] = []
    first_gate = next((i for i, tool in enumerate(tools) if tool.asks_approval), len(tools))
    groups = ["agent" if tool.agent else tool.effect for tool in tools]
    for index, tool in enumerate(tools):
        if tool.asks_approval:
            order.append(list(range(first_gate)))
        else:
            group = groups[index] if groups[index] in ("read", "agent") else None
            order.append([i for i in range(index) if groups[i] != group])
    return order
