"""OpenAI's Responses API, used statelessly: the log holds the history, reasoning included."""

from salvor_core import Json
from salvor_core.toolkit import as_text, ordered_json

from ..providers.blocks import SAID, blocks_of, native, native_data, text_of, wire_name
from ..providers.client import Reply
from ..providers.failures import cut_short, interrupted
from ..providers.history import EMPTY
from ..providers.mending import Mend, Mends
from ..providers.offers import Offer
from ..providers.schemas import without
from .shared import (
    OpenAIStyleClient,
    call_fields,
    file_fields,
    function,
    message,
    output_format,
    parts_of,
    result_parts,
    source_url,
    tool_use,
    usage_of,
)

_STOPS = {"max_output_tokens": "max_tokens", "content_filter": "refusal"}
_SEALED = "reasoning.encrypted_content"
_PART_TEXT = {"output_text": "text", "refusal": "refusal"}


class ResponsesClient(OpenAIStyleClient):
    default_provider = "openai"
    path = "/responses"

    def build(self, request: dict[str, Json], offer: Offer, mends: Mends) -> dict[str, Json]:
        items: list[Json] = []
        for turn in request["messages"]:
            convert = self._assistant if turn["role"] == "assistant" else _user
            items += convert(blocks_of(turn["content"]))
        body: dict[str, Json] = {
            "instructions": text_of(request.get("system")) or None,
            "input": items,
            # Strict mode is the default here, even for a schema whose meaning it would change.
            "tools": [{"type": "function", "strict": False, **function(t)} for t in offer.tools],
            "store": False,
            **request["settings"],
        }
        # OpenAI sends its reasoning unasked, but Azure and gateways may not.
        if Mend.NO_INCLUDE not in mends and not request["model"].startswith(("gpt-3", "gpt-4")):
            asked = request["settings"].get("include", [])
            body["include"] = asked if asked is None or _SEALED in asked else [*asked, _SEALED]
        if offer.format:
            output = {"format": {"type": "json_schema", **output_format(offer.format)}}
            body["text"] = (body.get("text") or {}) | output
        return body

    def new_reply(self, request: dict[str, Json]) -> Reply:
        return ResponsesReply(self.provider.name)

    def _assistant(self, blocks: list[Json]) -> list[Json]:
        """The items that send an earlier reply back.

        The API refuses an item's id without the reasoning that led to it, and refuses reasoning
        that no item follows. So the two are sent together or not at all.
        """
        items: list[Json] = []
        reasoned = False
        for block in blocks:
            own = native_data(self.provider.name, block)
            if block["type"] == "reasoning":
                # Nothing is stored, so an item without its content could not be looked up.
                if reasoned := bool(own.get("encrypted_content") or own.get("content")):
                    items.append(own)
            elif block["type"] == "tool_use":
                call = {
                    "type": "function_call",
                    **call_fields(block),
                    **without(own, "extra_content"),
                }
                call["call_id"] = wire_name(block["id"])
                while "id" not in call and items and items[-1].get("encrypted_content"):
                    items.pop()  # It led to a message, which was recorded as this call.
                items.append(call if reasoned else without(call, "id"))
            elif block["type"] in SAID and own and reasoned:
                part = own["part"] | {_PART_TEXT[own["part"]["type"]]: block["text"]}
                if without(items[-1], "content") != own["item"]:
                    items.append(own["item"] | {"content": []})
                items[-1]["content"].append(part)
            elif block["type"] in SAID:
                phase = {k: v for k, v in own.get("item", {}).items() if k == "phase"}
                # OpenAI needs no `type` here, but llama.cpp does.
                said = {"type": "message", "role": "assistant", "content": block["text"]}
                items.append(said | phase)
            elif own and reasoned:
                items.append(own)
        while items and items[-1].get("type") == "reasoning":
            items.pop()
        return items


def _user(blocks: list[Json]) -> list[Json]:
    results = [
        {
            "type": "function_call_output",
            "call_id": wire_name(block["tool_use_id"]),
            "output": _content(result_parts(block)),
        }
        for block in blocks
        if block["type"] == "tool_result"
    ]
    rest = parts_of([block for block in blocks if block["type"] != "tool_result"])
    return [*results, {"role": "user", "content": _content(rest) or EMPTY}] if rest else results


def _content(parts: list[Json]) -> Json:
    plain = all(part["type"] == "text" for part in parts)
    return text_of(parts) if plain else list(map(_part, parts))


def _part(block: Json) -> Json:
    if block["type"] == "text":
        return {"type": "input_text", "text": block["text"]}
    if block["type"] == "image":
        return {"type": "input_image", "image_url": source_url(block), "detail": "auto"}
    if block["source"]["type"] == "url":
        return {"type": "input_file", "file_url": source_url(block)}
    return {"type": "input_file", **file_fields(block)}


class ResponsesReply(Reply):
    def __init__(self, provider: str) -> None:
        self._provider = provider
        self._items: dict[int, Json] = {}
        self._commentary: set[Json] = set()  # The indexes of messages that are not the answer.
        self._text: list[str] = []
        self._final: Json = None

    def add(self, event: Json) -> str:
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                if event.get("output_index") not in self._commentary:
                    self._text.append(as_text(event["delta"]))
                    return self._text[-1]
            case "response.output_item.added" if event["item"].get("phase") == "commentary":
                self._commentary.add(event.get("output_index", -1))
            case "response.output_item.done":
                self._items[event.get("output_index", len(self._items))] = event["item"]
            case "response.completed" | "response.incomplete" | "response.done":
                self._final, self.ended = event["response"], True
            case "response.failed":
                raise interrupted(event["response"].get("error") or "the response failed")
            case "error":
                raise interrupted(without(event, "type"))
            case None if event.get("error"):
                raise interrupted(event)
        return ""

    def add_whole(self, body: Json) -> str:
        if body.get("error"):
            raise interrupted(body)
        self._final = body
        return text_of(self.response()["content"])

    def response(self) -> dict[str, Json]:
        if (final := self._final) is None:
            raise cut_short()
        # Only an item's own last event is sure to hold all of its encrypted reasoning.
        items = dict(enumerate(final.get("output") or ())) | self._items
        content = [block for index in sorted(items) for block in self._blocks(items[index])]
        if self._text and not any(block["type"] in SAID for block in content):
            content.append({"type": "text", "text": "".join(self._text)})  # It came only in deltas.
        if final.get("error"):
            raise interrupted(final["error"])
        stop = None
        if (status := final.get("status") or "completed") != "completed":
            reason = (final.get("incomplete_details") or {}).get("reason") or status
            stop = _STOPS.get(reason, as_text(reason))
        elif any(_is_refusal(native_data(self._provider, block)) for block in content):
            stop = "refusal"
        usage = usage_of(final.get("usage"), final.get("service_tier"))
        return message(final, content, stop, usage)

    def _blocks(self, item: Json) -> list[Json]:
        if item["type"] == "message":
            head = without(item, "content")
            kind = "commentary" if item.get("phase") == "commentary" else "text"
            return [
                {"type": kind, "text": part[name]}
                | native(self._provider, {"item": head, "part": without(part, name)})
                for part in item["content"]
                if (name := _PART_TEXT.get(part["type"]))
            ]
        if item["type"] == "function_call":
            block = tool_use(item.get("call_id"), item["name"], item.get("arguments"))
            own = without(item, "type", "call_id", "name", "arguments")
            # Keep the model's exact text, because its reasoning and the cache depend on it.
            spelling = item.get("arguments")
            # A null may yet be taken out of the input, if it stands for an optional field.
            written = ordered_json(block["input"])
            if block["input"] and (spelling != written or "null" in written):
                own["arguments"] = as_text(spelling)
            return [block | native(self._provider, own)]
        if item["type"] != "reasoning":
            return [{"type": "native", **native(self._provider, item)}]
        block = {"type": "reasoning", **native(self._provider, item)}
        plain = item.get("content") and not (item.get("encrypted_content") or item.get("signature"))
        return [block | {"unsigned": True} if plain else block]


def _is_refusal(own: dict[str, Json]) -> bool:
    return bool(own.get("part", {}).get("type") == "refusal")
