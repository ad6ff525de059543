"""Where one streamed tool call ends and the next begins.

OpenAI numbers each call and gives its id and name once. Other servers leave the number out or give
every call the same one, leave out or repeat the id, and repeat the name or the whole call.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import pairwise

from salvor_core import Json
from salvor_core.toolkit import as_text

from ..providers.blocks import tool_input


@dataclass
class Call:
    id: str | None = None
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extra: dict[str, Json] = field(default_factory=dict)

    @property
    def arguments(self) -> str:
        pieces = self.pieces
        if len(pieces) < 2 or _is_object(whole := "".join(pieces)):
            return "".join(pieces)
        if pieces[0] == "{}":  # A placeholder for the arguments that followed.
            return whole[2:]
        if all(later.startswith(piece) for piece, later in pairwise(pieces)):
            return pieces[-1]  # Each piece held everything so far.
        streamed = "".join(pieces[:-1])
        return streamed if _is_object(streamed) and pieces[-1] in ("{}", streamed) else whole


class Calls:
    def __init__(self, offered: Collection[str]) -> None:
        self._offered = offered
        self._calls: list[Call] = []
        self._by_index: dict[int, Call] = {}
        self._by_id: dict[str, Call] = {}

    def made(self) -> list[Call]:
        return [call for call in self._calls if call.name or call.pieces]

    def add(self, part: Json) -> None:
        function = part.get("function") or {}
        index, id = part.get("index"), as_text(part["id"]) if part.get("id") else None
        name, given = function.get("name") or "", function.get("arguments")
        piece = "" if given is None else as_text(given)
        call = self._candidate(index, id, name)
        if call is None or (name and call.name and self._is_another(call, index, id, name, piece)):
            self._calls.append(call := Call())
        if index is not None:
            self._by_index[index] = call
        if id:
            self._by_id[id] = call
        call.id = call.id or id
        if name != call.name:
            call.name += name
        if piece:
            call.pieces.append(piece)
        call.extra |= extra_of(part)

    def _candidate(self, index: int | None, id: str | None, name: str) -> Call | None:
        """The call that a piece seems to belong to."""
        latest = next(reversed(self._calls), None)
        if index is None:
            return self._by_id.get(id, None if name else latest) if id else latest
        call, named = self._by_index.get(index), self._by_id.get(id or "")
        if call is None:  # With a name, a new number is a new call, even if its id is not new.
            return None if name else named
        return named if named and call.id != id else call

    def _is_another(
        self, call: Call, index: int | None, id: str | None, name: str, piece: str
    ) -> bool:
        """Whether a piece with a name begins a call, though it is labelled like an earlier one."""
        other_id = bool(id and call.id and id != call.id)
        if name != call.name:  # A name may come in pieces too.
            if other_id or call.pieces or index is None:
                return True
            longer = any(known.startswith(call.name + name) for known in self._offered)
            return call.name in self._offered and not longer
        opens = piece.lstrip().startswith("{")
        if other_id:  # A few servers give every piece an id of its own.
            return opens or not piece
        if not opens or not _is_object(so_far := call.arguments):
            return False
        # A call that is said twice must not run twice.
        return so_far != "{}" and (piece != so_far or (index is None and id is None))


def extra_of(part: Json) -> dict[str, Json]:
    """Gemini's signature, which must go back where it came."""
    return {"extra_content": part["extra_content"]} if part.get("extra_content") else {}


def _is_object(text: str) -> bool:
    return text.rstrip().endswith("}") and "invalid_arguments" not in tool_input(text)
