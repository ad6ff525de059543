"""A Chat Completions reply, put together from the chunks of servers that all differ a little."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby

from salvor_core import Json
from salvor_core.toolkit import as_text

from ..providers.blocks import native, tool_input
from ..providers.client import Reply
from ..providers.diagnosis import is_slip
from ..providers.failures import cut_short, interrupted
from .shared import message, tool_use, usage_of

_REASONING = ("reasoning_content", "reasoning")
_STOPS = {
    "length": "max_tokens",
    "model_length": "model_context_window_exceeded",  # Mistral
    "model_context_window_exceeded": "model_context_window_exceeded",
    "content_filter": "refusal",
}
_FINISHED = ("stop", "tool_calls", "function_call", "eos", "eos_token")
_BROKEN_OFF = ("error", "abort", "insufficient_system_resource")
_DETAIL_TEXT = {"reasoning.text": "text", "reasoning.summary": "summary"}


@dataclass
class _Call:
    id: str | None = None
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra: dict[str, Json] = field(default_factory=dict)


class ChatReply(Reply):
    def __init__(self, provider: str) -> None:
        self._provider = provider
        self._head: dict[str, Json] = {}
        self._text: defaultdict[str, list[str]] = defaultdict(list)
        self._details: list[Json] = []
        self._extra: dict[str, Json] = {}
        self._calls: list[_Call] = []
        self._by_index: dict[int, _Call] = {}
        self._by_id: dict[str, _Call] = {}
        self._finish: str | None = None

    def add(self, event: Json) -> str:
        if event.get("error"):
            raise interrupted(event)
        self._head |= {
            k: v for k in ("id", "model", "usage", "service_tier") if (v := event.get(k))
        }
        if not event.get("choices"):
            return ""
        choice = event["choices"][0]
        self._finish = choice.get("finish_reason") or self._finish
        if choice.get("error"):
            raise interrupted(choice["error"])
        # OpenRouter keeps the reason that it was given beside its own.
        reasons = [as_text(r) for r in (self._finish, choice.get("native_finish_reason")) if r]
        if self._finish in _BROKEN_OFF or any(map(is_slip, reasons)):
            raise interrupted(f"the server gave up ({', '.join(reasons)})")
        delta = choice.get("delta") or {}
        for name in ("content", "refusal", *_REASONING):
            if delta.get(name) is not None:
                self._text[name].append(delta[name])
        self._details += delta.get("reasoning_details") or []
        self._extra |= _extra(delta)
        for part in delta.get("tool_calls") or ():
            self._add_call(part)
        return delta.get("content") or delta.get("refusal") or ""

    def add_whole(self, body: Json) -> str:
        if body.get("error"):
            raise interrupted(body)
        choice = body["choices"][0]
        calls = choice["message"].get("tool_calls") or ()
        delta = choice["message"] | {"tool_calls": [c | {"index": i} for i, c in enumerate(calls)]}
        finish = choice.get("finish_reason") or "stop"
        return self.add(body | {"choices": [{"delta": delta, "finish_reason": finish}]})

    def response(self) -> dict[str, Json]:
        if self._finish is None:
            raise cut_short()
        text = {name: "".join(pieces) for name, pieces in self._text.items()}
        reasoning: dict[str, Json] = {name: text[name] for name in _REASONING if name in text}
        if self._details:
            reasoning["reasoning_details"] = _join_details(self._details)
        content = []
        # DeepSeek wants even empty reasoning back with a call.
        if any(reasoning.values()) or self._extra or (reasoning and self._calls):
            content.append({"type": "reasoning", **native(self._provider, reasoning | self._extra)})
        if said := text.get("content", "") + text.get("refusal", ""):
            content.append({"type": "text", "text": said})
        for call in self._calls:
            block = tool_use(call.id, call.name, "".join(call.arguments))
            content.append(block | native(self._provider, call.extra))
        stop = "refusal" if text.get("refusal") else _STOPS.get(self._finish)
        if not stop and not self._calls and self._finish not in _FINISHED:
            stop = as_text(self._finish)
        head = self._head
        usage = usage_of(
            head.get("usage"), "prompt_tokens", "completion_tokens", head.get("service_tier")
        )
        return message(head, content, stop, usage)

    def _add_call(self, part: Json) -> None:
        function = part.get("function") or {}
        index, id, name = part.get("index"), part.get("id"), function.get("name")
        if index is not None:
            call = self._by_index.get(index)
            if call and name and id and call.id and id != call.id:  # Some give every call index 0.
                call = None
        else:  # Gemini sends no index, and at times no id or the same one for each whole call.
            call = self._by_id.get(id) if id else next(reversed(self._calls), None)
            if call and name and (name != call.name or _is_object(function.get("arguments"))):
                call = None
        if call is None:
            self._calls.append(call := _Call())
        if index is not None:
            self._by_index[index] = call
        if id:
            self._by_id[id] = call
        call.id, call.name = call.id or id, call.name or name or ""
        if function.get("arguments") is not None:
            call.arguments.append(as_text(function["arguments"]))
        call.extra |= _extra(part)


def _is_object(arguments: Json) -> bool:
    text = as_text(arguments)
    return text.strip() != "" and "invalid_arguments" not in tool_input(text)


def _extra(part: Json) -> dict[str, Json]:
    return {"extra_content": part["extra_content"]} if part.get("extra_content") else {}


def _join_details(details: list[Json]) -> list[Json]:
    """OpenRouter streams each detail in pieces, and its signature covers the whole text."""
    joined = []
    for (kind, _), group in groupby(details, lambda item: (item.get("type"), item.get("index"))):
        pieces = list(group)
        if name := _DETAIL_TEXT.get(kind):
            fields = {k: v for piece in pieces for k, v in piece.items() if v not in (None, "")}
            pieces = [fields | {name: "".join(piece.get(name) or "" for piece in pieces)}]
        joined += pieces
    return joined
