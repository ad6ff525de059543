"""Turning a tool's JSON input into arguments, for its function and for its companions."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from inspect import Parameter
from typing import Annotated, Any

from ..specs import ToolCall
from ..values import (
    Form,
    InvalidValue,
    Json,
    Typed,
    TypedFields,
    TypedOutput,
    check_intact,
    is_plain,
    spell_out,
    to_json,
)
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
        self._starred = next(iter(function.named(Parameter.VAR_KEYWORD)), None)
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
        """The parameters that take a key of the input, and the keys of an unpacked `TypedDict`."""
        named = [name for name in self.function.named(*_BY_KEYWORD) if name not in self.calls]
        return [*named, *self._unpacked_keys]

    @cached_property
    def rest(self) -> str | None:
        """The parameter that receives the keys that no other takes."""
        return None if self._unpacked else self._starred

    @cached_property
    def omissible(self) -> set[str]:
        """The unpacked keys that may be left out. They have no default, so they stay absent."""
        return self._unpacked[1] if self._unpacked else set()

    def parse(self, input: Json) -> dict[str, Any]:
        """Validate an input, and return new values by parameter name.

        A parameter that the input leaves out is absent, so that the function's default applies.
        """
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
        names = self._simple_names
        if names is None or not (isinstance(input, dict) and input.keys() <= names):
            self._typed.check_names(input, exact, self.subject, self._form)

    def check_values(self, given: object, input: Json) -> None:
        """See `Tool.check_values`."""
        if not is_plain(given, input) and (self.whole or self.keywords or self.rest):
            try:
                values = self.parse(input)
            except InvalidValue:
                # If a name is misspelt, report that and not the missing one.
                self.check_names(input, False)
                raise
            parsed = values[self.whole] if self.whole else values
            check_intact(given, input, self.subject, self._form, parsed)

    def shown(self, input: Json) -> Json:
        """See `Tool.arguments`."""
        values = self.parse(input)
        if self.whole:
            shown = spell_out(values[self.whole], self._form, input)
        else:
            present = [n for n in self.keywords if n in values or n not in self.omissible]
            values = dict.fromkeys(present) | self.defaults() | values
            shown = spell_out(values, self._form, input)
        return to_json(shown)

    @cached_property
    def makes_defaults(self) -> bool:
        return self._typed.form.makes_defaults

    def fill_defaults(self, input: Json) -> Json | None:
        """See `Tool.fill_defaults`."""
        if input is None and self.whole:
            return None
        return self._typed.fill_defaults({} if input is None else input)

    def input_of(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """The input for a call with Python arguments, which do not include the `ToolCall`."""
        if withheld := self.output.withheld:  # Refuse now, before the call has had any effect.
            raise InvalidValue(
                f"ctx.call cannot rebuild the output of {self.function.title}: its field"
                f" `{withheld[0]}` is excluded, so it is not recorded. Remove `exclude` from the"
                " field, or use ctx.tool_call, which gives the rest as JSON."
            )
        names = [self.whole] if self.whole else self._by_position
        if len(args) > len(names) or (self.whole and kwargs):
            listed = ", ".join(names) or "none"
            raise InvalidValue(f"{self.function.title} was given too many arguments ({listed})")
        if self.whole:
            return args[0] if args else None
        given = dict(zip(names, args, strict=False))
        if twice := given.keys() & kwargs.keys():
            raise InvalidValue(f"{self.function.title} was given `{min(twice)}` twice")
        given |= kwargs
        if not (aliases := self._aliases):
            return given
        if twice := {name for name in aliases if name in given and aliases[name] in given} - {
            *aliases.values()
        }:
            raise InvalidValue(f"{self.function.title} was given `{min(twice)}` twice")
        return {aliases.get(name, name): value for name, value in given.items()}

    def parse_output(self, output: Json) -> Any:
        """A recorded output as the type that the function is declared to return."""
        return self.output.build(output, f"the output of {self.function.title}")

    @cached_property
    def output(self) -> TypedOutput[Any]:
        return TypedOutput(self.function.return_hint(), self.function.scope)

    def spread(self, values: dict[str, Any], call: ToolCall) -> tuple[list[Any], dict[str, Any]]:
        kwargs = values | dict.fromkeys(self.calls, call)
        return [kwargs.pop(n) for n in self.positional if n in kwargs], kwargs

    def defaults(self) -> dict[str, Any]:
        named = (name for name in self.keywords if name not in self._unpacked_keys)
        parameters = self.function.parameters
        return {n: parameters[n].default for n in named if not self.function.is_required(n)}

    def schema(self, descriptions: dict[str, str], notes: bool) -> Json:
        self._refuse_secrets()
        schema = self._typed.schema_with_notes() if notes else to_json(self._typed.schema)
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
            return Typed(self._hint(self.whole), self.function.scope)
        optional = {name for name, default in self.defaults().items() if not _is_field(default)}
        fields = {name: self._hint(name) for name in self.keywords}
        title = f"a parameter of {self.function.title}"
        return TypedFields(fields, optional | self.omissible, title, self.function.scope)

    @cached_property
    def _unpacked(self) -> tuple[dict[str, Any], set[str]] | None:
        return self.function.unpacked(self._starred) if self._starred else None

    @cached_property
    def _unpacked_keys(self) -> dict[str, Any]:
        keys = self._unpacked[0] if self._unpacked else {}
        taken = {*self.function.named(*_BY_KEYWORD), *self.function.fixed}
        return {name: hint for name, hint in keys.items() if name not in taken}

    @cached_property
    def _form(self) -> Form:
        self._refuse_secrets()
        if not self.rest or self.whole:
            return self._typed.form
        (named,) = self._typed.form.members
        return replace(named, rest=self._typed_rest.form.members[0].rest, reserved=self._reserved)

    @cached_property
    def _simple_names(self) -> set[str] | None:
        """The parameter names, if checking an input's top-level keys is enough, or else None.

        It is enough when no parameter has an alias or a type with fields, as with most tools.
        """
        form = self._form
        if self.whole or self._aliases or any(each.fields for each in form.within[1:]):
            return None
        return set(self.keywords)

    @cached_property
    def _aliases(self) -> dict[str, str]:
        """The input key of each parameter that has an alias."""
        fields = () if self.whole else self._form.members[0].fields or ()
        return {
            each.name: each.spellings[0] if len(each.reads[0]) == 1 else each.writes[0]
            for each in fields
            if (each.name,) not in each.reads
        }

    @cached_property
    def _by_position(self) -> list[str]:
        names = self.function.named(Parameter.POSITIONAL_OR_KEYWORD)
        return [name for name in names if name not in self.calls]

    @cached_property
    def _typed_rest(self) -> Typed[dict[str, Any]]:
        assert self.rest
        hint = self.function.hint(self.rest)
        return Typed(dict[str, hint], self.function.scope)  # type: ignore[valid-type]

    @cached_property
    def _reserved(self) -> set[str]:
        fields = self._typed.form.members[0].fields or ()
        aliases = (key for each in fields for key in each.spellings)
        return {*aliases, *self.keywords, *self.calls, *self.function.fixed}

    def _refuse_secrets(self) -> None:
        title = self.function.title
        self._typed.refuse_secrets(
            f"the input of {title}" if self.whole else f"a parameter of {title}"
        )
        if self.rest:
            self._typed_rest.refuse_secrets(f"**{self.rest} of {title}")
        self.output.refuse_secrets(f"the output of {title}")

    def _hint(self, name: str) -> Any:
        if name in self._unpacked_keys:
            return self._unpacked_keys[name]
        hint, default = self.function.hint(name), self.function.parameters[name].default
        return Annotated[hint, default] if _is_field(default) else hint

    def _has_own_description(self, name: str) -> bool:
        notes = getattr(self._hint(name), "__metadata__", ()) if name in self.keywords else ()
        return any(getattr(note, "description", None) for note in notes)


class Companion:
    """A function that goes with a tool: its approval predicate, key function or probe.

    It is passed only those of the tool's arguments that it has parameters for.
    """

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
        # If the tool takes its whole input as one value, the first parameter may have any name.
        self._whole = wanted.pop(0) if wanted and of.whole else None
        for name in wanted:
            if not function.is_required(name) or name in known or of.rest:
                continue
            if name in of.omissible:
                raise InvalidValue(
                    f"{function.title} takes `{name}`, which a call may omit. Give it a default"
                )
            if name not in of.keywords:
                offered = (
                    ", ".join(f"`{name}`" for name in dict.fromkeys([*known, *of.keywords]))
                    or "none"
                )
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
    """Whether a default is the same in every process, so that it may go into the schema.

    A default such as today's date would change the agent's hash from one process to the next.
    """
    if isinstance(default, list | tuple):
        return all(map(_is_constant, default))
    if isinstance(default, dict):
        return all(map(_is_constant, (*default, *default.values())))
    if isinstance(default, enum.Enum):
        return _is_constant(default.value)
    return default is None or isinstance(default, str | int | float)
