"""An agent: a model, a prompt and tools, identified by the hash of its definition."""

from __future__ import annotations

import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias

from typing_extensions import TypeVar

from ..values import InvalidValue, Json, Typed, hash_value, require_schema, short_hash, to_json
from .budgets import Budgets, Pricing
from .model import ModelChoice, ModelClient
from .tool import Attempt, Tool, ToolCall

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    from ..runtime import Run

Output = TypeVar("Output", default=Any, covariant=True)

Instructions: TypeAlias = Callable[[ToolCall[Any]], Awaitable[str | None] | str | None]
Shortener: TypeAlias = Callable[[list[Json]], Awaitable[list[Json]] | list[Json]]

ANSWER_TOOL = "salvor_answer"
FETCH_TOOL = "salvor_fetch"
MAX_NAME_LENGTH = 64

_RESERVED = {ANSWER_TOOL: "structured output", FETCH_TOOL: "shortened history"}
_LEAST_HISTORY = 500


class Agent(Generic[Output]):
    """The model, prompt, tools, handoffs, budgets, pricing and output schema make up `hash`.

    `client` replaces the provider that `model` would choose. `settings` go to the provider as they
    are, and are stored with the run, so they must hold no credentials.

    What `instructions` returns for a run follows the prompt. `fallback` is a model, or an agent
    that stands for one, to ask in an outage. `history` says how to shorten a conversation: "auto"
    to fit the model's window, a number of tokens to stay under, a function of the messages that
    returns those to keep, or None for never.
    """

    def __init__(
        self,
        model: str,
        system_prompt: str | None = None,
        *,
        tools: Iterable[Tool] = (),
        budgets: Budgets | None = None,
        name: str | None = None,
        pricing: Pricing | None = None,
        client: ModelClient | None = None,
        max_response_tokens: int | None = None,
        # With `| None` here, mypy would not read `A | B` or `Literal[...]` as a type.
        output_type: TypeForm[Output] = None,  # type: ignore[assignment]  # noqa: RUF013
        output_schema: Json | None = None,
        settings: Mapping[str, Json] | None = None,
        record_prompts: bool = False,
        instructions: Instructions | None = None,
        handoffs: Iterable[Agent[Any] | str] = (),
        fallback: Agent[Any] | str | None = None,
        history: Literal["auto"] | int | Shortener | None = "auto",
    ) -> None:
        if not isinstance(model, str) or not model.strip():
            raise InvalidValue("an agent needs a model")
        if name is not None and not (name.strip() and len(name) <= MAX_NAME_LENGTH):
            raise InvalidValue(f"an agent's name has 1 to {MAX_NAME_LENGTH} characters, not blank")
        if output_type is not None and output_schema is not None:
            raise InvalidValue("give an agent output_type or output_schema, not both")
        if max_response_tokens is not None and not _at_least(1, max_response_tokens):
            raise InvalidValue("max_response_tokens must be a positive whole number")
        if not isinstance(budgets, Budgets | None):
            raise InvalidValue("an agent's budgets are a Budgets, such as Budgets(max_steps=20)")
        if output_schema is not None:
            require_schema(output_schema, "the agent's output_schema")
        _check_instructions(instructions)
        _check_fallback(fallback)
        if not (
            history in ("auto", None) or callable(history) or _at_least(_LEAST_HISTORY, history)
        ):
            raise InvalidValue(
                f'history is "auto", None for never, at least {_LEAST_HISTORY} tokens to stay'
                " under, or a function of the messages. Pass earlier messages to start(messages=)"
            )
        handoffs = [handoffs] if isinstance(handoffs, Agent | str) else handoffs
        self.model = model
        self.system_prompt = system_prompt
        self.tools = _by_name([*tools, *map(_Handoff, handoffs)])
        self.budgets = budgets or Budgets()
        self.name = name
        self.pricing = pricing
        self.client = client
        self.max_response_tokens = max_response_tokens
        self.output: Typed[Any] | None = None if output_type is None else Typed(output_type)
        self.output_schema: Json | None = (
            self.output.schema if self.output else to_json(output_schema)
        )
        self.settings: dict[str, Json] = to_json(settings or {})
        self.record_prompts = record_prompts
        self.instructions, self.fallback, self.history = instructions, fallback, history
        # What to make a refused request again with. A stored agent has its successor's.
        self.today: ModelChoice | None = self.choice

    @property
    def choice(self) -> ModelChoice:
        return ModelChoice(
            self.model, self.client, self.pricing, self.settings, self.max_response_tokens
        )

    @property
    def fallback_choice(self) -> ModelChoice | None:
        """The agent's own client also serves a fallback with the same prefix, such as `openai:`."""
        if not isinstance(self.fallback, str):
            return self.fallback.choice if self.fallback else None
        same = _prefix(self.fallback) == _prefix(self.model)
        client = self.client if self.client and (same or self.client.any_provider) else None
        return ModelChoice(self.fallback, client, None, {}, self.max_response_tokens)

    def handoff_targets(self) -> Iterator[Agent[Any] | str]:
        for tool in self.tools.values():
            if tool.hands_off_to is not None:
                yield tool.agent or tool.hands_off_to

    @cached_property
    def definition(self) -> dict[str, Json]:
        """What `hash` is the hash of."""
        definition: dict[str, Json] = {
            "budgets": self.budgets.to_dict(),
            "model": self.model,
            "pricing": self.pricing and self.pricing.to_dict(),
            "system_prompt": self.system_prompt,
            "tools": [tool.definition() for tool in self.tools.values()],
        }
        if self.output_schema is not None:
            definition["output_schema"] = self.output_schema
        return dict(to_json(definition))

    @cached_property
    def shown_schemas(self) -> dict[str, Json]:
        """The input schemas that the model is shown, of the tools whose `definition` has less."""
        shown = {name: to_json(tool.input_schema) for name, tool in self.tools.items()}
        hashed = {tool["name"]: tool["input_schema"] for tool in self.definition["tools"]}
        return {name: schema for name, schema in shown.items() if schema != hashed[name]}

    @cached_property
    def hash(self) -> str:
        return hash_value(self.definition)

    def runs_like(self, other: Agent[Any]) -> bool:
        """Whether either could run in the other's place. Only their names may differ.

        One hash is not enough: it covers neither a tool's code or approval rule, nor the client.
        """
        return self is other or (
            self.hash == other.hash
            and self.client is other.client
            and self.settings == other.settings
            and self.max_response_tokens == other.max_response_tokens
            and self.record_prompts == other.record_prompts
            and (self.instructions, self.history) == (other.instructions, other.history)
            and self.fallback_choice == other.fallback_choice
            and all(_same_tool(tool, other.tools[name]) for name, tool in self.tools.items())
        )

    def run_sync(self, input: object = None, **options: Any) -> Run[Output]:
        """Run to the end or to a wait, from a script or a notebook, and return the run.

        `options` are those of `Runtime.open` and `Runtime.start`, such as `store=` and `after=`.
        """
        from ..runtime import run_sync  # A layer above, so only once it is needed.

        return run_sync(self, input, **options)

    def resume_sync(self, run_id: str, *answer: object, **options: Any) -> Run[Output]:
        """Answer a wait and go on, as `run_sync` does. With no answer, recover the run.

        `options` are those of `Runtime.open` and `Runtime.resume`, such as `store=` and `wait=`.
        """
        from ..runtime import resume_sync

        return resume_sync(self, run_id, *answer, **options)

    def as_tool(
        self, name: str | None = None, description: str | None = None, *, approval: bool = False
    ) -> Tool:
        """A tool that hands a task to this agent, in the caller's log and under its budget."""
        name = name or self.name
        if name is None:
            raise InvalidValue("as_tool needs a name, since the agent has none")
        return _AgentTool(self, name, description or f"Hand a task to the {name} agent.", approval)

    def __repr__(self) -> str:
        return f"<Agent {self.name or self.model} {short_hash(self.hash)}>"


class _AgentTool(Tool):
    def __init__(self, agent: Agent[Any], name: str, description: str, approval: bool) -> None:
        self.agent, self.name, self._description = agent, name, description
        self.asks_approval = approval

    @property
    def description(self) -> str:
        return self._description

    @property
    def input_schema(self) -> Json:
        task = {"type": "string", "description": "The task, with all that is needed to do it."}
        return {"type": "object", "properties": {"input": task}, "required": ["input"]}

    def bind(self, input: Json) -> Attempt:
        raise InvalidValue(f"`{self.name}` is an agent, and runs only inside a run")


class _Handoff(Tool):
    """How a model sees a handoff. The loop acts on its call, so it never runs."""

    effect = "read"

    def __init__(self, target: Agent[Any] | str) -> None:
        name = target.name if isinstance(target, Agent) else target
        if not isinstance(name, str) or not name.strip():
            raise InvalidValue(f"a handoff is an agent that has a name, or a name, not {target!r}")
        self.name = "transfer_to_" + re.sub(r"\W", "_", name)
        self.hands_off_to, self.agent = name, target if isinstance(target, Agent) else None

    @property
    def description(self) -> str:
        return (
            f"Hand this conversation to the {self.hands_off_to} agent, which answers from then on."
        )

    @property
    def input_schema(self) -> Json:
        return {"type": "object", "properties": {}}

    def bind(self, input: Json) -> Attempt:
        raise InvalidValue(f"`{self.name}` is a handoff, which only its agent can make")


def _same_tool(one: Tool, other: Tool) -> bool:
    if type(one) is not type(other) or not isinstance(one, _AgentTool | _Handoff):
        return one is other
    if one.agent is None or other.agent is None:
        return one.agent is other.agent
    return one.asks_approval == other.asks_approval and one.agent.runs_like(other.agent)


def _at_least(least: int, value: object) -> bool:
    return type(value) is int and value >= least


def _prefix(model: str) -> str:
    return model.partition(":")[0] if ":" in model else ""


def _check_instructions(instructions: Instructions | None) -> None:
    if instructions is not None:
        try:
            inspect.signature(instructions).bind(None)
        except TypeError:
            raise InvalidValue(
                "instructions is a function that takes a ToolCall and returns text. Put fixed text"
                " in system_prompt"
            ) from None


def _check_fallback(fallback: object) -> None:
    if isinstance(fallback, Agent):
        extras = fallback.system_prompt, fallback.tools, fallback.instructions, fallback.fallback
        if any(extras) or fallback.output_schema is not None or fallback.budgets != Budgets():
            raise InvalidValue(
                "a fallback agent gives only a model, with its client, pricing, settings and"
                " max_response_tokens. The first agent's prompt, tools and budgets stay"
            )
    elif fallback is not None and not (isinstance(fallback, str) and fallback.strip()):
        raise InvalidValue("fallback is the name of one model, or an Agent that stands for one")


def _by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        if not isinstance(tool, Tool):
            raise InvalidValue(f"{tool!r} is not a tool; decorate the function with @tool")
        if tool.name in named:
            raise InvalidValue(f"the agent has two tools named `{tool.name}`")
        if tool.name in _RESERVED:
            raise InvalidValue(
                f"the tool name `{tool.name}` is reserved for {_RESERVED[tool.name]}"
            )
        named[tool.name] = tool
    return dict(sorted(named.items()))
