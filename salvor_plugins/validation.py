"""Tables of settings as strict pydantic models, with errors that name the key at fault.

Importing pydantic is slow, so import this module only once there is a table to check.
Errors never quote text from a table, since it may be a credential under the wrong key.
"""

import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, WrapValidator, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from salvor_core import InvalidValue
from salvor_core.toolkit import brief

from .urls import is_http_url

# Our words for pydantic's errors. A field with `must_be` brings its own.
_WANTED = {
    "string_type": "text",
    "bool_type": "true or false",
    "list_type": "a list",
    "dict_type": "a table",
    "model_type": "a table",
}


class Table(BaseModel):
    """Unknown keys are refused, nothing is converted, and a null counts as left out."""

    model_config = ConfigDict(strict=True, hide_input_in_errors=True, defer_build=True)

    @classmethod
    def read(cls, value: object, key: str = "") -> Self:
        """Raise `InvalidValue` for the first mistake. `key` is the table's place in its file."""
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise InvalidValue(_explain(error.errors()[0], key)) from None

    def given(self) -> dict[str, Any]:
        """The keys that the table had, with their values."""
        return {name: value for name, value in self if name in self.model_fields_set}

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: object) -> object:
        if not isinstance(table, Mapping):
            return table
        for name in map(str, table):
            if name not in cls.model_fields:
                context = {"name": brief(name), "advice": suggest(name, cls.model_fields)}
                raise PydanticCustomError("unknown_key", "Unknown key", context)
        return {name: _as_parsed(value) for name, value in table.items() if value is not None}


def _as_parsed(value: object) -> object:
    """Settings written in Python may have a tuple or any mapping, which strict mode refuses."""
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, tuple) else value


def must_be(wanted: str, test: Callable[[Any], object] = lambda _: True) -> WrapValidator:
    """Say in words what a field takes. `test` is a further check, for a value of the right type."""

    def validate(value: object, check_type: Callable[[object], object]) -> object:
        try:
            check_type(value)
            if test(value):
                return value  # As it was written: pydantic would turn 3 into 3.0.
        except ValidationError:
            pass
        raise PydanticCustomError("must_be", "Input should be {wanted}", {"wanted": wanted})

    return WrapValidator(validate)


def number(wanted: str, test: Callable[[float], bool]) -> WrapValidator:
    """Even strict mode takes a `Decimal` for a float, and timers cannot use one."""
    return must_be(wanted, lambda value: isinstance(value, int | float) and test(value))


def whole(low: int, high: int) -> WrapValidator:
    limit = f" to {high:,}" if high < 2**63 else ""
    return must_be(f"a whole number from {low}{limit}", lambda value: low <= value <= high)


def one_of(*choices: str) -> WrapValidator:
    listed = ", ".join(f'"{choice}"' for choice in choices)
    return must_be(f"one of {listed}", choices.__contains__)


def is_identifier(text: str) -> bool:
    return text.isascii() and text.isidentifier()


Number = Annotated[
    float, number("a number that is not negative", lambda value: 0 <= value <= sys.float_info.max)
]
Seconds = Annotated[
    float, number("a number of seconds above 0 and below 1e9", lambda value: 0 < value < 1e9)
]
Variable = Annotated[
    str, must_be("the name of an environment variable, not its value", is_identifier)
]
Url = Annotated[str, must_be("an http:// or https:// URL", is_http_url)]


def suggest(name: str, known: Iterable[str]) -> str:
    """What to say after a name that is not among `known`."""
    from difflib import get_close_matches

    names = sorted(known)
    if close := get_close_matches(name[:100].lower(), names, 1, cutoff=0.65):
        return f"did you mean `{brief(close[0])}`?"
    return f"the choices are {brief(', '.join(names), 300)}" if names else "there are none"


def _explain(error: ErrorDetails, key: str) -> str:
    context = error.get("ctx", {})
    for step in error["loc"]:
        key += f"[{step}]" if isinstance(step, int) else f".{brief(step)}"
    if error["type"] == "unknown_key":
        key += f".{context['name']}"
        return f"unknown key `{key.removeprefix('.')}`; {context['advice']}"
    subject = f"`{key.removeprefix('.')}`" if key else "the top level"
    if error["type"] == "missing":
        return f"{subject} is missing"
    if wanted := context.get("wanted") or _WANTED.get(error["type"]):
        return f"{subject} must be {wanted}, but it is {_describe(error['input'], wanted)}"
    return f"{subject} is not valid: {error['msg']}"


def _describe(value: object, wanted: str) -> str:
    """What a wrong value is. Only a number is shown, and only where a number was wanted."""
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    if isinstance(value, int | float):
        shown = "number" in wanted and not 2**70 < abs(value) < math.inf
        return repr(value) if shown else "a number"
    if isinstance(value, str):
        if not value.strip():
            return "blank"
        if "number" in wanted or wanted == "true or false":
            return "text in quotes"
        return "text" if wanted in ("a list", "a table") else "some other text"
    if isinstance(value, Mapping):
        return "a table"
    return "a list" if isinstance(value, list | tuple) else f"a {type(value).__name__}"
