"""Pydantic's secret types, which have no place in a log.

Written as they are by default, they would reach a tool as asterisks. Written in full, they would
be in the log for anyone who can read it.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pydantic_core

from .errors import InvalidValue
from .hints import Scope, hints_within
from .instances import SCALARS, is_excluded, parts_of

_ADVICE = (
    "Secrets are refused, since the run's log would hold them. Give them to tools through `deps`:"
    " pass `deps=` when you open the runtime, and read `call.deps` in the tool"
)
_MAX_DEPTH = 200  # A deeper or circular value is refused when it is written.


class SecretRefused(InvalidValue):
    """A value or a type holds a secret."""


def holds_secret(value: object) -> bool:
    """Every model is checked, so a cheap scan comes first and `secrets_in` confirms a find."""
    kinds, pending, seen = _secret_types(), [value], set()
    while pending and kinds:
        item: Any = pending.pop()
        parts: Any = item
        if type(item) is not list:
            if isinstance(item, kinds):
                return any(secrets_in(value))
            if getattr(item, "__pydantic_extra__", True) is None:
                parts = vars(item).values()
            else:
                parts = [each for _, *pair in parts_of(item) for each in pair]
        for part in parts:
            if type(part) not in SCALARS and id(part) not in seen:
                seen.add(id(part))
                pending.append(part)
    return False


def secrets_in(value: object, path: str = "$", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each secret that serializing the value would meet, and where."""
    kinds = _secret_types()
    if not kinds or depth > _MAX_DEPTH:
        return
    if isinstance(value, kinds):
        yield path, value
        return
    for step, key, part in parts_of(value):
        if isinstance(key, kinds):
            yield path, key
        elif type(part) not in SCALARS and not is_excluded(type(value), key):
            yield from secrets_in(part, path + step, depth + 1)


def masked(value: object) -> object:
    """The value with asterisks for its secrets, which is how format 1 recorded it."""
    return pydantic_core.to_jsonable_python(value) if holds_secret(value) else value


def refusal_of(value: object) -> SecretRefused:
    """The error for a value with secrets. It shows the rest, which may be a write's receipt."""
    found = list(secrets_in(value))
    where = f" at {found[0][0]} ({type(found[0][1]).__name__})" if found else ""
    rest = ""
    with suppress(Exception):
        shown = pydantic_core.to_json(value)
        # A serializer of the model's own may write a secret out.
        texts = [pydantic_core.to_json(each.get_secret_value()).strip(b'"') for _, each in found]
        if found and found[0][0] != "$" and not any(text and text in shown for text in texts):
            rest = f". Without its secrets, the value is {shown.decode()[:4000]}"
    return SecretRefused(f"the value holds a secret{where}. {_ADVICE}{rest}")


def refuse_secret_type(hint: Any, scope: Scope, subject: str, output: bool = False) -> None:
    """An output's excluded fields are never written, so they may be secrets."""
    if kinds := _secret_types():
        for name, kind in hints_within(hint, scope, lambda *field: output and is_excluded(*field)):
            if issubclass(kind, kinds):
                where = f" in `{name}`" if name else ""
                raise SecretRefused(f"{subject} has a {kind.__name__}{where}. {_ADVICE}")


def _secret_types() -> tuple[type, ...]:
    module: Any = sys.modules.get("pydantic.types")
    try:
        return module.SecretStr, module.SecretBytes, module.Secret
    except AttributeError:  # No secret can exist until pydantic's types are imported.
        return ()
