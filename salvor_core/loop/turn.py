"""The tool calls of one model turn: the order in which they may run, and their results."""

from collections.abc import Mapping

from ..context import CallFailed, Result, RunCtx, defaults_of
from ..log import Failure
from ..specs import ANSWER_TOOL, FETCH_TOOL, Tool
from ..values import Json, as_text
from .content import as_blocks, result_content, tool_result
from .failures import AgentStopped, FailureTracker
from .fetching import fetch
from .history import History
from .inputs import unwrap_input
from .writes import Write

_READS_AT_ONCE = 16

NOT_ALONE = (
    f"`{ANSWER_TOOL}` was called alongside other tools; it ends the turn, so call it alone once"
    " the tool work it depends on has come back."
)
_EDITED = "The person who approved this call changed these arguments first: {}. Its result:"
_REPEATED = (
    "This call was not run, because the very same call was made earlier in this conversation, in"
    " message {}. Call it again only if it really must happen once more. Its result then:"
)
_HANDED_OFF = "The {} agent has taken this conversation over."
_ONE_HANDOFF = "This call was not made, because a turn hands the conversation over only once."


class Turn:
    """Runs the tool calls of one model reply, and turns their results into the next message."""

    def __init__(
        self, calls: list[Json], tools: Mapping[str, Tool], structured: bool, history: History
    ) -> None:
        self.calls = calls
        self.results: dict[int, Result] = {}
        self.places: dict[int, tuple[str, int]] = {}  # Lane and last seq before each call.
        self.handoff: Tool | None = None
        self._tools, self._structured, self._history = tools, structured, history
        self._repeated: dict[int, Write] = {}
        self._answered: dict[int, Json] = {}  # The results of the calls that need no tool to run.
        for index, call in enumerate(calls):
            if (block := self._answer(index, call)) is not None:
                self._answered[index] = block

    async def run(self, ctx: RunCtx) -> None:
        wanted = [index for index in range(len(self.calls)) if index not in self._answered]
        if len(wanted) == 1:
            await self._call(ctx, wanted[0])
        elif wanted:
            tools = [self._tools[self.calls[index]["name"]] for index in wanted]
            # If a call needs approval, lanes run one at a time, so that writes never overlap.
            at_once = 1 if any(tool.asks_approval for tool in tools) else _READS_AT_ONCE
            await ctx.map(self._call, wanted, concurrency=at_once, after=_order(tools))

    def finish(self, tracker: FailureTracker) -> list[Json]:
        """One result for each call, in order. They must open the history's next message."""
        blocks, writes, message = [], self._history.writes, len(self._history.messages)
        for index, call in enumerate(self.calls):
            if index in self._answered:
                blocks.append(self._answered[index])
                if index in self._repeated:
                    writes.repeat(self._repeated[index], message, index)
                continue
            result = self.results[index]
            if result.failure is None:
                tracker.success()
                content = result_content(result.output)
            else:
                content = tracker.failure(call["name"], result.failure.message)
                content += result.error.writes if isinstance(result.error, AgentStopped) else ""
            if edits := result.edits:
                content = _after_note(_EDITED.format(as_text(edits)), content)
            blocks.append(tool_result(call, content, is_error=result.failure is not None))
            if (tool := self._tools[call["name"]]).effect != "read" and _may_have_acted(result):
                writes.add(Write(tool.name, call.get("input"), edits, blocks[-1], message, index))
        return blocks

    async def _call(self, ctx: RunCtx, index: int) -> None:
        call = self.calls[index]
        tool = self._tools[call["name"]]
        input = unwrap_input(call.get("input"), tool.input_schema)
        self.places[index] = ctx.place
        try:
            result = await ctx.tool_call(tool, input, exact=True)
        except AgentStopped as error:
            if not error.final:
                raise
            result = Result(error=error)  # A sub-agent that refuses is a result like any other.
        _ = result.failure  # The model is told of it, once the whole turn is over.
        self.results[index] = result

    def _answer(self, index: int, call: Json) -> Json | None:
        history = self._history
        if call.get("name") == FETCH_TOOL and history.room and not call.get("invalid_arguments"):
            return tool_result(call, *fetch(history, call.get("input")))
        if mistake := self._mistake(call):
            return tool_result(call, mistake, is_error=True)
        tool = self._tools[call["name"]]
        if tool.hands_off_to is not None:
            if self.handoff is not None:
                return tool_result(call, _ONE_HANDOFF, is_error=True)
            self.handoff = tool
            return tool_result(call, _HANDED_OFF.format(tool.hands_off_to))
        writes = history.writes
        if tool.effect == "read" or not writes.any_forgotten(tool.name):
            return None
        if write := writes.forgotten(tool.name, call.get("input"), defaults_of(tool)):
            history.require_whole()
            self._repeated[index], earlier = write, write.result.get("content", "")
            return tool_result(call, _after_note(_REPEATED.format(write.message - 1), earlier))
        return None

    def _mistake(self, call: Json) -> str | None:
        name = call.get("name")
        if problem := call.get("invalid_arguments"):
            return f"The call was not made, because its arguments were not valid JSON: {problem}"
        if name == ANSWER_TOOL and self._structured:
            return NOT_ALONE
        return None if isinstance(name, str) and name in self._tools else f"unknown tool `{name}`"


def unfinished(message: str, edits: Json = None, *, ran: bool = True) -> Result:
    failure = Failure("unconfirmed" if ran else "handler", message)
    return Result(error=CallFailed(failure), edits=edits)


def _may_have_acted(result: Result) -> bool:
    failure = result.failure
    return failure is None or failure.performed or failure.kind in ("unconfirmed", "stopped")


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
