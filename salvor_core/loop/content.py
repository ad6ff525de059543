"""Values as message content. These texts feed request hashes, so they never change."""

import re

from ..values import Json, as_text

MAX_RESULT_CHARACTERS = 100_000  # More is stored whole, and the model gets an excerpt.
_MAX_MEDIA_CHARACTERS = 6_900_000  # Base64 of the 5 MB that providers accept.
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_PDF_IN_BASE64 = "JVBERi0"  # Servers that know only images call a PDF a stream of octets.
_ATTACHMENTS = ("image", "document")
_SHORTENED = re.compile(r"\n\[Shortened from (\d+) characters\. For all, call [^\n]*\]\Z")
_MCP_RESULT_KEYS = {"content", "structuredContent", "isError", "_meta", "resultType"}
_FOR_CLIENTS = ("_meta", "annotations", "icons")


def user_content(input: Json) -> Json:
    """Text, unless the input is or lists an image or a document."""
    input = _from_mcp(input)  # As when a graph's edge leads from an MCP tool to an agent.
    items = input if isinstance(input, list) else [input]
    if not any(map(_is_media, items)):
        return as_text(input)
    return [item if _is_media(item) or _is_text(item) else _text(as_text(item)) for item in items]


def as_blocks(content: Json) -> list[Json]:
    return [_text(content)] if isinstance(content, str) else list(content)


def result_content(output: Json) -> Json:
    """A tool's output for the model: bounded text, or blocks if it holds images or documents."""
    if isinstance(output, str):
        return _excerpt(output)
    content = user_content(output)
    if isinstance(content, str):
        return _excerpt(content)
    return [_bounded(block) for block in content]


def tool_result(call: Json, content: Json, is_error: bool = False) -> Json:
    result = {"content": content, "tool_use_id": call.get("id", ""), "type": "tool_result"}
    return {**result, "is_error": True} if is_error else result


def assistant_message(blocks: list[Json]) -> Json:
    """The model's reply as a message. It is never empty, because providers refuse that."""
    return {"content": blocks or [_text("(no reply)")], "role": "assistant"}


def _from_mcp(output: Json) -> Json:
    """One copy of an MCP result, without the envelope. Anything else stays as it is."""
    match output:
        case {"content": list(items)} if output.keys() <= _MCP_RESULT_KEYS and all(
            isinstance(item, dict) and "type" in item for item in items
        ):
            blocks = [_mcp_block(item) for item in items]
            if any(map(_is_media, blocks)):
                return blocks
            # A server is meant to repeat its structured part as text, so that is only a fallback.
            text = "\n".join(block["text"] for block in blocks)
            if text.strip():
                return text
            structured = output.get("structuredContent")
            return text or "(no output)" if structured is None else as_text(structured)
    return output


def _mcp_block(item: Json) -> Json:
    match item.get("resource", item):
        case {"mimeType": str(kind), "data": str(data)} | {
            "mimeType": str(kind),
            "blob": str(data),
        }:
            kind = "application/pdf" if data.startswith(_PDF_IN_BASE64) else kind
            source = {"data": data, "media_type": kind, "type": "base64"}
            if kind in _IMAGE_TYPES or kind == "application/pdf":
                return {"source": source, "type": "image" if kind in _IMAGE_TYPES else "document"}
            return _text(f"[{kind} content is in the run log, and cannot be shown]")
        case {"blob": str()}:
            return _text("[binary content is in the run log, and cannot be shown]")
        case {"text": str(text)}:
            return _text(text)
    if _is_media(item):
        return item
    return _text(as_text({key: value for key, value in item.items() if key not in _FOR_CLIENTS}))


def _bounded(block: Json) -> Json:
    if _is_text(block):
        return _text(_excerpt(block["text"]))
    if len(str(block["source"].get("data", ""))) > _MAX_MEDIA_CHARACTERS:
        return _text(f"[this {block['type']} is in the run log, and is too large to show]")
    return block


def _excerpt(text: str) -> str:
    if len(text) <= MAX_RESULT_CHARACTERS:
        return text
    head, tail = text[: MAX_RESULT_CHARACTERS // 2], text[-MAX_RESULT_CHARACTERS // 10 :]
    omitted = len(text) - len(head) - len(tail)
    return (
        f"{head}\n[... excerpt: {omitted} of {len(text)} characters are omitted here;"
        f" the whole result is in the run log ...]\n{tail}"
    )


def _is_media(item: Json) -> bool:
    return (
        isinstance(item, dict)
        and item.get("type") in ("image", "document")
        and isinstance(item.get("source"), dict)
        and "type" in item["source"]
    )


def _is_text(item: Json) -> bool:
    return isinstance(item, dict) and item.get("type") == "text" and type(item.get("text")) is str


def _text(text: str) -> Json:
    return {"text": text, "type": "text"}


def is_attachment(block: Json) -> bool:
    return block.get("type") in _ATTACHMENTS


def contents_of(block: Json) -> list[Json]:
    """The blocks inside a result, or else the block itself."""
    return as_blocks(block.get("content") or []) if block.get("type") == "tool_result" else [block]


def text_of(block: Json) -> str:
    """A block as plain text, with a mark for each attachment. Reasoning gives none."""
    if block.get("type") == "tool_use":
        return f"[called `{block.get('name')}` with {as_text(block.get('input'))}]"
    inner = (b for b in contents_of(block) if b.get("type") in ("text", *_ATTACHMENTS))
    return "\n".join(
        f"[{b['type']}]" if is_attachment(b) else as_text(b.get("text")) for b in inner
    )


def cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}…"


def shortened_from(block: Json) -> int | None:
    """The length that a result had, if a view has a note in its place."""
    content = block.get("content")
    found = (
        _SHORTENED.search(content, max(len(content) - 150, 0)) if isinstance(content, str) else None
    )
    return int(found[1]) if found else None
