"""From a tool's JSON input to the arguments of its function, and of the functions beside it."""

import enum
from collections.abc import Mapping, Sequence
from functools import cached_property
from inspect import Parameter
from typing import Annotated, Any

from ..specs import ToolCall
from ..values import InvalidValue, Json, Typed, TypedFields, check_names, to_json
from .functions import Function

_BY_KEYWORD = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class Arguments:
    """The parameters of a tool's function. Their types are not resolved until they are needed."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.subject = f"input for {function.title}"
        if starred := function.named(Parameter.VAR_POSITIONAL):
            raise InvalidValue(
                f"{function.title} takes *{starred[0]}, which no input can fill. Take a list"
                " instead; if a decorator hides the parameters, have it use functools.wraps."
            )
        self.positional = function.named(Parameter.POSITIONAL_ONLY)
        self.rest = next(iter(function.named(Parameter.VAR_KEYWORD)), None)
        first = next(iter(function.parameters), None)
        self.unbound = first == "self" and function.parameters[first].annotation is Parameter.empty
        if self.positional and not self.unbound:
            others = [name for name in function.parameters if name not in (self.whole, *self.calls)]
            if self.whole and (unfilled := [n for n in others if function.is_required(n)]):
                raise InvalidValue(
                    f"`{self.whole}` is positional-only, so it receives the whole input of"
                    f" {function.title} and leaves nothing for `{unfilled[0]}`. Remove the `/`."
                )

    @cached_property
    def calls(self) -> list[str]:
        """The parameters that receive the `ToolCall`."""
        return [name for name in self.function.parameters if self.function.takes_call(name)]

    @cached_property
    def whole(self) -> str | None:
        """The parameter that receives the whole input."""
        return next((name for name in self.positional if name not in self.calls), None)

    @cached_property
    def keywords(self) -> list[str]:
        return [name for name in self.function.named(*_BY_KEYWORD) if name not in self.calls]

    def parse(self, input: Json) -> dict[str, Any]:
        """Fresh values by parameter name. Those that the input leaves out keep their defaults."""
        typed = self._typed
        if self.whole:
            if input is None and not self.function.is_required(self.whole):
                return {self.whole: self.function.parameters[self.whole].default}
            return {self.whole: typed.parse(input, self.subject)}
        if input is None or not (self.keywords or self.rest):
            input = {}
        values: dict[str, Any] = typed.parse(input, self.subject)
        if self.rest:
            others = {key: value for key, value in input.items() if key not in self._reserved}
            values = self._typed_rest.parse(others, self.subject) | values
        return values

    def check_names(self, input: Json, exact: bool) -> None:
        """See `Tool.check_names`."""
        if not self.rest:
            check_names(input, self._typed.schema, exact, self.subject)

    def shown(self, input: Json) -> Json:
        """See `Tool.arguments`."""
        values = self.parse(input)
        return to_json(values[self.whole] if self.whole else self.defaults() | values)

    def input_of(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """The input for a call written in Python. The `ToolCall` is not the caller's to give."""
        names = [self.whole] if self.whole else self.function.named(Parameter.POSITIONAL_OR_KEYWORD)
        names = [name for name in names if name not in self.calls]
        if len(args) > len(names) or (self.whole and kwargs):
            listed = ", ".join(names) or "none"
            raise InvalidValue(f"{self.function.title} was given too many arguments ({listed})")
        if self.whole:
            return args[0] if args else None
        given = dict(zip(names, args, strict=False))
        if twice := given.keys() & kwargs.keys():
            raise InvalidValue(f"{self.function.title} was given `{min(twice)}` twice")
        return {**given, **kwargs}

    def parse_output(self, output: Json) -> Any:
        """A recorded output as the type that the function is declared to return."""
        typed = self._typed_output
        return typed.parse(output, f"the output of {self.function.title}") if typed else output

    def spread(self, values: dict[str, Any], call: ToolCall) -> tuple[list[Any], dict[str, Any]]:
        kwargs = values | dict.fromkeys(self.calls, call)
        return [kwargs.pop(n) for n in self.positional if n in kwargs], kwargs

    def defaults(self) -> dict[str, Any]:
        parameters = self.function.parameters
        return {n: parameters[n].default for n in self.keywords if not self.function.is_required(n)}

    def schema(self, descriptions: dict[str, str]) -> Json:
        schema = to_json(self._typed.schema)
        defaults = self.defaults()
        for name, part in [(self.whole, schema)] if self.whole else schema["properties"].items():
            if descriptions.get(name) and not self._has_own_description(name):
                part["description"] = descriptions[name]
            if name in defaults and _is_constant(defaults[name]):
                part["default"] = defaults[name]
        if self.rest:
            rest = self._typed_rest.schema
            if "$defs" in rest:
                raise InvalidValue(f"**{self.rest} of {self.function.title} has a recursive type")
            schema["additionalProperties"] = rest.get("additionalProperties", True)
        return to_json(schema)

    @cached_property
    def _typed(self) -> Typed[Any]:
        if self.unbound:
            raise InvalidValue(f"{self.function.title} is a method; take it from an instance")
        if self.whole:
            return Typed(self._hint(self.whole))
        optional = {name for name, default in self.defaults().items() if not _is_field(default)}
        fields = {name: self._hint(name) for name in self.keywords}
        return TypedFields(fields, optional, f"a parameter of {self.function.title}")

    @cached_property
    def _typed_output(self) -> Typed[Any] | None:
        hint = self.function.return_hint()
        return None if hint in (Any, object) else Typed(hint)

    @cached_property
    def _typed_rest(self) -> Typed[dict[str, Any]]:
        assert self.rest
        return Typed(dict[str, self.function.hint(self.rest)])  # type: ignore[misc]

    @cached_property
    def _reserved(self) -> set[str]:
        aliases = self._typed.schema["properties"]
        return {*aliases, *self.keywords, *self.calls, *self.function.fixed}

    def _hint(self, name: str) -> Any:
        hint, default = self.function.hint(name), self.function.parameters[name].default
        return Annotated[hint, default] if _is_field(default) else hint

    def _has_own_description(self, name: str) -> bool:
        notes = getattr(self._hint(name), "__metadata__", ()) if name in self.keywords else ()
        return any(getattr(note, "description", None) for note in notes)


class Companion:
    """An approval predicate, key function or probe. It gets those arguments that it names."""

    def __init__(self, function: Function, of: Arguments) -> None:
        self.function, self._of = function, of
        self._positional = function.named(Parameter.POSITIONAL_ONLY)
        self._names = function.named(Parameter.POSITIONAL_ONLY, *_BY_KEYWORD)
        known = of.function.parameters
        self.calls = {
            name
            for name in self._names
            if function.takes_call(name)
            or name in of.calls
            or (name == "call" and name not in known)
        }
        wanted = [name for name in self._names if name not in self.calls]
        if of.unbound and wanted[:1] == ["self"]:
            del wanted[0]
        # Next to a tool that takes its input whole, the first parameter may have any name.
        self._whole = wanted.pop(0) if wanted and of.whole else None
        for name in wanted:
            if function.is_required(name) and name not in known and not of.rest:
                offered = ", ".join(f"`{name}`" for name in known) or "none"
                raise InvalidValue(
                    f"{function.title} takes `{name}`, which is not among the tool's parameters"
                    f" ({offered})"
                )

    def spread(self, input: Json, call: ToolCall) -> tuple[list[Any], dict[str, Any]]:
        values = self._of.defaults() | self._of.parse(input)
        if self._whole and self._of.whole:
            values[self._whole] = values.pop(self._of.whole)
        if not self.function.named(Parameter.VAR_KEYWORD):
            values = {name: values[name] for name in self._names if name in values}
        values |= dict.fromkeys(self.calls, call)
        return [values.pop(name) for name in self._positional if name in values], values


def _is_field(default: object) -> bool:
    """Whether this is pydantic's `Field(...)`, asked without importing it."""
    return type(default).__module__ == "pydantic.fields"


def _is_constant(default: object) -> bool:
    """Other defaults, such as today's date, could differ between processes and change the hash."""
    if isinstance(default, list | tuple):
        return all(map(_is_constant, default))
    if isinstance(default, dict):
        return all(map(_is_constant, (*default, *default.values())))
    if isinstance(default, enum.Enum):
        return _is_constant(default.value)
    return default is None or isinstance(default, str | int | float)
