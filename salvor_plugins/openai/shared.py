"""What Responses and Chat Completions have in common."""

import re
from contextlib import suppress

from salvor_core import Json
from salvor_core.toolkit import as_text, decode, ordered_json

from ..providers.blocks import blocks_of, tool_input, wire_name
from ..providers.client import HttpModelClient
from ..providers.keys import Key
from ..providers.offers import Strictness
from ..providers.schemas import with_items
from ..providers.strict import OPENAI

_BEFORE_STRUCTURED_OUTPUT = re.compile(r"gpt-(3|4$|4-|4o-2024-05)")
_OPENAIS_OWN = re.compile(r"(ft:)?(gpt-\d|o\d)")
_CACHED = ("prompt_cache_hit_tokens", "cached_tokens", "num_cached_tokens")


class OpenAIStyleClient(HttpModelClient):
    def key_headers(self, key: Key) -> dict[str, str]:
        """Azure takes an Entra token as others take a key, and has a header for its own keys."""
        token = key.issued or key.source == "AZURE_OPENAI_AD_TOKEN" or key.secret.startswith("eyJ")
        kind = self.settings.api_key_kind or ("bearer" if token else "api_key")
        if self.provider.vendor == "azure" and kind == "api_key":
            return {"api-key": key.secret}
        return super().key_headers(key)

    def strictness(self, model_id: str, history: list[Json]) -> Strictness:
        if self.provider.vendor not in ("openai", "azure"):
            return Strictness(OPENAI, format=self.provider.formats and self.provider.api == "chat")
        able = not _BEFORE_STRUCTURED_OUTPUT.match(model_id)
        # Another model under this prefix may be on a server where a format would stop all calls.
        return Strictness(OPENAI, tools=able, format=able and bool(_OPENAIS_OWN.match(model_id)))


def function(tool: Json) -> dict[str, Json]:
    return {
        "name": wire_name(tool["name"]),
        "description": tool.get("description", ""),
        # OpenAI refuses an object schema with no `properties`.
        "parameters": {"properties": {}} | with_items(tool["input_schema"]),
    } | ({"strict": True} if tool.get("strict") else {})


def output_format(schema: Json) -> dict[str, Json]:
    return {"name": "answer", "schema": schema, "strict": True}


def call_fields(call: Json) -> dict[str, str]:
    """Broken arguments were recorded as `{}`: bad JSON in history fails every later request."""
    return {"name": wire_name(call["name"]), "arguments": ordered_json(call["input"])}


def tool_use(id: Json, name: Json, arguments: Json) -> dict[str, Json]:
    text = "" if arguments is None else as_text(arguments)  # Some servers send an object.
    if text.startswith('"{'):  # Others encode the text twice.
        with suppress(ValueError):
            text = decode(text.encode())
    return {"type": "tool_use", "id": id, "name": name, **tool_input(text)}


def parts_of(content: Json) -> list[Json]:
    """A user's or a tool's content as text, image and binary document blocks only."""
    parts = []
    for block in blocks_of(content):
        source = block["source"] if block["type"] in ("image", "document") else {}
        if block["type"] == "text" or source.get("type") in ("base64", "url"):
            parts.append(block)
        elif source.get("type") in ("text", "content"):
            parts += parts_of(block.get("title")) + parts_of(
                source.get("data", source.get("content"))
            )
        else:
            parts += blocks_of(ordered_json(block))
    return parts


def result_parts(result: Json) -> list[Json]:
    """Neither API has a flag for a failed call, so the text says it."""
    return blocks_of("Error:" if result.get("is_error") else None) + parts_of(result.get("content"))


def source_url(block: Json) -> str:
    source = block["source"]
    if source["type"] == "url":
        return str(source["url"])
    return f"data:{source['media_type']};base64,{source['data']}"


def file_fields(block: Json) -> dict[str, str]:
    name = block.get("title") or "document"
    if block["source"]["media_type"] == "application/pdf":
        name = name.removesuffix(".pdf") + ".pdf"
    return {"filename": name, "file_data": source_url(block)}


def usage_of(reported: Json, tier: Json) -> dict[str, Json]:
    """Messages usage, whose `input_tokens` leaves out the cache. A zero means "not counted"."""
    reported = reported or {}
    usage: dict[str, Json] = {"service_tier": tier} if isinstance(tier, str) else {}
    total_input = _count(reported, "prompt_tokens", "input_tokens")
    output = _count(reported, "completion_tokens", "output_tokens")
    spent = reported.get("completion_tokens_details") or reported.get("output_tokens_details") or {}
    if thinking := _count(spent, "reasoning_tokens"):
        usage["output_tokens_details"] = {"thinking_tokens": thinking}
    if not total_input:
        return usage | {"output_tokens": output or None}
    details = reported.get("prompt_tokens_details") or reported.get("input_tokens_details") or {}
    read = _count(details, "cached_tokens") or _count(reported, *_CACHED)
    written = _count(details, "cache_write_tokens")
    if read + written > total_input >= max(read, written):
        read = max(0, read - written)  # OpenRouter counts what it has just written as read too.
    # Gemini and xAI count thinking only in the total.
    output = max(output, _count(reported, "total_tokens") - total_input)
    return usage | {
        "input_tokens": max(0, total_input - read - written),
        "output_tokens": output or None,
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
    }


def _count(table: Json, *names: str) -> int:
    count = next(filter(None, map(table.get, names)), 0)
    if not 0 <= count < 2**53:
        raise ValueError("`usage` holds something that is not a count")
    return int(count)


def message(head: Json, content: list[Json], stop: str | None, usage: Json) -> dict[str, Json]:
    """The Messages response. `stop` is None when the model finished of its own accord."""
    calls = any(block["type"] == "tool_use" for block in content)
    return {
        "id": head.get("id"),
        "model": head.get("model"),
        "role": "assistant",
        "content": content,
        "stop_reason": stop or ("tool_use" if calls else "end_turn"),
        "stop_sequence": None,
        "usage": usage,
    }
