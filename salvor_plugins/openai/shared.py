"""What Responses and Chat Completions have in common."""

from salvor_core import Json
from salvor_core.toolkit import as_text, ordered_json

from ..providers.blocks import blocks_of, tool_input, wire_name


def function(tool: Json) -> dict[str, Json]:
    return {
        "name": wire_name(tool["name"]),
        "description": tool.get("description", ""),
        # OpenAI refuses an object schema with no `properties`.
        "parameters": {"properties": {}} | tool["input_schema"],
    }


def call_fields(call: Json) -> dict[str, str]:
    """Broken arguments were recorded as `{}`: bad JSON in history fails every later request."""
    return {"name": wire_name(call["name"]), "arguments": ordered_json(call["input"])}


def tool_use(id: Json, name: Json, arguments: Json) -> dict[str, Json]:
    text = "" if arguments is None else as_text(arguments)  # Some servers send an object.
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


def usage_of(reported: Json, input_name: str, output_name: str, tier: Json) -> dict[str, Json]:
    """Messages usage, whose `input_tokens` leaves out the cache. A zero means "not counted"."""
    reported = reported or {}
    usage = {"service_tier": tier} if isinstance(tier, str) else {}
    total_input, output = reported.get(input_name), reported.get(output_name)
    if not total_input:
        return usage | {"output_tokens": output or None}
    details = reported.get(f"{input_name}_details") or {}
    read, written = details.get("cached_tokens") or 0, details.get("cache_write_tokens") or 0
    # Gemini counts thinking only in the total.
    output = max(output or 0, (reported.get("total_tokens") or 0) - total_input)
    return usage | {
        "input_tokens": max(0, total_input - read - written),
        "output_tokens": output or None,
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
    }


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
