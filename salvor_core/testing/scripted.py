"""A model that follows a script, for tests and for demos that need no API key."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, overload

from ..specs import ModelClient, ModelError, OnText
from ..values import InvalidValue, Json, to_json

Request: TypeAlias = dict[str, Json]

_USAGE = {"input_tokens": 10, "output_tokens": 5}
_PIECES = 3


def calls(tool: str, input: Json = None, /, **arguments: Json) -> list[Json]:
    """A turn that calls a tool. Add several together, or list them, to call them in one turn.

    The input is the keyword arguments, or one value given whole.
    """
    if input is not None and arguments:
        raise InvalidValue("give calls() the input whole or as keyword arguments, not both")
    return [{"type": "tool_use", "name": tool, "input": arguments if input is None else input}]


class ScriptedModel(ModelClient):
    """Item i of `turns` answers a request that holds i assistant messages.

    The answer depends on the request alone, so one model serves many runs, and a run that is
    recovered in another process. An item is a string, `calls(...)`, a list of those, a Messages
    response, an exception to raise, or a function of the request that returns any of them.
    `turns` may itself be such a function. `usage` replaces the token counts of every turn that
    has none of its own.
    """

    any_provider = True

    def __init__(
        self,
        turns: Iterable[object] | Callable[[Request], object],
        *,
        usage: Mapping[str, int] | None = None,
    ) -> None:
        if isinstance(turns, str | Mapping):
            raise InvalidValue("ScriptedModel takes a list of turns; put this one in a list")
        self._turns = turns if callable(turns) else list(turns)
        self._usage = {**_USAGE, **(usage or {})}
        self.requests = Requests()

    async def complete(self, request: Request, on_text: OnText) -> Json:
        turn = self.requests.record(request)
        item: Any = self._turns
        if isinstance(item, list):
            if turn >= len(item):
                raise ModelError(
                    f"the scripted model has {len(item)} turn(s) and was asked for turn {turn + 1};"
                    " add one to its script",
                    billed=False,
                )
            item = item[turn]
        if callable(item) and not isinstance(item, type):
            item = item(request)
            if inspect.isawaitable(item):
                item = await item
        if isinstance(item, type) and issubclass(item, BaseException):
            raise item
        if isinstance(item, BaseException):
            raise item.with_traceback(None)
        response = self._response(item, turn, request.get("model", "scripted"))
        for block in response["content"]:
            if block["type"] == "text" and (text := block.get("text")):
                size = -(-len(text) // _PIECES)
                for start in range(0, len(text), size):
                    on_text(text[start : start + size])
        return response

    def _response(self, item: object, turn: int, model: str) -> Json:
        whole = isinstance(item, Mapping) and item.get("type", "message") == "message"
        given = to_json(item if whole else {"content": item})
        if whole and given.keys().isdisjoint(("content", "stop_reason", "usage")):
            raise InvalidValue("a scripted response needs `content`; give a JSON reply as text")
        blocks = _blocks(given.get("content", []))
        uses = [block for block in blocks if block["type"] == "tool_use"]
        for index, block in enumerate(uses):
            block.setdefault("id", f"toolu_{turn}_{index}")
            block.setdefault("input", {})
        return {
            "id": f"msg_{turn}",
            "model": model,
            "role": "assistant",
            "stop_reason": "tool_use" if uses else "end_turn",
            "stop_sequence": None,
            **given,
            "content": blocks,
            "usage": self._usage | (given.get("usage") or {}),
        }


def _blocks(content: Json) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if isinstance(content, list):
        return [block for part in content for block in _blocks(part)]
    if isinstance(content, dict) and "type" in content:
        return [content]
    raise InvalidValue(f"a scripted turn is text, calls(...) or a response, not {content!r}")


@dataclass
class _Conversation:
    messages: list[Json] = field(default_factory=list)
    turns: int = 0

    def leads_to(self, messages: list[Json]) -> bool:
        known = len(self.messages)
        return 0 < known <= len(messages) and messages[known - 1] is self.messages[-1]


class Requests(Sequence[Request]):
    """Every request so far, read like a list.

    Each request of a conversation extends the one before. To save memory, they share one list of
    messages, and each keeps only its own length.
    """

    def __init__(self) -> None:
        self._entries: list[tuple[Request, list[Json], int]] = []
        self._conversations: dict[int, _Conversation] = {}  # By identity of the first message.

    def record(self, request: Request) -> int:
        """Keep the request, and return how many assistant messages it holds."""
        messages = request["messages"]
        key = id(messages[0]) if messages else 0
        conversation = self._conversations.get(key)
        if conversation is None or not conversation.leads_to(messages):
            conversation = self._conversations[key] = _Conversation()
        added = messages[len(conversation.messages) :]
        conversation.messages += added
        conversation.turns += sum(message["role"] == "assistant" for message in added)
        self._entries.append(({**request, "messages": None}, conversation.messages, len(messages)))
        return conversation.turns

    def clear(self) -> None:
        self._entries.clear()
        self._conversations.clear()

    def __len__(self) -> int:
        return len(self._entries)

    @overload
    def __getitem__(self, index: int) -> Request: ...
    @overload
    def __getitem__(self, index: slice) -> list[Request]: ...
    def __getitem__(self, index: int | slice) -> Request | list[Request]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        request, messages, length = self._entries[index]
        return {**request, "messages": messages[:length]}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))
