"""Content blocks, as every provider's client reads and writes them.

What only one provider understands travels in a block's `native` key, with that provider's name, so
that it goes back to that provider and to no other.
"""

import re
from collections.abc import Iterator
from hashlib import sha256
from itertools import count

from salvor_core import InvalidValue, Json
from salvor_core.toolkit import brief, encode, parse_json

OUR_KEYS = ("native", "invalid_arguments", "strict")
THINKING = ("thinking", "redacted_thinking")
OUR_TYPES = ("reasoning", "native")
SAID = ("text", "commentary")  # Commentary is what a model says on the way to its answer.

_UNSAFE = re.compile(r"[^a-zA-Z0-9_-]")
_BASE64 = re.compile(rb'(?:"data":"|;base64,)([A-Za-z0-9+/=]{1000,})')


def blocks_of(content: Json) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def text_of(content: Json) -> str:
    return "\n".join(block["text"] for block in blocks_of(content) if block["type"] == "text")


def native(provider: str, data: dict[str, Json]) -> dict[str, Json]:
    """The keys to add to a block, to carry `data`."""
    return {"native": {"provider": provider, "data": data}} if data else {}


def native_data(provider: str, block: Json) -> dict[str, Json]:
    match block.get("native"):
        case {"provider": name, "data": dict(data)} if name == provider:
            return data
    return {}


def tool_input(arguments: str) -> dict[str, Json]:
    """The keys of a `tool_use` block for these arguments, which may be empty or broken."""
    try:
        value = parse_json(arguments, "the arguments") if arguments.strip() else {}
    except InvalidValue as error:
        return {"input": {}, "invalid_arguments": brief(str(error), 160)}
    if not isinstance(value, dict):
        return {"input": {}, "invalid_arguments": "the arguments are not a JSON object"}
    return {"input": value}


def tool_uses(messages: list[Json]) -> Iterator[Json]:
    for message in messages:
        if message["role"] == "assistant":
            yield from (b for b in blocks_of(message["content"]) if b["type"] == "tool_use")


def make_ids_unique(content: list[Json], history: list[Json]) -> None:
    """Some servers give a call no id, or the same one twice; results are paired by id."""
    calls = [block for block in content if block["type"] == "tool_use"]
    used = {block["id"] for block in tool_uses(history)} if calls else set()
    minted = (f"call_{len(history)}_{number}" for number in count(1))
    for call in calls:
        while not call.get("id") or call["id"] in used:
            call["id"] = next(minted)
        used.add(call["id"])


def wire_name(name: str, limit: int = 64) -> str:
    """`name` if providers accept it; otherwise a stable stand-in that they do."""
    if 0 < len(name) <= limit and not _UNSAFE.search(name):
        return name
    return f"{_UNSAFE.sub('_', name)[: limit - 9]}_{sha256(encode(name)).hexdigest()[:8]}"


def estimate_tokens(data: bytes) -> int:
    """On the high side: a token is about 4 bytes of prose, and an image about 1,600 tokens."""
    attachments = [match.end(1) - match.start(1) for match in _BASE64.finditer(data)]
    text = len(data) - sum(attachments)
    return text // 3 + 1 + sum(max(1600, size // 100) for size in attachments)
