"""The agent loop: ask the model, run the tools that it calls, and repeat until it answers."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from types import EllipsisType
from typing import Any

from ..context import Loop, Reply, Result, RunCtx, defaults_of, typed_problem
from ..log import AnyEvent, CompactLog, Failure
from ..specs import ANSWER_TOOL, Agent, Budgets, Tool, ToolCall
from ..values import (
    InvalidValue,
    Json,
    as_text,
    clone,
    join_violations,
    parse_json,
    sort_keys,
    to_json,
    validate_against_schema,
)
from .asking import FINISHED, Asker
from .content import as_blocks, assistant_message, tool_result, user_content
from .failures import AgentStopped, FailureTracker
from .history import History
from .imported import import_messages
from .inputs import object_schema, unwrap_input
from .notes import writes_made
from .turn import Turn
from .writes import NotInSnapshot

DEFAULT_MAX_STEPS = 100
LOOP = "agent"

# These texts feed request hashes, so they never change.
_ANSWER_DESCRIPTION = (
    "Deliver your final reply by calling this tool; its input is the reply itself, and nothing"
    " else you write is read as the answer."
)
_NO_CALL = (
    "That turn called no tool. Call a tool, or deliver your final reply by calling"
    f" `{ANSWER_TOOL}`."
)
_BAD_ANSWER = (
    f"`{ANSWER_TOOL}` was called with input that does not match its schema: {{}}. Call it again"
    " with input in the declared shape."
)
_BAD_TEXT = (
    f"That reply does not match the schema: {{}}. Deliver your final reply by calling"
    f" `{ANSWER_TOOL}`."
)
_ACCEPTED = "Your answer was delivered."
_UNDELIVERED = "You were stopped before this answer was delivered."
_EMPTY = "That reply was empty. Go on with the task, or give your answer."

_MOST_EMPTY = 3  # Replies in a row, after which the run parks.
_FENCED = re.compile(r"\s*```(?:json)?\s(.*)```\s*", re.DOTALL)
_NO_ANSWER = object()


class Dialogue:
    """One conversation with an agent. `ask` may be called again to go on with it.

    `output_schema` is the agent's own if left out; None asks for plain text. `after` is a history
    to continue, which is left as it is, and `messages` is one from elsewhere. `ready` is awaited
    before the model is asked. Set `follows` if a snapshot is to stand in for `after`.
    """

    def __init__(
        self,
        agent: Agent[Any],
        *,
        output_schema: Json | EllipsisType = ...,
        after: History | None = None,
        follows: bool = False,
        messages: Sequence[Json] = (),
        ready: Callable[[RunCtx], Awaitable[None]] | None = None,
    ) -> None:
        self.history = after.copy() if after else History()
        if messages:
            import_messages(self.history, messages, agent.tools)
        self._first, self._ready, self._wanted = agent, ready, output_schema
        self._follows = follows or after is not None
        self._unsaved = self._follows  # Whether it has a history that its own log lacks.
        self._turn: Turn | None = None  # The tool calls that are under way.
        self._tracker = FailureTracker()
        self._empty = 0
        self._meters: dict[str | None, Any] = {}  # Of the agents that have been handed to.

    async def ask(self, ctx: RunCtx, input: object) -> Json:
        """The answer, as JSON, of the agent or of one that it hands the conversation to."""
        first, history, budgets = self._first, self.history, self._first.budgets
        if budgets == Budgets() and not ctx.limits_steps:
            budgets = replace(budgets, max_steps=DEFAULT_MAX_STEPS)
        old = ctx.before_upgrade
        history.ask(user_content(to_json(sort_keys(input) if old else input)))
        if self._ready is not None:
            await self._ready(ctx)
        with ctx.limit(budgets), ctx.telling_model(history.unconfirmed) as self._unconfirmed:
            async with ctx.batch():
                agent, handed, history.handed = first, history.handed, None
                if handed is not None and handed[0] == first.name:
                    history.handed = handed  # It stands if the run is stopped just here.
                    agent = await ctx.hand_off(first, handed[1], required=False) or first
                elif self._follows and ctx.replaying:
                    agent = await ctx.hand_off(first, None, required=False) or first
                while isinstance(answer := await self._speak(ctx, agent, old), Tool):
                    target = answer.agent or str(answer.hands_off_to)
                    history.handed = first.name, str(answer.hands_off_to)
                    agent = await ctx.hand_off(first, target) or first
        return clone(answer)

    def close(self, unfinished: Callable[[tuple[str, int] | None], Result]) -> None:
        """After a run that was stopped, keep its last text, and give each tool call one result.

        `unfinished` is asked about each call that has none, with the place where it began.
        """
        self.history.keep_stopped_text()
        if turn := self._turn:
            for index in range(len(turn.calls)):
                if index not in turn.results:
                    turn.results[index] = unfinished(turn.places.get(index))
            self.history.owed, self._turn = turn.finish(FailureTracker()), None
            if turn.handoff is not None:
                self.history.handed = self._first.name, str(turn.handoff.hands_off_to)
        elif not self.history.owed and self.history.messages[-1]["role"] == "assistant":
            # It was stopped while its answer was being checked.
            blocks = as_blocks(self.history.messages[-1]["content"])
            calls = [block for block in blocks if block.get("type") == "tool_use"]
            self.history.owed = [tool_result(call, _UNDELIVERED, True) for call in calls]

    async def _speak(self, ctx: RunCtx, agent: Agent[Any], old: bool) -> Json | Tool:
        """Let one agent have the conversation, until it answers or calls a handoff."""
        first = self._first
        if is_first := agent.name == first.name:
            self.history.handed = None
        # The caller expects the first agent's kind of answer, whoever gives it.
        owner = first if first.output_schema is not None else agent
        self._schema = owner.output_schema if self._wanted is ... else self._wanted
        self._typed = owner.output if self._wanted is ... else None
        self._tools = agent.tools
        offers = self._offers(agent)
        system = await _system_prompt(ctx, agent)
        # The reasoning that 0.1.0 recorded is signed against the schemas as it sent them.
        self._asker = Asker(agent, self.history, system, sort_keys(offers) if old else offers)
        own = None if is_first or agent.budgets == Budgets() else agent.budgets
        with ctx.limit(own, again=self._meters.get(agent.name)) as self._meters[agent.name]:
            loop, answer = ctx.loop(LOOP), _NO_ANSWER
            if loop.saved is not None:
                self._restore(loop.saved)
            try:
                while answer is _NO_ANSWER:
                    wanted = self._unsaved or self.history.looked_back
                    if wanted or loop.due(len(self.history.messages) // 4):
                        self._save(loop)
                    answer = await self._step(ctx)
            except AgentStopped as stopped:
                stopped.writes = writes_made(self.history)
                raise
            except NotInSnapshot:
                raise ctx.need_whole_log() from None
        return answer

    def _save(self, loop: Loop) -> None:
        history, self._unsaved, self.history.looked_back = self.history, False, False
        if self._unconfirmed is not history.unconfirmed and self._unconfirmed.used:
            return  # They are another agent's, whose replay learns of them from these events.
        state = {
            "asker": self._asker.to_json(),
            "unconfirmed": history.unconfirmed.to_json(),
            "failures": self._tracker.to_json(),
            "empty": self._empty,
        }
        copy, tools = history.copy(with_request=False), self._tools

        def dump() -> Json:
            defaults = {name: defaults_of(tool) for name, tool in tools.items()}
            return state | {"history": copy.to_json(defaults)}

        loop.save(dump, scopes=True)

    def _restore(self, saved: Json) -> None:
        self.history.restore(saved["history"])
        self.history.unconfirmed.restore(saved["unconfirmed"])
        self._asker.restore(saved["asker"])
        self._tracker.restore(saved["failures"])
        self._empty, self._unsaved = saved["empty"], False

    async def _step(self, ctx: RunCtx) -> Json | Tool:
        await ctx.now()
        reply = await self._asker.reply(ctx)
        if reply.stop_reason == "schema_enforcement_failed":
            return _NO_ANSWER  # The reply is void, and the same request goes again.
        content = reply.content
        self.history.append(assistant_message(content))
        calls = [block for block in content if block.get("type") == "tool_use"]
        if not calls:
            finished = reply.stop_reason in FINISHED
            return await self._take_text(ctx, reply) if finished else _NO_ANSWER
        structured, self._empty = self._schema is not None, 0
        if structured and len(calls) == 1 and calls[0].get("name") == ANSWER_TOOL:
            return await self._take_answer(ctx, calls[0])
        turn = self._turn = Turn(calls, self._tools, structured, self.history)
        await turn.run(ctx)
        self.history.say(turn.finish(self._tracker))
        self._turn = None
        return turn.handoff or _NO_ANSWER

    async def _take_text(self, ctx: RunCtx, reply: Reply) -> Json:
        if self._schema is None:
            if reply.text.strip() or ctx.before_upgrade:
                return reply.text
            if (empty := self._empty + 1) == _MOST_EMPTY:
                message = f"{self._asker.who} gave {empty} empty replies. Resume to ask it again"
                await self._asker.park(ctx, AgentStopped(Failure("empty", message), reply.event))
            self._empty = empty % _MOST_EMPTY
            self.history.say(_EMPTY)
            return _NO_ANSWER
        fenced = _FENCED.fullmatch(reply.text)
        try:
            answer = parse_json(fenced[1] if fenced else reply.text)
        except InvalidValue:
            self.history.say(_NO_CALL)
            return _NO_ANSWER
        if ctx.before_upgrade:
            answer = sort_keys(answer)  # As the code that followed it saw it.
        if problem := await ctx.objection(ANSWER_TOOL, lambda: self._problem(answer)):
            self.history.say(self._tracker.failure(ANSWER_TOOL, _BAD_TEXT.format(problem)))
            return _NO_ANSWER
        return answer

    async def _take_answer(self, ctx: RunCtx, call: Json) -> Json:
        answer = unwrap_input(call.get("input"), self._schema)
        problem = call.get("invalid_arguments") or await ctx.objection(
            ANSWER_TOOL, lambda: self._problem(answer)
        )
        if not problem:
            self.history.owed = [tool_result(call, _ACCEPTED)]
            return answer
        text = self._tracker.failure(ANSWER_TOOL, _BAD_ANSWER.format(problem))
        self.history.say([tool_result(call, text, is_error=True)])
        return _NO_ANSWER

    def _problem(self, answer: Json) -> str | None:
        if self._typed is not None:
            return typed_problem(self._typed, answer)
        return join_violations(validate_against_schema(answer, self._schema)) or None

    def _offers(self, agent: Agent[Any]) -> list[Json]:
        shown = agent.shown_schemas
        offers = [
            _offer(tool["name"], tool["description"], shown.get(tool["name"], tool["input_schema"]))
            for tool in agent.definition["tools"]
        ]
        if self._schema is not None:
            offers.append(_offer(ANSWER_TOOL, _ANSWER_DESCRIPTION, self._schema))
        return offers


def holds_history(log: Sequence[AnyEvent]) -> bool:
    """Whether a follow-up's snapshots have all that it needs of the runs before it."""
    snapshots = log.snapshots if isinstance(log, CompactLog) else {}
    return any(lane == "" and name == LOOP for lane, _, name in snapshots)


async def drive_loop(
    ctx: RunCtx,
    agent: Agent[Any],
    input: object,
    *,
    output_schema: Json | EllipsisType = ...,
    typed: bool = True,
) -> Any:
    """Run an agent to its answer, which is of the agent's `output_type` unless `typed` is false.

    In a context that has not begun, this also records the run's head and its end.
    """
    whole_run = not ctx.started
    async with ctx.batch():
        if whole_run:
            input = await ctx.begin(agent.hash, input)
        answer = await Dialogue(agent, output_schema=output_schema).ask(ctx, input)
        if whole_run:
            await ctx.complete_run(answer)
    return agent.output.parse(answer) if typed and agent.output and output_schema is ... else answer


async def _system_prompt(ctx: RunCtx, agent: Agent[Any]) -> str | None:
    if agent.instructions is None:
        return agent.system_prompt
    call = ToolCall("", ctx.run_id, 1, ctx.labels, ctx.deps)
    text = await ctx.read("salvor_instructions", agent.instructions, call)
    parts = agent.system_prompt, None if text is None else as_text(to_json(text))
    return "\n\n".join(filter(None, parts)) or None


def _offer(name: str, description: str, schema: Json) -> Json:
    return {"name": name, "description": description, "input_schema": object_schema(schema)}
