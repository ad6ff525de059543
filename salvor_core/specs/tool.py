"""A tool, as the runtime sees it. `@tool` builds one from a function."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Final, Generic, Literal, TypeAlias

from typing_extensions import TypeVar

from ..values import InvalidValue, Json, SalvorError, as_text, brief, check_intact, check_names

if TYPE_CHECKING:
    from .agent import Agent

Effect: TypeAlias = Literal["read", "idempotent", "write"]
EFFECTS: Final = ("read", "idempotent", "write")

Deps = TypeVar("Deps", default=Any)


class _Verdict(enum.Enum):
    NOT_PERFORMED = enum.auto()

    def __repr__(self) -> str:
        return self.name


NOT_PERFORMED: Final = _Verdict.NOT_PERFORMED
"""What a `reconcile` function returns when it finds that the write never happened."""


class ToolError(SalvorError):
    """Raise this from a tool to say that it failed and that nothing happened.

    Any other exception leaves a write in doubt. Reads and idempotent tools are tried again unless
    `retry` is false.
    """

    code = "tool_error"

    def __init__(self, message: str = "", *, retry: bool = True) -> None:
        super().__init__(message)
        self.retry = retry


class Unconfirmed(SalvorError):
    """Raise this from a tool whose service has answered with an error, but may have acted first.

    It is never retried. A write stays in doubt, except that an agent is told and goes on if the
    tool declares no key. That agent's next call of the tool then waits for a person.
    """

    code = "unconfirmed"


class UnusableOutput(SalvorError):
    """Raise this from a tool that did its work but has no valid output to show for it."""


@dataclass(slots=True)
class ToolCall(Generic[Deps]):
    """About the call in progress. Every field has a default, so a test can write `ToolCall()`."""

    idempotency_key: str = ""  # Empty for a read.
    run_id: str = ""
    attempt: int = 1
    labels: Mapping[str, str] = field(default_factory=dict)
    deps: Deps = None  # type: ignore[assignment]
    # Once the tool has returned a `Suspend` with a state: that state, and the answer to it.
    state: Json = None
    answer: Json = None


# One attempt, ready to go. A plain function runs on a thread; an `async def` on the event loop.
Attempt: TypeAlias = Callable[[ToolCall], Awaitable[object] | object]


class Tool(ABC):
    """Subclass this for tools that are not Python functions.

    The name, description, effect and schemas are part of an agent's hash; nothing else is.
    """

    name: str
    effect: Effect = "write"
    timeout: float | None = None  # Seconds for one attempt.
    retries: int = 2  # Further attempts after a read or idempotent call fails.
    settle_after: float = 300.0  # Seconds for which a lost request may still arrive.
    threaded: bool = False  # Whether the attempts that `bind` returns are plain functions.
    asks_approval: bool = False  # Whether `needs_approval` is consulted at all.
    editable: Sequence[str] = ()  # The arguments that an approver may change.
    agent: Agent[Any] | None = None  # Set if a call runs this agent in the caller's log.
    hands_off_to: str | None = None  # Set if a call gives the conversation to the agent so named.

    @property
    def description(self) -> str:
        return ""

    @property
    @abstractmethod
    def input_schema(self) -> Json: ...

    @property
    def output_schema(self) -> Json | None:
        return None

    @abstractmethod
    def bind(self, input: Json) -> Attempt:
        """Check the input and return the attempt, or raise `InvalidValue`. No effects here.

        Called afresh for each attempt. `input` is the log's own copy: do not mutate it or pass
        it to code that might. The attempt returns the output, or a `Suspend`.
        """

    def check_names(self, input: Json, exact: bool) -> None:
        """Raise `InvalidValue` for a key of the input that would be ignored by mistake.

        With `exact`, the caller named each argument, so any unknown key is a mistake. Otherwise a
        whole object was handed on, and only a near miss of an absent parameter is.
        """
        check_names(input, self.input_schema, exact, f"input for tool `{self.name}`")

    def check_values(self, given: object, input: Json) -> None:
        """Raise `InvalidValue` if turning a Python value into this `input` lost part of it."""
        check_intact(given, input, f"input for tool `{self.name}`")

    @property
    def withheld(self) -> Sequence[str]:
        """The fields that its output type excludes from JSON, which are therefore not recorded."""
        return ()

    def arguments(self, input: Json) -> Json:
        """A valid input as the tool will get it, defaults included. An approver is shown this."""
        return input

    def fill_defaults(self, input: Json) -> Json | None:
        """The input with its factory-made defaults filled in, or None if it has none.

        Such defaults, new ids for example, are recorded so that every attempt gets the same.
        """
        return None

    def input_of(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """The input that `ctx.call(tool, *args, **kwargs)` stands for."""
        if args and (kwargs or len(args) > 1):
            raise InvalidValue(f"give tool `{self.name}` its arguments by name")
        return args[0] if args else kwargs

    def parse_output(self, output: Json) -> Any:
        """What `ctx.call` returns for this recorded output, which is a private copy."""
        return output

    def check_output(self, output: Json) -> None:  # noqa: B027
        """Raise `InvalidValue` if what an attempt returned is not what the tool promises."""

    def declared_key(self, input: Json) -> str | None:
        """The key under which this call happens only once across runs, if the tool has one.

        Raise `InvalidValue` if the input does not yield one.
        """
        return None

    def key_in_run(self, input: Json, labels: Mapping[str, str]) -> str | None:
        """`declared_key`, for a tool whose key may also depend on the run's labels."""
        return self.declared_key(input)

    @property
    def declares_key(self) -> bool:
        return type(self).declared_key is not Tool.declared_key

    async def needs_approval(self, input: Json, call: ToolCall) -> bool:
        """Whether a person must approve this call. The verdict is recorded."""
        return self.asks_approval

    @property
    def has_approval_rule(self) -> bool:
        """Whether `needs_approval` decides call by call."""
        return type(self).needs_approval is not Tool.needs_approval

    @property
    def reconciles(self) -> bool:
        """Whether `probe` can settle a write in doubt."""
        return False

    async def probe(self, input: Json, call: ToolCall) -> object:
        """Find out what became of a write: its output, or `NOT_PERFORMED`."""
        raise NotImplementedError

    def definition(self) -> dict[str, Json]:
        """What an agent's hash covers."""
        output = {} if self.output_schema is None else {"output_schema": self.output_schema}
        return {
            "name": self.name,
            "description": self.description,
            "effect": self.effect,
            "input_schema": self.input_schema,
            **output,
        }

    def __repr__(self) -> str:
        return f"<Tool {self.name} [{self.effect}]>"


def check_key_path(path: str, schema: Json = None) -> str:
    """With the tool's input `schema`, the path must also begin with one of its arguments."""
    if not all(path.split(".")):
        raise InvalidValue(f"idempotency key path `{path}` has an empty segment")
    names = schema.get("properties") if isinstance(schema, dict) else None
    if names and path.partition(".")[0] not in names and not schema.get("additionalProperties"):
        listed = brief(", ".join(names), 300)
        raise InvalidValue(f"idempotency key path `{path}` names none of the arguments: {listed}")
    return path


def key_at_path(tool: str, path: str, input: Json) -> str:
    """The declared key for a dotted field path, such as `payment.claim_id`."""
    value = input
    for segment in path.split("."):
        value = value.get(segment) if isinstance(value, dict) else None
    if type(value) not in (str, int, float) or value == "":
        raise InvalidValue(
            f"tool `{tool}` declares idempotency key path `{path}`, but the input has no number"
            " or non-empty text there"
        )
    return f"{tool}:{as_text(value)}"


def structured_part(value: Json) -> Json:
    """The structured part of an MCP tool's result. Any other value stays as it is."""
    match value:
        case {"content": list(), "structuredContent": structured}:
            return structured
    return value
