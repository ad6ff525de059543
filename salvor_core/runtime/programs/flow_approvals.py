"""Which of a flow's tools ask for approval, so that its runs keep that rule through a deploy.

A flow does not list its tools. These are the ones that its code names: directly, as attributes,
or through its helper functions, child flows, agents and graphs.
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

from ...graph import Graph
from ...specs import Agent, Tool
from ..code.agent_definitions import rule_of
from ..code.flow import Flow
from ..code.traits import cells_of

_DEPTH, _WIDTH = 6, 1000

_found: WeakKeyDictionary[Flow[Any], dict[str, str] | None] = WeakKeyDictionary()


def flow_approvals(flow: Flow[Any]) -> dict[str, str] | None:
    """Each tool's approval rule, by name. A name whose tools differ in their rules is left out."""
    if flow not in _found:
        rules: dict[str, set[str | None]] = {}
        for tool in _tools_in(flow, set(), _DEPTH, {}):
            rules.setdefault(tool.name, set()).add(rule_of(tool))
        agreed = {name: each.pop() for name, each in rules.items() if len(each) == 1}
        _found[flow] = {name: agreed[name] or "" for name in sorted(agreed) if agreed[name]} or None
    return _found[flow]


def _tools_in(
    value: object, names: set[str], depth: int, seen: dict[int, object]
) -> Iterator[Tool]:
    """`names` are those that the nearest function uses, and so the attributes that it may read."""
    if depth < 0 or id(value) in seen:
        return
    if isinstance(value, Tool | Agent | FunctionType):
        seen[id(value)] = value
    if isinstance(value, Tool):
        yield value
    if isinstance(value, FunctionType | MethodType):
        names = _names_in(getattr(value, "__code__", None))
    for part in _parts_of(value, names):
        yield from _tools_in(part, names, depth - 1, seen)


def _parts_of(value: object, names: set[str]) -> Iterator[object]:
    if isinstance(value, Tool):
        yield value.agent
    elif isinstance(value, Agent | Graph):
        yield from value.tools.values() if isinstance(value, Agent) else value.attached
    elif isinstance(value, Flow):
        yield value.function
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, FunctionType):
        yield from (value.__globals__[name] for name in names & value.__globals__.keys())
        yield from cells_of(value).values()
    elif isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        yield from [item for item in islice(items, _WIDTH) if isinstance(item, Tool)]
    elif not isinstance(value, type):
        attributes = {**vars(type(value)), **getattr(value, "__dict__", {})}
        yield from (attributes[name] for name in names & attributes.keys())


def _names_in(code: CodeType | None) -> set[str]:
    if code is None:
        return set()
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)
