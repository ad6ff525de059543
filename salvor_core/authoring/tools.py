"""`@tool`: a Python function as a tool."""

from __future__ import annotations

import copy
import math
import re
import types
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cached_property, partial, reduce
from operator import getitem
from typing import (
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    get_args,
    get_origin,
    overload,
)

from ..context import call_directly
from ..specs import EFFECTS, Attempt, Effect, Tool, ToolCall, check_key_path, key_at_path
from ..values import (
    InvalidValue,
    Json,
    SchemaViolation,
    as_text,
    describe_exception,
    require_schema,
    to_json,
    validate_against_schema,
)
from .arguments import Arguments, Companion
from .functions import Function, docstring_of, fixed_arguments, layers_of, name_of, read_docstring

P = ParamSpec("P")
Bound = ParamSpec("Bound")
R = TypeVar("R", covariant=True)
Probe = TypeVar("Probe", bound=Callable[..., object])

_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")  # What every provider accepts.
_PLAIN = (type(None), bool, int, str, list, tuple, dict)


class ToolOptions(TypedDict, total=False):
    """What `@tool(...)` takes. docs/reference/tools.md explains each."""

    effect: Effect
    name: str | None
    description: str | None
    timeout: float | None
    retries: int | None
    settle_after: float | None
    approval: bool | Callable[..., bool | Awaitable[bool]] | None
    editable: Sequence[str] | None
    idempotency_key: str | Callable[..., str | int] | None
    output_schema: Json | None


class _LabelsOnly(ToolCall):
    """The `call` that a key function gets. It has only the run's labels.

    The other fields of a `ToolCall` would give another key in a fork or on replay.
    """

    def __init__(self, labels: Mapping[str, str]) -> None:
        self.labels = labels

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a key can depend on `call.labels`, but not on `call.{name}`")


class FunctionTool(Tool, Generic[P, R]):
    """What `@tool` returns. Outside a flow, calling it calls the function, unchecked."""

    def __init__(self, function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> None:
        if not callable(function) or isinstance(function, type):
            raise InvalidValue(
                f'@tool decorates a function, not {function!r}; name its options: effect="read"'
            )
        inner = next((f for f in layers_of(function) if isinstance(f, FunctionTool)), None)
        if inner is function:
            function = inner.__wrapped__
        self.__wrapped__: Callable[P, R] = function
        self.__name__ = name_of(function)
        self.__qualname__ = getattr(function, "__qualname__", self.__name__)
        self.__module__ = getattr(function, "__module__", self.__module__)
        self.__doc__ = docstring_of(function)
        given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
        self.name = given.get("name", self.__name__)
        self.effect = given.get("effect", "write")
        self._title = f"tool `{self.name}`"
        guards = inner._guards(self.effect, fixed_arguments(function)) if inner else {}
        reconcile = guards.pop("reconcile", None)
        if given.get("approval") is False:
            guards.pop("editable", None)
        given = guards | given
        if problem := _option_problem(self.name, self.effect, given):
            raise InvalidValue(f"{self._title}: {problem}")
        self.timeout = given.get("timeout")
        self.retries = given.get("retries", self.retries)
        self.settle_after = given.get("settle_after", self.settle_after)
        self.asks_approval = given.get("approval", False) is not False
        self._description: str | None = given.get("description")
        self._output_schema = to_json(given.get("output_schema"))
        if self._output_schema is not None:
            require_schema(self._output_schema, f"the output_schema of {self._title}")
        key = given.get("idempotency_key")
        self._key_path = check_key_path(key) if isinstance(key, str) else None
        roles = {"approval": given.get("approval"), "idempotency_key": key, "reconcile": reconcile}
        self._attach(function, roles)
        self.editable = tuple(given.get("editable", ()))
        for name in self.editable:
            if problem := self._why_not_editable(name):
                raise InvalidValue(f"{self._title}: `{name}` cannot be editable, since {problem}")

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        output: R = call_directly(self, partial(self.__wrapped__, *args, **kwargs))
        return output

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: FunctionTool[Concatenate[Any, Bound], R], instance: object, owner: type | None = None
    ) -> FunctionTool[Bound, R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """A tool defined in a class body binds to an instance, as a method does."""
        if instance is None or not self._arguments.unbound:
            return self
        bound = copy.copy(self)
        bound.__wrapped__ = types.MethodType(self.__wrapped__, instance)
        companions = {
            role: types.MethodType(c.function.call, instance)
            if "self" in c.function.parameters
            else c.function.call
            for role, c in self._companions.items()
        }
        bound._attach(bound.__wrapped__, companions)
        return bound

    def reconcile(self, function: Probe) -> Probe:
        """Decorate the function that finds a doubtful write's output, or `NOT_PERFORMED`."""
        if self.effect != "write":
            raise InvalidValue(
                f"{self._title}: only a write can be in doubt, so a tool whose effect is"
                f" {self.effect} has no use for reconcile"
            )
        self._add_companion("reconcile", function)
        return function

    @property
    def description(self) -> str:
        return self._docstring[0] if self._description is None else self._description

    @cached_property
    def input_schema(self) -> Json:
        schema = self._arguments.schema(self._docstring[1], notes=True)
        if self._key_path is not None:
            check_key_path(self._key_path, schema)
        return schema

    def definition(self) -> dict[str, Json]:
        """`Annotated` text is left out, since hashes that were recorded without it must hold."""
        return super().definition() | {"input_schema": self._hashed_schema}

    @cached_property
    def _hashed_schema(self) -> Json:
        return self._arguments.schema(self._docstring[1], notes=False)

    @property
    def output_schema(self) -> Json | None:
        return self._output_schema

    def check_output(self, output: Json) -> None:
        schema = self._output_schema
        if schema is not None and (violations := validate_against_schema(output, schema)):
            raise SchemaViolation(f"the output of {self._title}", violations)

    def check_names(self, input: Json, exact: bool) -> None:
        self._arguments.check_names(input, exact)

    def check_values(self, given: object, input: Json) -> None:
        self._arguments.check_values(given, input)

    @cached_property
    def withheld(self) -> Sequence[str]:
        return self._arguments.output.withheld

    def arguments(self, input: Json) -> Json:
        return self._arguments.shown(input)

    def fill_defaults(self, input: Json) -> Json | None:
        return self._arguments.fill_defaults(input) if self._arguments.makes_defaults else None

    def input_of(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        return self._arguments.input_of(args, kwargs)

    def parse_output(self, output: Json) -> Any:
        return self._arguments.parse_output(output)

    def bind(self, input: Json) -> Attempt:
        arguments, function = self._arguments, self._function
        values = arguments.parse(input)
        if not (arguments.calls or arguments.positional):
            return lambda call: function.call(**values)

        def attempt(call: ToolCall) -> object:
            args, kwargs = arguments.spread(values, call)
            return function.call(*args, **kwargs)

        return attempt

    @cached_property
    def declares_key(self) -> bool:
        return self._key_path is not None or "idempotency_key" in self._companions

    def declared_key(self, input: Json) -> str | None:
        return self.key_in_run(input, {})

    def key_in_run(self, input: Json, labels: Mapping[str, str]) -> str | None:
        if self._key_path is not None:
            declared = key_at_path(self.name, self._key_path, input)
            # `5.0` is the same argument as `5`, so it must give the same key.
            is_float = type(reduce(getitem, self._key_path.split("."), input)) is float
            return declared.removesuffix(".0") if is_float else declared
        if (companion := self._companions.get("idempotency_key")) is None:
            return None
        args, kwargs = companion.spread(input, _LabelsOnly(labels))
        try:
            key = companion.function.call(*args, **kwargs)
        except Exception as error:
            reason = describe_exception(error)
            raise InvalidValue(f"{companion.function.title} failed: {reason}") from error
        if isinstance(key, bool) or not isinstance(key, str | int) or key == "":
            raise InvalidValue(
                f"{companion.function.title} must return an integer or non-empty text, not {key!r}"
            )
        return as_text(to_json(key))

    async def needs_approval(self, input: Json, call: ToolCall) -> bool:
        if not self.has_approval_rule:
            return self.asks_approval
        if (verdict := await self._ask("approval", input, call)) is None:
            raise InvalidValue("it returned None, which is neither True nor False")
        return bool(verdict)

    @property
    def has_approval_rule(self) -> bool:
        return "approval" in self._companions

    @property
    def reconciles(self) -> bool:
        return "reconcile" in self._companions

    async def probe(self, input: Json, call: ToolCall) -> object:
        verdict = await self._ask("reconcile", input, call)
        if type(verdict) in _PLAIN and not verdict and not self._may_output(verdict):
            raise InvalidValue(
                f"{verdict!r} could be the write's output, or mean that it was not found. Return"
                " NOT_PERFORMED for that, and an output that the tool's return type allows"
            )
        return verdict

    @cached_property
    def _docstring(self) -> tuple[str, dict[str, str]]:
        return read_docstring(self.__doc__)

    def _may_output(self, value: object) -> bool:
        """Whether a falsy value from a probe, such as None or False, is really the output.

        A probe that ends in `return ledger.get(key)` or `return key in ledger` means "not found" by
        such a value, which must not be recorded as a write that happened.
        """
        hint = self._function.return_hint()
        allowed = (get_origin(each) or each for each in (hint, *get_args(hint)))
        can_say_no = self._companions["reconcile"].function.mentions("NOT_PERFORMED")
        return can_say_no and (hint is Any or type(value) in allowed)

    def _guards(self, effect: Effect, fixed: Mapping[str, Any]) -> dict[str, Any]:
        """This tool's approval, key and probe options, for a tool that wraps it.

        `fixed` holds the arguments that the wrapper supplies, which the companions then get too.
        """
        guards: dict[str, Any] = {"idempotency_key": self._key_path}
        if self.asks_approval:
            guards |= {"approval": True, "editable": [n for n in self.editable if n not in fixed]}
        for role, companion in self._companions.items():
            function = companion.function
            named = {name: fixed[name] for name in function.parameters if name in fixed}
            guards[role] = partial(function.call, **named) if named else function.call
        if effect == "write":
            guards["settle_after"] = self.settle_after
        else:
            guards["reconcile"] = None
        if effect == "read":
            guards["idempotency_key"] = None
        return {option: value for option, value in guards.items() if value is not None}

    def _why_not_editable(self, name: str) -> str | None:
        arguments, key = self._arguments, self._companions.get("idempotency_key")
        if name not in arguments.keywords and not (arguments.whole or arguments.rest):
            return f"the parameters are {', '.join(arguments.keywords) or 'none'}"
        if name == self._key_path or (key and name in key.function.parameters):
            return "the idempotency key depends on it"
        return None

    def _attach(self, function: Callable[..., Any], companions: dict[str, Any]) -> None:
        self._function = Function(function, self._title)
        self._arguments = Arguments(self._function)
        self.threaded = not self._function.is_async
        self._companions: dict[str, Companion] = {}
        for role, companion in companions.items():
            if callable(companion):
                self._add_companion(role, companion)

    def _add_companion(self, role: str, function: Callable[..., Any]) -> None:
        title = f"the {role} function of {self._title}"
        companion = Companion(Function(function, title), self._arguments)
        if role == "idempotency_key" and companion.function.is_async:
            raise InvalidValue(f"{title} must be a plain function of the arguments and labels")
        self._companions[role] = companion

    async def _ask(self, role: str, input: Json, call: ToolCall) -> object:
        companion = self._companions[role]
        return await companion.function.run(*companion.spread(input, call))


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> FunctionTool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a tool of a function. Its hints and docstring tell the model how to call it.

    `effect` is "read", "idempotent" or, by default, "write", which is never repeated unasked.
    """
    if function is None:
        return lambda function: FunctionTool(function, **options)
    return FunctionTool(function, **options)


def _option_problem(name: object, effect: object, given: dict[str, Any]) -> str | None:
    if unknown := sorted(given.keys() - ToolOptions.__optional_keys__):
        return f"`{unknown[0]}` is not an option; they are {', '.join(ToolOptions.__annotations__)}"
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        return "a name is 1 to 64 ASCII letters, digits, `_` or `-`; give one with name="
    if effect not in EFFECTS:
        return f'effect must be "read", "idempotent" or "write", not {effect!r}'
    for option, (wanted, is_valid) in _OPTION_RULES.items():
        if option in given and not is_valid(given[option]):
            return f"{option} must be {wanted}, not {given[option]!r}"
    if effect == "write" and given.get("retries"):
        return 'a write is never retried; if a repeat is harmless, say effect="idempotent"'
    if effect != "write" and "settle_after" in given:
        return "only a write can be in doubt, so only a write takes settle_after"
    if given.get("editable") and not given.get("approval"):
        return "only an approver can edit a call, so editable needs approval="
    if effect == "read" and "idempotency_key" in given:
        return "a read has no idempotency key, since it is always safe to repeat"
    return None


def _is_seconds(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def _is_names(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)


_OPTION_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "description": ("text", lambda value: isinstance(value, str)),
    "timeout": ("a number of seconds above zero", lambda value: _is_seconds(value) and value > 0),
    "settle_after": ("a number of seconds", _is_seconds),
    "retries": ("a whole number", lambda value: type(value) is int and value >= 0),
    "approval": ("True, False or a function", lambda v: isinstance(v, bool) or callable(v)),
    "editable": ("a list of argument names", _is_names),
    "idempotency_key": ("a field path or a function", lambda v: isinstance(v, str) or callable(v)),
}
