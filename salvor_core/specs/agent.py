"""An agent: a model, a prompt and tools, identified by the hash of its definition."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic

from typing_extensions import TypeVar

from ..values import InvalidValue, Json, Typed, hash_value, require_schema, short_hash, to_json
from .budgets import Budgets, Pricing
from .model import ModelClient
from .tool import Attempt, Tool

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    from ..runtime import Run

Output = TypeVar("Output", default=Any, covariant=True)

ANSWER_TOOL = "salvor_answer"
MAX_NAME_LENGTH = 64


class Agent(Generic[Output]):
    """The model, prompt, tools, budgets, pricing and output schema make up `hash`.

    `client` replaces the provider that `model` would choose. `settings` go to the provider as they
    are, and are stored with the run, so they must hold no credentials.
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
        max_response_tokens: int = 4096,
        # With `| None` here, mypy would not read `A | B` or `Literal[...]` as a type.
        output_type: TypeForm[Output] = None,  # type: ignore[assignment]  # noqa: RUF013
        output_schema: Json | None = None,
        settings: Mapping[str, Json] | None = None,
        record_prompts: bool = False,
    ) -> None:
        if not isinstance(model, str) or not model.strip():
            raise InvalidValue("an agent needs a model")
        if name is not None and not (name.strip() and len(name) <= MAX_NAME_LENGTH):
            raise InvalidValue(f"an agent's name has 1 to {MAX_NAME_LENGTH} characters, not blank")
        if output_type is not None and output_schema is not None:
            raise InvalidValue("give an agent output_type or output_schema, not both")
        if type(max_response_tokens) is not int or max_response_tokens < 1:
            raise InvalidValue("max_response_tokens must be a positive whole number")
        if not isinstance(budgets, Budgets | None):
            raise InvalidValue("an agent's budgets are a Budgets, such as Budgets(max_steps=20)")
        if output_schema is not None:
            require_schema(output_schema, "the agent's output_schema")
        self.model = model
        self.system_prompt = system_prompt
        self.tools = _by_name(tools)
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


def _same_tool(one: Tool, other: Tool) -> bool:
    if isinstance(one, _AgentTool) and isinstance(other, _AgentTool) and one.agent and other.agent:
        return one.asks_approval == other.asks_approval and one.agent.runs_like(other.agent)
    return one is other


def _by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        if not isinstance(tool, Tool):
            raise InvalidValue(f"{tool!r} is not a tool; decorate the function with @tool")
        if tool.name in named:
            raise InvalidValue(f"the agent has two tools named `{tool.name}`")
        if tool.name == ANSWER_TOOL:
            raise InvalidValue(f"the tool name `{ANSWER_TOOL}` is reserved for structured output")
        named[tool.name] = tool
    return dict(sorted(named.items()))
