"""The writes that a conversation has made, so that a model which forgets one does not repeat it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..context import call_identity
from ..specs import Tool
from ..values import Json


class Write(NamedTuple):
    """A call that changed something, or may have, and the place of its result in the history."""

    tool: str
    input: Json
    edits: Json  # What an approver changed.
    message: int
    part: int


class Writes:
    """A write is in view, or forgotten once its result has been taken out of the request."""

    def __init__(self) -> None:
        self.made: list[Write] = []
        self._in_view: list[tuple[Write, int, int]] = []  # And where the model sees its result.
        self._forgotten: dict[str, list[Write]] = {}  # By tool, and not yet in the index.
        self._index: dict[str, Write] = {}  # By what makes two calls the same.

    def copy(self) -> "Writes":
        twin = Writes()
        twin.made, twin._in_view, twin._index = [*self.made], [*self._in_view], {**self._index}
        twin._forgotten = {tool: [*writes] for tool, writes in self._forgotten.items()}
        return twin

    def add(self, write: Write) -> None:
        self.made.append(write)
        self._in_view.append((write, write.message, write.part))

    def repeat(self, write: Write, message: int, part: int) -> None:
        """The model is shown this result again, so its next such call is meant."""
        self._index = {key: each for key, each in self._index.items() if each is not write}
        self._in_view.append((write, message, part))

    def forget(self, is_shown: Callable[[int, int], bool], latest: int) -> None:
        """A repeat in the `latest` message stays, or the model could never insist on it."""
        in_view, self._in_view = self._in_view, []
        for write, message, part in in_view:
            if is_shown(message, part) or write.message != message == latest:
                self._in_view.append((write, message, part))
            else:
                self._forgotten.setdefault(write.tool, []).append(write)

    def forgotten(self, tool: Tool, input: Json) -> Write | None:
        """The latest write like this one that the model can no longer see."""
        if tool.effect == "read" or not (self._index or self._forgotten):
            return None
        for write in self._forgotten.pop(tool.name, ()):
            for each in _inputs_of(write):
                self._index[call_identity(tool, each)] = write
        return self._index.get(call_identity(tool, input))


def _inputs_of(write: Write) -> Iterator[Json]:
    yield write.input
    if write.edits and isinstance(write.input, dict):
        yield write.input | write.edits
