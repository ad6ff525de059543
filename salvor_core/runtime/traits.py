"""Telling apart two pieces of code that go by one name.

A deploy changes code and keeps its name, so a run does not record what its code was. But when code
passed to `start` differs from what is registered under that name in the same process, it is not a
newer version: it is something else, such as another tenant's. The run then records which traits
differ, and a short digest of its own values for them. Registered code drives that run only if it
has those values.

A trait is a function's place or body, or a plain value that it is bound to: by a closure, a
default, a partial or an object. Only traits that both sides have are compared.
"""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from functools import partial
from itertools import islice
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from uuid import UUID

from ..log import Event, present
from ..specs import Agent, ConfigError, Tool
from ..values import Json, brief, to_json
from .definitions import code_of
from .flows import Flow

Part = tuple[str, object]  # A flow, an agent or a tool, after what it is called in its program.
Traits = Iterator[tuple[str, str]]

_TEXT = (str, bytes, PurePath, UUID)
_NUMBERS = (int, float, Decimal, Enum, type(None))
_DEPTH, _WIDTH, _MOST_RECORDED = 4, 32, 8
_REMEDY = "Drive it where its own code is registered, or pass that code to runtime.lend."


def distinguish(parts: Iterable[Part], rivals: Callable[[object], list[object]]) -> Json:
    """What a run must record about its code, if anything.

    `rivals` gives the registered code that could take a part's place. For an agent, that may be a
    mapping of tools.
    """
    differing: dict[str, str] = {}
    source = None
    for label, code in parts:
        if isinstance(code, Flow):
            source = _importable_place(code)
        if others := [rival for rival in rivals(code) if not _is_part_of(rival, code)]:
            own = dict(_of_part(label, code))
            for rival in others:
                differing |= {k: own[k] for k, v in _of_part(label, rival) if own.get(k, v) != v}
    names = sorted(differing, key=lambda name: (len(name), name))[:_MOST_RECORDED]
    digest = _digest([differing[name] for name in names]) if names else None
    return present(source=source, traits=names or None, digest=digest) or None


def require_same_code(head: Event, parts: Iterable[Part]) -> None:
    """Refuse registered code that is known not to be what the run was started with."""
    recorded, traits = head.payload["code"], dict[str, str]()
    for label, code in parts:
        if "traits" in recorded:
            traits |= _of_part(label, code)
        if isinstance(code, Flow) and _is_another_flow(recorded.get("source"), code):
            raise ConfigError(
                f"Run {head.run_id} is a run of {brief(recorded['source'], 200)}, but the flow"
                f" registered as `{code.name}` is {_place(code.function)}. {_REMEDY}"
            )
    names = recorded.get("traits")
    if names and _digest([traits.get(name) for name in names]) != recorded["digest"]:
        raise ConfigError(
            f"Run {head.run_id} was started with other code than is registered under that name."
            f" They differ in: {brief(', '.join(names), 250)}. {_REMEDY}"
        )


def _is_part_of(rival: object, code: object) -> bool:
    if isinstance(rival, Mapping) and isinstance(code, Agent):
        return all(code.tools[name] is tool for name, tool in rival.items())
    return rival is code


def _is_another_flow(source: str | None, flow: Flow[Any]) -> bool:
    """Whether the recorded function is still in its module, so that it was not moved to here."""
    if source is None:
        return False
    module, _, name = source.partition(":")
    other = getattr(sys.modules.get(module), name, None)
    return (
        isinstance(other, Flow)
        and other.name == flow.name
        and getattr(flow, "__module__", None) != module
        and _body_of(other) != _body_of(flow)
    )


def _body_of(flow: Flow[Any]) -> list[str]:
    return [value for name, value in _of_part("", flow) if " body of " in name]


def _importable_place(flow: Flow[Any]) -> str | None:
    module, name = getattr(flow, "__module__", "__main__"), getattr(flow, "__qualname__", "")
    is_there = module != "__main__" and getattr(sys.modules.get(module), name, None) is flow
    return f"{module}:{name}" if is_there else None


def _of_part(label: str, code: object) -> Traits:
    found: Traits
    if isinstance(code, Mapping):
        found = (t for name, tool in code.items() for t in _walk(f"{label} tool {name}", tool))
    else:
        found = _walk(label, code)
    return ((to_json(brief(name, 300)), value) for name, value in found)


def _walk(name: str, value: object, depth: int = _DEPTH, fixed: bool = True) -> Traits:
    """`fixed` is false inside an object or a mapping, where a number is often just a counter."""
    if isinstance(value, _TEXT) or (isinstance(value, _NUMBERS) and fixed):
        yield name, repr(value)
    elif isinstance(value, Agent):
        if value.client is None:
            yield f"{name} client", "None"
        else:
            yield from _walk(f"{name} client", value.client, depth - 1)
        for tool_name, tool in value.tools.items():
            yield from _walk(f"{name} tool {tool_name}", tool, depth)
    elif isinstance(value, Flow):
        yield from _walk(name, value.function, depth)
    elif isinstance(value, Tool) and (inner := _inside(value)) is not value:
        yield from _walk(name, inner, depth)
    elif depth > 0 and not isinstance(value, (*_NUMBERS, list, set, type, ModuleType)):
        if isinstance(value, FunctionType):
            yield name, (place := _place(value))
            # Named for its place, so that a function that is elsewhere anyway may still be edited.
            yield f"{name} body of {place}", _digest(_instructions(value.__code__))
        elif not isinstance(value, MethodType | partial | tuple | Mapping):
            yield name, type(value).__qualname__
        bound = isinstance(value, FunctionType | MethodType | partial | tuple)
        for key, item in islice(_contents(value), _WIDTH):
            is_id = key.lower().rpartition("_")[2] == "id"
            yield from _walk(f"{name}.{key}", item, depth - 1, (bound and fixed) or is_id)


def _inside(tool: Tool) -> object:
    if (code := code_of(tool)) is not tool:
        return code
    return tool.agent if tool.agent is not None else getattr(tool, "__wrapped__", tool)


def _contents(value: object) -> list[tuple[str, object]]:
    if isinstance(value, FunctionType):
        found: list[tuple[str, object]] = []
        for key, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                found.append((key, cell.cell_contents))
        return [
            *found,
            ("defaults", value.__defaults__ or ()),
            *(value.__kwdefaults__ or {}).items(),
        ]
    if isinstance(value, MethodType):
        return [("method", value.__func__), ("self", value.__self__)]
    if isinstance(value, partial):
        return [("function", value.func), ("arguments", value.args), *value.keywords.items()]
    if isinstance(value, tuple):
        return [(str(index), item) for index, item in enumerate(value[:_WIDTH])]
    if isinstance(value, dict):
        return [(k, v) for k, v in list(islice(value.items(), _WIDTH)) if isinstance(k, str)]
    return list(getattr(value, "__dict__", {}).items())


def _place(function: Any) -> str:
    """A script is `__main__` in one process and a module in the next, so its file stands for it."""
    if not isinstance(function, FunctionType):
        return type(function).__qualname__
    module, code = function.__globals__.get("__name__"), function.__code__
    return (
        f"{PurePath(code.co_filename).stem if module == '__main__' else module}:{code.co_qualname}"
    )


def _instructions(code: object) -> object:
    """What a function does, without its line numbers."""
    if isinstance(code, CodeType):
        return code.co_code, code.co_names, [_instructions(each) for each in code.co_consts]
    return sorted(map(repr, code)) if isinstance(code, frozenset) else code


def _digest(values: object) -> str:
    """Short on purpose: it tells candidates apart, and is too little to recover a key from."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:8]
