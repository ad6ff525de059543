"""The agent loop: ask the model, run the tools that it calls, and repeat until it answers."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from types import EllipsisType
from typing import Any

from ..context import ModelRequest, Reply, Result, RunCtx, typed_problem
from ..log import Failure, present
from ..specs import ANSWER_TOOL, Agent, Budgets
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
from .content import as_blocks, assistant_message, tool_result, user_content, without_reasoning
from .failures import FailureTracker
from .inputs import object_schema, unwrap_input
from .turn import AgentStopped, Turn

DEFAULT_MAX_STEPS = 100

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

_FINISHED = (None, "end_turn", "stop_sequence", "tool_use")
_FENCED = re.compile(r"\s*```(?:json)?\s(.*)```\s*", re.DOTALL)
_NO_ANSWER = object()
_SIGNED = ("model", "system", "tools")  # What a provider signs reasoning against.


class Dialogue:
    """One conversation with an agent. `ask` may be called again to go on with it.

    `output_schema` is the agent's own if left out; None asks for plain text. `after` is a
    conversation to continue, which is left as it is. `ready` is awaited before the model is asked.
    """

    def __init__(
        self,
        agent: Agent[Any],
        *,
        output_schema: Json | EllipsisType = ...,
        after: "Dialogue | None" = None,
        ready: Callable[[RunCtx], Awaitable[None]] | None = None,
    ) -> None:
        self.agent, self._ready = agent, ready
        self._turn: Turn | None = None  # The tool calls that are under way.
        self._schema = agent.output_schema if output_schema is ... else output_schema
        self._typed = agent.output if output_schema is ... else None
        self._tracker = FailureTracker()
        self._unsent: list[Json] = []  # Results that must open the next user message.
        self._unconfirmed = set(after._unconfirmed) if after else set[str]()
        self._settings = self._empty_request()
        self._request = ModelRequest(self._settings)
        if after is not None:
            self._continue(after)

    @property
    def messages(self) -> list[Json]:
        owed = [{"content": self._unsent, "role": "user"}] if self._unsent else []
        return self._request.messages + owed

    async def ask(self, ctx: RunCtx, input: object) -> Json:
        """The agent's answer, as JSON."""
        budgets = self.agent.budgets
        if budgets == Budgets() and not ctx.limits_steps:
            budgets = replace(budgets, max_steps=DEFAULT_MAX_STEPS)
        if ctx.before_upgrade:
            input = sort_keys(input)
            self._request.sort_fields()
        content = user_content(to_json(input))
        self._say(self._unsent + as_blocks(content) if self._unsent else content)
        self._unsent = []
        if self._ready is not None:
            await self._ready(ctx)
        with ctx.limit(budgets), ctx.telling_model(self._unconfirmed):
            async with ctx.batch():
                while (answer := await self._step(ctx)) is _NO_ANSWER:
                    pass
        return clone(answer)

    def close_turn(self, unfinished: Callable[[tuple[str, int] | None], Result]) -> None:
        """After a run that stopped in mid-turn, give every tool call exactly one result.

        `unfinished` is asked about each call that has none, with the place where it began.
        """
        if turn := self._turn:
            for index in range(len(turn.calls)):
                if index not in turn.results:
                    turn.results[index] = unfinished(turn.places.get(index))
            self._unsent, self._turn = turn.blocks(FailureTracker()), None

    def _continue(self, earlier: "Dialogue") -> None:
        messages, self._unsent = earlier._request.messages, earlier._unsent
        unanswered = bool(messages) and messages[-1]["role"] == "user"
        if unanswered:  # Roles must alternate, so it opens the next user message.
            messages, self._unsent = messages[:-1], as_blocks(messages[-1]["content"])
        elif earlier._settings == self._settings:
            self._request = earlier._request.copy()
            return
        if any(earlier._settings.get(k) != self._settings.get(k) for k in _SIGNED):
            messages = without_reasoning(messages)
        for message in messages:
            self._request.append(message)

    async def _step(self, ctx: RunCtx) -> Json:
        agent = self.agent
        await ctx.now()
        reply = await ctx.model_call(
            agent.client, self._request, pricing=agent.pricing, record_prompt=agent.record_prompts
        )
        stop = reply.stop_reason
        if stop == "schema_enforcement_failed":
            return _NO_ANSWER  # The reply is void, and the same request goes again.
        if stop not in (*_FINISHED, "pause_turn", "compaction"):
            raise AgentStopped(Failure("stopped", self._explain(reply)), reply.event)
        content = reply.content
        self._request.append(assistant_message(content))
        calls = [block for block in content if block.get("type") == "tool_use"]
        if not calls:
            return await self._take_text(ctx, reply) if stop in _FINISHED else _NO_ANSWER
        structured = self._schema is not None
        if structured and len(calls) == 1 and calls[0].get("name") == ANSWER_TOOL:
            return await self._take_answer(ctx, calls[0])
        self._turn = Turn(calls, agent.tools, structured)
        await self._turn.run(ctx)
        self._say(self._turn.blocks(self._tracker))
        self._turn = None
        return _NO_ANSWER

    async def _take_text(self, ctx: RunCtx, reply: Reply) -> Json:
        if self._schema is None:
            return reply.text
        fenced = _FENCED.fullmatch(reply.text)
        try:
            answer = parse_json(fenced[1] if fenced else reply.text)
        except InvalidValue:
            self._say(_NO_CALL)
            return _NO_ANSWER
        if ctx.before_upgrade:
            answer = sort_keys(answer)  # As the code that followed it saw it.
        if problem := await ctx.objection(ANSWER_TOOL, lambda: self._problem(answer)):
            self._say(self._tracker.failure(ANSWER_TOOL, _BAD_TEXT.format(problem)))
            return _NO_ANSWER
        return answer

    async def _take_answer(self, ctx: RunCtx, call: Json) -> Json:
        answer = unwrap_input(call.get("input"), self._schema)
        problem = call.get("invalid_arguments") or await ctx.objection(
            ANSWER_TOOL, lambda: self._problem(answer)
        )
        if not problem:
            self._unsent = [tool_result(call, _ACCEPTED)]
            return answer
        text = self._tracker.failure(ANSWER_TOOL, _BAD_ANSWER.format(problem))
        self._say([tool_result(call, text, is_error=True)])
        return _NO_ANSWER

    def _problem(self, answer: Json) -> str | None:
        if self._typed is not None:
            return typed_problem(self._typed, answer)
        return join_violations(validate_against_schema(answer, self._schema)) or None

    def _say(self, content: Json) -> None:
        self._request.append({"content": content, "role": "user"})

    def _empty_request(self) -> dict[str, Json]:
        agent = self.agent
        tools = [
            _offer(tool["name"], tool["description"], tool["input_schema"])
            for tool in agent.definition["tools"]
        ]
        if self._schema is not None:
            tools.append(_offer(ANSWER_TOOL, _ANSWER_DESCRIPTION, self._schema))
        return present(
            model=agent.model,
            max_tokens=agent.max_response_tokens,
            system=agent.system_prompt,
            messages=[],
            tools=tools or None,
            settings=agent.settings or None,
        )

    def _explain(self, reply: Reply) -> str:
        who = f"agent `{self.agent.name or self.agent.model}`"
        stop = f"(stop reason {as_text(reply.stop_reason)})"
        if reply.stop_reason == "max_tokens":
            limit = self.agent.max_response_tokens
            return f"the reply of {who} was cut off at max_response_tokens, which is {limit} {stop}"
        details = reply.response.get("stop_details") or reply.text
        return f"{who} stopped without an answer {stop}" + (
            f": {as_text(details)}" if details else ""
        )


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


def _offer(name: str, description: str, schema: Json) -> Json:
    return {"name": name, "description": description, "input_schema": object_schema(schema)}
