"""What the references in `input`, `on` and `over` read.

The first segment says where to start: `$` is the value that reached the node, `input` the run's
input, `item` the innermost body's item, and a node's id that node's output. Any other name is a
key of the run's input. A tool node's id with `@input` after it is what the tool was called with.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from ..values import InvalidValue, Json
from .findings import quote
from .paths import MISSING, Path, parse_reference
from .plan import Step
from .schema_paths import follow


class MissingReference(InvalidValue):
    """A reference leads nowhere, and nothing says that it may."""


class Visited(Protocol):
    """What a reference needs to know about a node that the walk has passed."""

    value: Json  # `MISSING` if the node was skipped.


def keyword(path: Path, in_body: bool) -> str | None:
    """`$`, `input` or `item`, if the path starts with one."""
    if path.rooted:
        return "$"
    if path.called:
        return None
    first = str(path.segments[0])
    return (
        first if not path.quoted and (first == "input" or (first == "item" and in_body)) else None
    )


class Bindings:
    """The values that the nodes of one graph or body can name."""

    __slots__ = ("calls", "input", "item", "outer", "steps", "visited")

    def __init__(
        self,
        steps: Mapping[str, Step],
        visited: Mapping[str, Visited],
        value: Json,
        outer: Bindings | None = None,
    ) -> None:
        self.steps, self.visited, self.item, self.outer = steps, visited, value, outer
        self.input: Json = value if outer is None else outer.input
        self.calls: dict[str, Json] = {}  # Each tool node's input, with an approver's edits.

    def arguments(self, step: Step, incoming: Json) -> Json:
        """A node's input: built from its `input` mapping, or else the value that reached it."""
        if "input" not in step.spec:
            return incoming
        # Documents that differ only in the order of keys are stored as one, so none may count.
        written = sorted(step.spec["input"].items())
        found = ((name, self.require(text, incoming)) for name, text in written)
        return {name: value for name, value in found if value is not MISSING}

    def subject(self, step: Step, incoming: Json) -> Json:
        """What a branch routes on. A plain key is looked for in `incoming` first."""
        if "on" not in step.spec:
            return incoming
        path = parse_reference(step.spec["on"])
        if not self._is_anchored(path) and (near := path.read(incoming)) is not MISSING:
            return near
        return self.require(step.spec["on"], incoming)

    def items(self, step: Step, incoming: Json) -> Json:
        """What a map's `over` gives: a path in `incoming`, or failing that, a reference."""
        path = parse_reference(step.spec["over"])
        near = MISSING if path.called else path.read(incoming)
        if near is MISSING and self._is_anchored(path):
            near = self._read(path, incoming)[0]
        return [] if near is MISSING and path.optional else near

    def require(self, reference: str, incoming: Json) -> Json:
        """The value, `MISSING` if it may be absent and is, or else `MissingReference`."""
        path = parse_reference(reference)
        value, may_be_absent, where = self._read(path, incoming)
        if value is MISSING and not may_be_absent and not path.optional:
            raise MissingReference(
                f"{quote(reference)} is not in {where}; if it may be absent, end it with `?`"
            )
        return value

    def find(self, path: Path) -> Json:
        """What a path gives if it starts with a visited node, `input` or `item`; else `MISSING`."""
        return self._read(path, MISSING)[0] if self._is_anchored(path) else MISSING

    def _read(self, path: Path, incoming: Json) -> tuple[Json, bool, str]:
        match keyword(path, self.outer is not None):
            case "$":
                return path.read(incoming), False, "the value that reached the node"
            case "item":
                return path.read(self.item, 1), False, "the item"
            case "input":
                return path.read(self.input, 1), False, "the run's input"
        name = str(path.segments[0])
        if (owner := self._owner(name)) is None:
            return path.read(self.input), False, "the run's input, and names no node"
        output = owner.visited[name].value
        if path.called:
            value = path.read(owner.calls.get(name, MISSING), 1)
            return value, output is MISSING, f"the input of node {quote(name)}"
        if (value := path.read(output, 1)) is not MISSING or output is MISSING:
            return value, True, ""
        # A key that the node's schema lists is no typo, and the schema let it be left out.
        listed = follow(owner.steps[name].declared_output, path.segments[1:]) == "listed"
        return value, listed, f"the output of node {quote(name)}"

    def _is_anchored(self, path: Path) -> bool:
        return bool(keyword(path, self.outer is not None) or self._owner(str(path.segments[0])))

    def _owner(self, name: str) -> Bindings | None:
        """The innermost graph that has visited a node of this name."""
        bindings: Bindings | None = self
        while bindings is not None and name not in bindings.steps:
            bindings = bindings.outer
        return bindings if bindings is not None and name in bindings.visited else None
