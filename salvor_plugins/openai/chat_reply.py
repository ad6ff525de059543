"""A Chat Completions reply, put together from the chunks of servers that all differ a little."""

from collections import defaultdict
from collections.abc import Collection
from itertools import groupby

from salvor_core import Json
from salvor_core.specs import ModelError
from salvor_core.toolkit import as_text

from ..providers.blocks import native
from ..providers.client import Reply
from ..providers.diagnosis import is_slip
from ..providers.failures import cut_short, interrupted
from .chat_calls import Calls, extra_of
from .chat_text import Content
from .shared import message, tool_use, usage_of

_REASONING = ("reasoning_content", "reasoning")
_STOPS = {
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens"), "max_tokens"),
    **dict.fromkeys(
        ("model_length", "model_context_window_exceeded"), "model_context_window_exceeded"
    ),
    **dict.fromkeys(
        ("content_filter", "refusal", "safety", "recitation", "prohibited_content", "sensitive"),
        "refusal",
    ),
}
_FINISHED = (
    *("stop", "stop_sequence", "end_turn", "end", "complete", "eos", "eos_token"),
    *("tool_calls", "tool_call", "tool_use", "function_call"),
)
_BROKEN_OFF = ("error", "abort", "insufficient_system_resource", "network_error")
_DETAIL_TEXT = {"reasoning.text": "text", "reasoning.summary": "summary"}


class ChatReply(Reply):
    def __init__(self, provider: str, tools: Collection[str], max_tokens: int) -> None:
        self._provider, self._max_tokens = provider, max_tokens
        self._head: dict[str, Json] = {}
        self._usage: dict[str, Json] = {}
        self._content, self._calls = Content(), Calls(tools)
        self._text: defaultdict[str, list[str]] = defaultdict(list)
        self._details: list[Json] = []
        self._extra: dict[str, Json] = {}
        self._finish: str | None = None
        self._began = self._counted_last = False

    def add(self, event: Json) -> str:
        if event is None:  # Sent to keep the connection open.
            return ""
        _raise_if_failed(event)
        self._head |= {k: v for k in ("id", "model", "service_tier") if (v := event.get(k))}
        choice = (event.get("choices") or [{}])[0]
        # A whole message stands in for deltas, unless it only repeats them.
        delta = choice.get("delta") or (not self._began and _as_delta(choice.get("message"))) or {}
        said = any(value for name, value in delta.items() if name != "role")
        self._began |= said
        usage = _usage_in(event, choice)
        self._usage |= {name: value for name, value in usage.items() if value}
        self._counted_last = bool(usage) or (self._counted_last and not said)
        self._note_finish(choice)
        for name in ("refusal", *_REASONING):
            if isinstance(delta.get(name), str):
                self._text[name].append(delta[name])
        self._details += delta.get("reasoning_details") or []
        self._extra |= extra_of(delta)
        for part in delta.get("tool_calls") or ():
            self._calls.add(part)
        if delta.get("function_call") and not delta.get("tool_calls"):  # The API's first form.
            self._calls.add({"index": 0, "function": delta["function_call"]})
        return self._content.add(delta.get("content")) + (delta.get("refusal") or "")

    def add_whole(self, body: Json) -> str:
        _raise_if_failed(body)
        choice = body["choices"][0]
        ending = {"delta": None, "finish_reason": choice.get("finish_reason") or "stop"}
        return self.add(body | {"choices": [choice | ending]})

    def remaining_text(self) -> str:
        return self._content.end()

    def response(self) -> dict[str, Json]:
        # Snowflake gives no finish reason. Its count and `[DONE]` show that nothing was lost.
        if self._finish is None and not (self.ended and self._counted_last):
            raise cut_short()
        head, calls = self._head, self._calls.made()
        usage = usage_of(self._usage, head.get("service_tier"))
        content = self._reasoning(bool(calls))
        refusal = "".join(self._text["refusal"])
        if said := self._content.text + refusal:
            content.append({"type": "text", "text": said})
        for call in calls:
            block = tool_use(call.id, call.name, call.arguments)
            content.append(block | native(self._provider, call.extra))
        full = (usage["output_tokens"] or 0) >= self._max_tokens
        finish = self._finish or ("length" if full else "stop")
        stop = "refusal" if refusal else _STOPS.get(finish.partition(":")[0])
        if not stop and not all(call.name for call in calls):
            raise ModelError("the model made a call with no name", kind="slip")
        if not stop and not calls and finish not in _FINISHED:
            stop = finish
        return message(head, content, stop, usage)

    def _note_finish(self, choice: Json) -> None:
        if choice.get("error"):
            raise interrupted(choice["error"])
        if not choice.get("finish_reason"):
            return
        finish = as_text(choice["finish_reason"])
        # OpenRouter keeps the reason that it was given beside its own.
        reasons = f"{finish} {as_text(choice.get('native_finish_reason') or '')}".strip()
        if finish.lower() in _BROKEN_OFF or is_slip(reasons):
            raise interrupted(f"the server gave up ({reasons})")
        if self._finish is None or self._finish in _FINISHED:  # A later `stop` undoes no `length`.
            self._finish = finish.lower()

    def _reasoning(self, with_calls: bool) -> list[Json]:
        data: dict[str, Json] = {n: "".join(self._text[n]) for n in _REASONING if self._text[n]}
        data |= self._content.reasoning | self._extra
        if self._details:
            data["reasoning_details"] = _join_details(self._details)
        # DeepSeek wants even empty reasoning back with a call.
        if not (any(data.values()) or (data and with_calls)):
            return []
        signed = (
            self._extra
            or "signature" in data.get("part", ())
            or any(detail.get("signature") or detail.get("data") for detail in self._details)
        )
        block = {"type": "reasoning", **native(self._provider, data)}
        return [block if signed else block | {"unsigned": True}]


def _raise_if_failed(event: Json) -> None:
    bare = isinstance(event.get("message"), str) and not event.get("choices")
    if event.get("error") or (bare and event.keys() & {"code", "object", "status"}):
        raise interrupted(event)


def _as_delta(whole: Json) -> Json:
    if not whole:
        return None
    calls = whole.get("tool_calls") or ()
    return whole | {"tool_calls": [call | {"index": index} for index, call in enumerate(calls)]}


def _usage_in(event: Json, choice: Json) -> dict[str, Json]:
    """Groq and Moonshot put it elsewhere."""
    return event.get("usage") or (event.get("x_groq") or choice).get("usage") or {}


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
