"""Changes to the copy of a history that is sent. Each is the same in every request."""

import base64
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from itertools import groupby

from salvor_core import Json
from salvor_core.toolkit import encode

from .blocks import blocks_of

EMPTY = "(empty)"  # Several APIs refuse a message of no text, or of only white space.
_SIGNATURES = {
    b"\x89PNG\r\n\x1a\n": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
    b"%PDF-": "application/pdf",
}


def has_attachments(messages: list[Json]) -> bool:
    return with_attachments(messages, left_out) != messages


def with_attachments(messages: list[Json], change: Callable[[Json], Json]) -> list[Json]:
    """The history in which `change` has replaced each image and binary document."""

    def visit(item: Json) -> Json:
        if item.get("type") in ("image", "document"):
            return item if item["source"]["type"] == "text" else change(item)
        if item.get("type", "tool_result") == "tool_result":  # A message has no type.
            content = item.get("content")
            return item | {"content": list(map(visit, content))} if type(content) is list else item
        return item

    return list(map(visit, messages))


def left_out(attachment: Json) -> Json:
    return {"type": "text", "text": f"[{attachment['type']} left out: this model cannot read it]"}


def truly_typed(attachment: Json) -> Json:
    """Providers refuse bytes that are not of their declared type, which is often a suffix's."""
    source, head = attachment["source"], b""
    if source["type"] == "base64":
        with suppress(ValueError):
            head = base64.b64decode(source["data"][:16])
    kind = next((kind for start, kind in _SIGNATURES.items() if head.startswith(start)), None)
    if head.startswith(b"RIFF") and head.endswith(b"WEBP"):
        kind = "image/webp"
    if kind in (None, source.get("media_type")):
        return attachment
    block = "document" if kind == "application/pdf" else "image"
    return {"type": block, "source": source | {"media_type": kind}}


def joined(messages: list[Json], *roles: str) -> list[Json]:
    """The history in which messages of one of these roles never follow each other."""
    result = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        if len(run) > 1 and role in roles:
            blocks = [block for message in run for block in blocks_of(message["content"])]
            blocks.sort(key=lambda block: block["type"] != "tool_result")  # Results come first.
            run = [{"role": role, "content": blocks}]
        result += run
    return result


def opened_by_the_user(messages: list[Json]) -> list[Json]:
    if messages and messages[0]["role"] == "assistant":
        return [{"role": "user", "content": "(The conversation begins.)"}, *messages]
    return messages


def signatures_in(messages: list[Json]) -> Iterator[int]:
    """A fingerprint of each block that a provider has signed or encrypted."""
    for message in messages:
        yield from map(_fingerprint, filter(_is_signed, blocks_of(message["content"])))


def without_signatures(messages: list[Json], stale: Container[int]) -> list[Json]:
    def kept(blocks: list[Json]) -> Iterator[Json]:
        for block in blocks:
            if not _is_signed(block) or _fingerprint(block) not in stale:
                yield block
            elif block["type"] == "tool_use":
                yield block | {"native": None}

    return [
        m | {"content": list(kept(m["content"]))} if isinstance(m["content"], list) else m
        for m in messages
    ]


def _is_signed(block: Json) -> bool:
    match block:
        case {"type": "tool_use", "native": {"data": {"extra_content": _}}}:  # Gemini's signature.
            return True
        case {"type": "thinking" | "redacted_thinking" | "reasoning"}:
            return not block.get("unsigned")
    return False


def _fingerprint(block: Json) -> int:
    return hash(encode(block))
