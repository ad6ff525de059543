"""Checks a table of settings against its shape, and names the key at fault.

A shape is a `Kind`, a dict of known keys, a list of one shape, or a `MapOf`. Text that has the
wrong type or form is never quoted, since it may be a credential.
"""

import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from salvor_core import InvalidValue
from salvor_core.toolkit import brief


class Kind(NamedTuple):
    name: str
    accepts: Callable[[Any], object]


class MapOf(NamedTuple):
    """A table whose keys are the user's own."""

    values: "Shape"


Shape: TypeAlias = "Kind | MapOf | Mapping[str, Shape] | list[Shape]"

TEXT = Kind("text", lambda value: isinstance(value, str))
BOOLEAN = Kind("true or false", lambda value: isinstance(value, bool))
TABLE = Kind("a table", lambda value: isinstance(value, Mapping))
NUMBER = Kind(
    "a number that is not negative",
    lambda value: type(value) in (int, float) and 0 <= value <= sys.float_info.max,
)
SECONDS = Kind(
    "a number of seconds above 0 and below 1e9",
    lambda value: NUMBER.accepts(value) and 0 < value < 1e9,
)
VARIABLE = Kind(
    "the name of an environment variable, not its value",
    lambda value: isinstance(value, str) and value.isascii() and value.isidentifier(),
)


def _is_url(value: object) -> bool:
    from urllib.parse import urlsplit

    if not isinstance(value, str) or not value.isprintable() or " " in value:
        return False
    try:
        parts = urlsplit(value)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


URL = Kind("an http:// or https:// URL", _is_url)


def whole(low: int, high: int) -> Kind:
    return Kind(
        f"a whole number from {low} to {high:,}" if high < 2**63 else f"a whole number from {low}",
        lambda value: type(value) is int and low <= value <= high,
    )


def one_of(*choices: str) -> Kind:
    listed = ", ".join(f'"{choice}"' for choice in choices)
    return Kind(f"one of {listed}", lambda value: value in choices)


def checked(value: object, shape: Shape, key: str = "") -> Any:
    """Return `value` without the known keys that are null, or raise `InvalidValue`."""
    if isinstance(shape, Kind):
        if not shape.accepts(value):
            raise _mismatch(key, shape.name, value)
        return value
    if isinstance(shape, list):
        if not isinstance(value, list | tuple):
            raise _mismatch(key, "a list", value)
        return [checked(item, shape[0], f"{key}[{i}]") for i, item in enumerate(value)]
    if not isinstance(value, Mapping):
        raise _mismatch(key, "a table", value)
    prefix = f"{key}." if key else ""
    if isinstance(shape, MapOf):
        return {k: checked(v, shape.values, prefix + brief(str(k))) for k, v in value.items()}
    for name in value:
        if name not in shape:
            raise InvalidValue(f"unknown key `{prefix}{brief(name)}`; {suggest(name, shape)}")
    return {k: checked(v, shape[k], prefix + k) for k, v in value.items() if v is not None}


def suggest(name: str, known: Iterable[str]) -> str:
    """What to say after a name that is not among `known`."""
    from difflib import get_close_matches

    names = sorted(known)
    if close := get_close_matches(name[:100].lower(), names, 1, cutoff=0.65):
        return f"did you mean `{brief(close[0])}`?"
    return f"the choices are {brief(', '.join(names), 300)}" if names else "there are none"


def _mismatch(key: str, wanted: str, value: object) -> InvalidValue:
    subject = f"`{key}`" if key else "the top level"
    return InvalidValue(f"{subject} must be {wanted}, but it is {_describe(value, wanted)}")


def _describe(value: object, wanted: str) -> str:
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    if isinstance(value, int | float):
        shown = "number" in wanted and not 2**70 < abs(value) < math.inf
        return repr(value) if shown else "a number"
    if isinstance(value, str):
        if not value.strip():
            return "blank"
        if "number" in wanted or wanted == BOOLEAN.name:
            return "text in quotes"
        return "text" if wanted in ("a list", "a table") else "some other text"
    if isinstance(value, Mapping):
        return "a table"
    return "a list" if isinstance(value, list | tuple) else f"a {type(value).__name__}"
