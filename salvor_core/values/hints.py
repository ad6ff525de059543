"""Looking into type hints, without importing pydantic.

A `Scope` holds the local names that hints written as text may refer to, as when a class is defined
inside a function under `from __future__ import annotations`.
"""

import dataclasses
import operator
import types
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, NotRequired, Required

from typing_extensions import ReadOnly, is_typeddict

Scope = Mapping[str, Any]
NO_SCOPE: Scope = types.MappingProxyType({})

_QUALIFIERS = (Required, NotRequired, ReadOnly)


def hints_within(
    hint: Any, scope: Scope, skip: Callable[[Any, str], bool] = lambda cls, field: False
) -> Iterator[tuple[str, type]]:
    """Each class that a value of this type may hold, with the dotted name of its field."""
    seen: set[int] = set()

    def visit(hint: Any, name: str) -> Iterator[tuple[str, type]]:
        origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
        if isinstance(origin, type):
            yield name, origin
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from visit(argument, name)
        if id(origin) not in seen:
            seen.add(id(origin))
            for key, inner in _inner_hints(origin, scope).items():
                if not skip(origin, key):
                    yield from visit(inner, f"{name}.{key}".strip("."))

    return visit(hint, "")


def field_notes(cls: type, scope: Scope) -> dict[str, str]:
    """The text that each field of a class is annotated with, if it has any."""
    notes = {name: note_in(hint) for name, hint in _inner_hints(cls, scope).items()}
    return {name: note for name, note in notes.items() if note}


def note_in(hint: Any) -> str | None:
    """The text of `Annotated[int, "text"]` or `Annotated[int, Doc("text")]`. The outermost wins."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        for each in reversed(arguments[1:]):
            if isinstance(text := getattr(each, "documentation", each), str):
                return text
    if origin is Annotated or origin in _QUALIFIERS:
        return note_in(arguments[0])
    if origin in (typing.Union, types.UnionType):
        members = [each for each in arguments if each is not types.NoneType]
        return note_in(members[0]) if len(members) == 1 else None
    target = _alias_target(origin or hint)
    return None if target is None else note_in(target)


def typed_dict_keys(hint: Any, scope: Scope) -> tuple[dict[str, Any], set[str]]:
    """The type of each key of a `TypedDict`, generic or not, and the keys that may be left out."""
    cls = typing.get_origin(hint) or hint
    given = dict(zip(getattr(cls, "__parameters__", ()), typing.get_args(hint), strict=False))
    keys, optional = {}, set()
    for name, written in _resolved_fields(cls, scope).items():
        bare, qualifiers = _unqualified(written)
        keys[name] = _substituted(bare, given)
        # The class itself cannot see a qualifier in a hint that is written as text.
        if NotRequired in qualifiers or not (
            Required in qualifiers or name in cls.__required_keys__
        ):
            optional.add(name)
    return keys, optional


def with_lists(hint: Any) -> Any:
    """The hint with `list` for `Collection` and `Iterable`.

    Pydantic refuses the first, and checks the items of the second only as they are used, when a
    write may be half made.
    """
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    inner = tuple(map(with_lists, arguments))
    if origin is Collection or origin is Iterable:
        return types.GenericAlias(list, inner or Any)
    if all(map(operator.is_, inner, arguments)):
        return hint
    generic: Any = typing.Union if origin is types.UnionType else origin
    return generic[inner if len(inner) > 1 else inner[0]]


def _inner_hints(hint: Any, scope: Scope) -> dict[str, Any]:
    """The types of a class's fields by name. For a type alias, its target under the name `""`."""
    if not isinstance(hint, type):
        return {} if (target := _alias_target(hint)) is None else {"": target}
    with suppress(Exception):  # A name that cannot be resolved is reported where it is needed.
        if (fields := getattr(hint, "__pydantic_fields__", None)) is not None:
            computed = getattr(hint, "__pydantic_computed_fields__", {})
            hints = {name: _annotated(f.annotation, f.metadata) for name, f in fields.items()}
            return hints | {name: field.return_type for name, field in computed.items()}
        if dataclasses.is_dataclass(hint) or is_typeddict(hint) or issubclass(hint, tuple):
            return _resolved_fields(hint, scope)
    return {}


def _resolved_fields(cls: type, scope: Scope) -> dict[str, Any]:
    names = dict(scope) if "<locals>" in cls.__qualname__ else {}
    for base in reversed(cls.__mro__):
        names |= {name: inner for name, inner in vars(base).items() if isinstance(inner, type)}
    return typing.get_type_hints(cls, None, names | {cls.__name__: cls}, include_extras=True)


def _alias_target(hint: Any) -> Any:
    """What a `NewType` or a `type` statement stands for, or else None."""
    with suppress(Exception):
        return getattr(hint, "__supertype__", None) or hint.__value__
    return None


def _unqualified(hint: Any) -> tuple[Any, list[Any]]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is not Annotated and origin not in _QUALIFIERS:
        return hint, []
    bare, qualifiers = _unqualified(arguments[0])
    return _annotated(bare, arguments[1:]), [origin, *qualifiers]


def _annotated(hint: Any, notes: Sequence[Any]) -> Any:
    return Annotated[hint, *notes] if notes else hint


def _substituted(hint: Any, given: Mapping[Any, Any]) -> Any:
    if isinstance(hint, typing.TypeVar):
        return given.get(hint, hint)
    # A bare generic class has parameters too, which are its own.
    if given and typing.get_origin(hint) and (variables := getattr(hint, "__parameters__", ())):
        return hint[tuple(given.get(each, each) for each in variables)]
    return hint
