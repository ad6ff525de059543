"""The tool by which a model reads what was taken out of its view.

It reads only the conversation's own messages, which a replay rebuilds from the log, so a call of it
needs no record. These texts feed request hashes, so they never change.
"""

from ..specs import FETCH_TOOL
from ..values import Json, join_violations, validate_against_schema
from .content import as_blocks, contents_of, is_attachment, text_of
from .history import History
from .notes import text_block

_COUNT = {"type": "integer", "minimum": 0}
_SCHEMA = {
    "type": "object",
    "properties": {
        "search": {"type": "string"},
        "message": _COUNT,
        "part": _COUNT,
        "offset": _COUNT,
    },
}
FETCH_OFFER = {
    "name": FETCH_TOOL,
    "description": (
        "Read an earlier part of this conversation by `message` and `part`, from the character at"
        " `offset`. Or find those numbers with `search`."
    ),
    "input_schema": _SCHEMA,
}

_LONGEST_PAGE = 50_000
_AROUND = 80


def fetch(history: History, input: Json) -> tuple[Json, bool]:
    """The result of a call, and whether it is an error."""
    if isinstance(input, dict):
        input = {name: value for name, value in input.items() if value is not None}
    if problems := join_violations(validate_against_schema(input, _SCHEMA)):
        return f"The input does not match its schema: {problems}", True
    history.require_whole()
    page = min(history.room, _LONGEST_PAGE)  # In characters, so a third of the room at most.
    if input.get("search") and "message" not in input:
        return _search(history, input["search"], page), False
    if (number := int(input.get("message", -1))) not in range(len(history.messages)):
        return f"Give `search`, or a `message` from 0 to {len(history.messages) - 1}.", True
    blocks = as_blocks(history.messages[number]["content"])
    if "part" in input:
        if (part := int(input["part"])) >= len(blocks):
            return f"Message {number} has parts 0 to {len(blocks) - 1}.", True
        blocks = [blocks[part]]
    whole, offset = "\n".join(filter(None, map(text_of, blocks))), int(input.get("offset", 0))
    text = whole[offset : offset + page] or "[There is no text there.]"
    if offset + page < len(whole):
        text += f"\n[There are {len(whole)} characters. For more, use offset {offset + page}.]"
    attachments = [each for block in blocks for each in contents_of(block) if is_attachment(each)]
    return [text_block(text), *attachments] if attachments and not offset else text, False


def _search(history: History, wanted: str, page: int) -> str:
    """The places that have every word, newest first."""
    words, found = wanted.lower().split(), []
    for number in reversed(range(len(history.messages) - 1)):  # The last is this very call.
        for part, block in enumerate(as_blocks(history.messages[number]["content"])):
            lower = (text := text_of(block)).lower()
            if words and block.get("name") != FETCH_TOOL and all(w in lower for w in words):
                at = lower.index(words[0]) if (at := lower.find(wanted.lower())) < 0 else at
                start = max(at - _AROUND, 0)
                excerpt = " ".join(text[start : at + 2 * _AROUND].split())
                found.append(f"message {number}, part {part}, offset {start}: {excerpt}")
                if (page := page - len(found[-1])) < 0:
                    return "\n".join([*found, "[There may be earlier matches.]"])
    return "\n".join(found) or "Nothing in this conversation has all of those words."
