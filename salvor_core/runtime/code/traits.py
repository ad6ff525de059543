"""Reading what a piece of code is, and what it is bound to. `namesakes` compares the results.

A program is made of *pieces*: a flow, a model client, a tool's function, its approval rule. A
piece that a factory made has *variables*: what it holds by a closure, a default, a partial or its
`self`. A function that is defined at the top of a module has none, since there is only one of it.

Each variable is searched for plain values, such as the key in an HTTP client's headers. One that
cannot be searched to the end is *opaque*.
"""

from __future__ import annotations

import hashlib
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum
from functools import partial
from itertools import islice
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple
from uuid import UUID

from ...graph import Graph
from ...specs import Agent, Tool
from ...values import brief, to_json
from .agent_definitions import code_of
from .flow import Flow

_TEXT = (str, bytes, PurePath, UUID)
_NUMBERS = (int, float, Decimal, Enum, type(None))
_CALLABLES = (FunctionType, MethodType, BuiltinMethodType, partial)
_PROGRAMS = (Agent, Tool, Flow, Graph)
_CONTAINERS = (dict, list, tuple, set, frozenset)
_MOST_VALUES, _MOST_OBJECTS = 200, 2000  # In one variable.

# Locks, connection pools, clocks and the like: they change by themselves, and are nobody's account.
_MACHINERY = frozenset(
    {"_asyncio", "_contextvars", "_queue", "_thread", "anyio", "asyncio", "concurrent", "datetime"}
    | {"http", "httpcore", "itertools", "logging", "multiprocessing", "queue", "random", "re"}
    | {"salvor_core", "ssl", "threading", "typing", "urllib3", "weakref", "zoneinfo"}
)


class Piece(NamedTuple):
    """One function or object of a program, named by its place there."""

    name: str
    code: object
    owners: tuple[object, ...]  # The agents and the tool that it is part of.


@dataclass
class Contents:
    """What was found in one variable, by the path that leads to it."""

    values: dict[str, str] = field(default_factory=dict)
    functions: list[tuple[str, FunctionType]] = field(default_factory=list)
    opaque: bool = False


def pieces_of(name: str, part: object, owners: tuple[object, ...] = ()) -> Iterator[Piece]:
    inside = (*owners, part)
    if isinstance(part, Agent):
        if part.client is not None:
            yield Piece(f"{name} client", part.client, inside)
        if isinstance(part.fallback, Agent):
            yield from pieces_of(f"{name} fallback", part.fallback, inside)
        for role, function in (("instructions", part.instructions), ("history", part.history)):
            if callable(function):
                yield Piece(f"{name} {role}", function, inside)
        for tool_name, tool in part.tools.items():
            yield from pieces_of(f"{name} tool {tool_name}", tool, inside)
    elif isinstance(part, Graph):
        for each in part.attached:
            yield from pieces_of(f"{name} {getattr(each, 'name', '')}", each, inside)
    elif isinstance(part, Flow):
        yield Piece(name, part.function, inside)
    elif isinstance(part, Tool) and (tool := code_of(part)).agent is not None:
        yield from pieces_of(name, tool.agent, inside)
    elif isinstance(part, Tool):
        if part.hands_off_to is not None:  # It is only a name.
            return
        yield Piece(name, getattr(tool, "__wrapped__", tool), (*owners, tool))
        # A `@tool` also has its approval rule, its key function and `reconcile`.
        for role, companion in getattr(tool, "_companions", {}).items():
            yield Piece(f"{name} {role}", companion.function.call, (*owners, tool))
    else:
        yield Piece(name, part, owners)


def variables_of(piece: Piece) -> dict[str, object]:
    code = piece.code
    return dict(_held_by(code)) if isinstance(code, _CALLABLES) else {"self": code}


def search(variable: object) -> Contents:
    found, seen = Contents(), dict[int, object]()
    # `fixed` is false where a value can be changed, since a number there is often just a counter.
    queue = deque([("", variable, True)])
    while queue:
        path, value, fixed = queue.popleft()
        if isinstance(value, _TEXT) or (isinstance(value, _NUMBERS) and fixed):
            found.values[path] = repr(value)
        elif isinstance(value, type | ModuleType):
            found.values[path] = value.__name__
        elif not (isinstance(value, _NUMBERS) or id(value) in seen or _is_machinery(value)):
            seen[id(value)] = value
            if isinstance(value, FunctionType):
                found.functions.append((path, value))
            elif not (path or isinstance(value, (*_CALLABLES, *_PROGRAMS, *_CONTAINERS))):
                found.values[path] = type(value).__qualname__
            held = _held_by(value)
            found.opaque |= not held and _is_sealed(value)
            frozen = fixed and _is_frozen(value)
            for key, item in held:
                is_id = key.lower().rpartition("_")[2] == "id"
                queue.append((f"{path}.{key or 'code'}", item, frozen or is_id))
        if queue and (len(found.values) >= _MOST_VALUES or len(seen) >= _MOST_OBJECTS):
            found.opaque = True
            break
    return found


def functions_of(name: str, part: object) -> dict[str, str]:
    """Where each function of a part is defined, and what it does."""
    traits = {}
    for piece in pieces_of(name, part):
        if not isinstance(piece.code, _CALLABLES):
            traits[piece.name] = type(piece.code).__qualname__
        for path, function in search(piece.code).functions:
            traits[piece.name + path] = place = place_of(function)
            # Named for its place, so that a function that is elsewhere anyway may still be edited.
            traits[f"{piece.name}{path} body of {place}"] = digest(_instructions(function.__code__))
    return {shown(name): value for name, value in traits.items()}


def cells_of(function: FunctionType) -> dict[str, object]:
    """The variables in a function's closure."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return found


def place_of(function: object) -> str:
    if not isinstance(function, FunctionType):
        return type(function).__qualname__
    return f"{module_name(function.__globals__)}:{function.__code__.co_qualname}"


def module_name(namespace: Mapping[str, Any]) -> str:
    """A script is `__main__` in one process and a module in the next, so its file stands for it."""
    name = str(namespace.get("__name__"))
    return PurePath(namespace.get("__file__") or name).stem if name == "__main__" else name


def shown(name: str) -> str:
    return str(to_json(brief(name, 300)))


def digest(values: object) -> str:
    """Short on purpose: it tells candidates apart, and is too little to recover a key from."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:8]


def _held_by(value: object) -> list[tuple[str, object]]:
    if isinstance(value, FunctionType):
        return [] if _is_only_one(value) else _closure_of(value)
    if isinstance(value, MethodType):
        return [("method", value.__func__), ("self", value.__self__)]
    if isinstance(value, BuiltinMethodType):
        return [("self", value.__self__)]
    if isinstance(value, partial):
        return [("function", value.func), ("arguments", value.args), *value.keywords.items()]
    if isinstance(value, dict):
        items = list(islice(value.items(), _MOST_OBJECTS))
        return [(str(key), item) for key, item in items if isinstance(key, str | int)]
    if isinstance(value, set | frozenset):
        value = sorted((item for item in list(value) if isinstance(item, _TEXT)), key=repr)
    if isinstance(value, list | tuple):
        return [(str(index), item) for index, item in enumerate(value[:_MOST_OBJECTS])]
    if isinstance(value, _PROGRAMS):
        pieces = [(piece.name.strip(), piece.code) for piece in pieces_of("", value)]
        if all(code is not value for _, code in pieces):
            return pieces
    return _attributes_of(value)


def _closure_of(function: FunctionType) -> list[tuple[str, object]]:
    """What a function holds by its closure and by its defaults."""
    names = reversed(function.__code__.co_varnames[: function.__code__.co_argcount])
    defaults = zip(names, reversed(function.__defaults__ or ()), strict=False)
    return [*cells_of(function).items(), *defaults, *(function.__kwdefaults__ or {}).items()]


def _attributes_of(value: object) -> list[tuple[str, object]]:
    """Read without running any of the object's own code."""
    found: dict[str, object] = {}
    with suppress(AttributeError):
        found |= object.__getattribute__(value, "__dict__")
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return [(str(name), item) for name, item in found.items()]


def _is_only_one(function: FunctionType) -> bool:
    """Whether this is what its module defines under its name, perhaps inside decorators."""
    defined: object = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        defined = getattr(defined, "__dict__", {}).get(name)
    for _ in range(16):
        if defined is function or defined is None:
            break
        defined = getattr(defined, "__dict__", {}).get("__wrapped__")
    return defined is function


def _is_machinery(value: object) -> bool:
    if isinstance(value, _PROGRAMS):
        return False
    kind = type(value)
    is_scripted = any(base.__module__.startswith("salvor_core.testing") for base in kind.__mro__)
    return is_scripted or kind in (object, deque) or kind.__module__.partition(".")[0] in _MACHINERY


def _is_sealed(value: object) -> bool:
    """Whether it keeps its state where Python cannot read it, as a database connection does."""
    if isinstance(value, (*_CALLABLES, *_CONTAINERS)):
        return False
    return not (type(value).__dictoffset__ or hasattr(type(value), "__slots__"))


def _is_frozen(value: object) -> bool:
    options = getattr(type(value), "__dataclass_params__", None)
    if isinstance(value, Tool) and not hasattr(value, "__wrapped__") and value.agent is None:
        return False  # An object of its own class, with attributes like any other.
    return isinstance(value, (*_CALLABLES, *_PROGRAMS, tuple)) or getattr(options, "frozen", False)


def _instructions(code: object) -> object:
    """What a function does, without its line numbers."""
    if isinstance(code, CodeType):
        return code.co_code, code.co_names, [_instructions(each) for each in code.co_consts]
    return sorted(map(repr, code)) if isinstance(code, frozenset) else code
