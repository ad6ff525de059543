"""A Messages reply, put together from its events. Unknown blocks and keys are kept."""

from collections import defaultdict

from salvor_core import Json
from salvor_core.toolkit import present

from ..providers.blocks import tool_input
from ..providers.client import Reply
from ..providers.failures import cut_short, interrupted


class _Block:
    def __init__(self, start: Json) -> None:
        self._fields = {**start}
        self._pieces: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, delta: Json) -> None:
        if delta["type"] == "citations_delta":
            self._fields["citations"] = self._fields.get("citations") or []
            self._fields["citations"].append(delta["citation"])
            return
        for name, value in delta.items():
            if name == "type" or value is None:
                continue
            if isinstance(value, str):
                self._pieces[name].append(value)
            else:
                self._fields[name] = value

    def whole(self) -> Json:
        block = dict(self._fields)
        for name, pieces in self._pieces.items():
            text = "".join(pieces)
            if name != "partial_json":
                block[name] = (block.get(name) or "") + text
            elif text:
                block |= tool_input(text)
        if block["type"] == "tool_use" and block.get("input") is None:
            block["input"] = {}
        return block


class MessagesReply(Reply):
    def __init__(self) -> None:
        self._message: dict[str, Json] = {}
        self._usage: dict[str, Json] = {}
        self._blocks: dict[int, _Block] = {}
        self._complete = False

    def add(self, event: Json) -> str:
        match event.get("type"):
            case "message_start":
                if self._message:
                    raise ValueError("a second message began")
                self._begin(event["message"])
                self._usage.pop("output_tokens", None)  # It counts only what has come so far.
            case "content_block_start":
                if event["index"] in self._blocks:
                    raise ValueError("a block began twice")
                self._blocks[event["index"]] = _Block(event["content_block"])
                return _text(event["content_block"], "text")
            case "content_block_delta":
                self._blocks[event["index"]].add(event["delta"])
                return _text(event["delta"], "text_delta")
            case "message_delta":
                self._message |= present(**event["delta"])
                self._usage |= present(**(event.get("usage") or {}))
            case "message_stop":
                self.ended = self._complete = True
            case "error" | None if event.get("error"):
                raise interrupted(event)
        return ""

    def add_whole(self, body: Json) -> str:
        if body.get("error"):
            raise interrupted(body)
        self._begin(body)
        self._complete = True
        return "".join(_text(block, "text") for block in body["content"])

    def response(self) -> dict[str, Json]:
        if not self._complete:
            raise cut_short()
        content = [self._blocks[index].whole() for index in sorted(self._blocks)]
        defaults = {"role": "assistant", "stop_reason": None, "stop_sequence": None}
        return defaults | self._message | {"content": content, "usage": self._usage}

    def _begin(self, message: Json) -> None:
        self._message = present(**message)
        self._message.pop("type", None)
        self._usage = present(**(message.get("usage") or {}))
        self._blocks = dict(enumerate(map(_Block, message.get("content") or ())))


def _text(part: Json, kind: str) -> str:
    return part.get("text", "") if part["type"] == kind else ""
