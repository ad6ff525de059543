"""The writes that a conversation has made, so that a model which forgets one does not repeat it.

A snapshot holds the latest few, and of each forgotten one only a short digest. A call that matches
a digest needs the whole log to tell what that write gave.
"""

from collections.abc import Callable, Container, Iterator, Mapping
from typing import NamedTuple

from ..context import call_identity
from ..values import Json, as_text
from .content import cut, text_of

LINE = 160  # Characters of a write's input in a list of writes. Its result gets half as many.

_LISTED = 400  # More than the longest list has room for.
_DIGEST = 10

Defaults = dict[str, Json]


class NotInSnapshot(Exception):
    """Something is wanted from before the snapshot that a conversation goes on from."""


class Write(NamedTuple):
    """A call that changed something, or may have, with its result and that result's place."""

    tool: str
    input: Json
    edits: Json  # What an approver changed.
    result: Json
    message: int
    part: int

    @property
    def inputs(self) -> Iterator[Json]:
        """As the model made it, and then as it ran if that differs."""
        yield self.input
        if self.edits and isinstance(self.input, dict):
            yield self.input | self.edits

    def to_json(self, whole: bool) -> Json:
        """Unless `whole`, it is only good for a list."""
        input, edits = self.input, self.edits
        if not whole:
            input, edits = cut(as_text([*self.inputs][-1]), LINE), None
        text = cut(text_of(self.result), LINE // 2)
        return [
            self.tool,
            input,
            edits,
            [text, self.result.get("is_error")],
            self.message,
            self.part,
        ]

    @classmethod
    def from_json(cls, saved: Json) -> "Write":
        tool, input, edits, (text, is_error), message, part = saved
        result = {"content": text, "is_error": is_error, "type": "tool_result"}
        return cls(tool, input, edits, result, message, part)


class _Forgotten:
    """One tool's writes that the model can no longer see."""

    def __init__(self) -> None:
        self.new: list[Write] = []  # They are indexed once the tool is called again.
        self.index: dict[str, Write] = {}
        self.digests = ""  # Of those from before a snapshot, each after a space.
        self.defaults: Defaults | None = None  # What the index and the digests were made with.

    def copy(self) -> "_Forgotten":
        twin = _Forgotten()
        vars(twin).update(vars(self), new=[*self.new], index={**self.index})
        return twin

    def catch_up(self, defaults: Defaults) -> None:
        if defaults != self.defaults:
            if self.digests:
                raise NotInSnapshot
            self.new = [*sorted(self.index.values(), key=lambda write: write.message), *self.new]
            self.index, self.defaults = {}, defaults
        for write in self.new:
            self.index.update((call_identity(each, defaults), write) for each in write.inputs)
        self.new = []


class Writes:
    """A write is in view, or forgotten once its result has been taken out of the request."""

    def __init__(self) -> None:
        self.made: list[Write] = []
        self.unlisted = 0  # Earlier ones, which a snapshot has left out of `made`.
        self._in_view: list[tuple[Write, int, int]] = []  # And where the model sees its result.
        self._forgotten: dict[str, _Forgotten] = {}

    def copy(self) -> "Writes":
        twin = Writes()
        twin.made, twin.unlisted, twin._in_view = [*self.made], self.unlisted, [*self._in_view]
        twin._forgotten = {tool: each.copy() for tool, each in self._forgotten.items()}
        return twin

    def add(self, write: Write) -> None:
        self.made.append(write)
        self._in_view.append((write, write.message, write.part))

    def repeat(self, write: Write, message: int, part: int) -> None:
        """The model is shown this result again, so its next such call is meant."""
        own = self._forgotten[write.tool]
        own.index = {key: each for key, each in own.index.items() if each is not write}
        self._in_view.append((write, message, part))

    def forget(self, is_shown: Callable[[int, int], bool], latest: int) -> None:
        """A repeat in the `latest` message stays, or the model could never insist on it."""
        in_view, self._in_view = self._in_view, []
        for write, message, part in in_view:
            if is_shown(message, part) or write.message != message == latest:
                self._in_view.append((write, message, part))
            else:
                self._forgotten.setdefault(write.tool, _Forgotten()).new.append(write)

    def any_forgotten(self, tool: str) -> bool:
        return tool in self._forgotten

    def forgotten(self, tool: str, input: Json, defaults: Defaults) -> Write | None:
        """The latest write like this one that the model can no longer see."""
        (own := self._forgotten[tool]).catch_up(defaults)
        identity = call_identity(input, defaults)
        if f" {identity[-_DIGEST:]}" in own.digests:
            raise NotInSnapshot
        return own.index.get(identity)

    def to_json(self, shown: Container[int | None], defaults: Mapping[str, Defaults]) -> Json:
        """Call this on a copy. `defaults` has those of the present agent's tools."""
        left_out = [write for write in self.made if write.message not in shown][:-_LISTED]
        unlisted = set(map(id, left_out))
        forgotten = {}
        for tool, own in self._forgotten.items():
            own.catch_up(defaults.get(tool, {}) if own.defaults is None else own.defaults)
            digests = own.digests + "".join(f" {identity[-_DIGEST:]}" for identity in own.index)
            forgotten[tool] = [own.defaults, digests]
        return {
            "made": [write.to_json(False) for write in self.made if id(write) not in unlisted],
            "unlisted": self.unlisted + len(left_out),
            "in_view": [[write.to_json(True), *place] for write, *place in self._in_view],
            "forgotten": forgotten,
        }

    @classmethod
    def from_json(cls, saved: Json) -> "Writes":
        writes = cls()
        writes.made, writes.unlisted = list(map(Write.from_json, saved["made"])), saved["unlisted"]
        writes._in_view = [(Write.from_json(write), m, p) for write, m, p in saved["in_view"]]
        for tool, (defaults, digests) in saved["forgotten"].items():
            own = writes._forgotten[tool] = _Forgotten()
            own.defaults, own.digests = defaults, digests
        return writes
