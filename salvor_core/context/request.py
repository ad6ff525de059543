"""A model request that grows by one message at a time, and is hashed as it grows."""

import copy
from collections.abc import Mapping
from hashlib import sha256

from ..values import InvalidValue, Json, encode, sort_keys, to_json

_TOOL_PREAMBLE_TOKENS = 800  # Providers add their own instructions for using tools.
_IMAGE_TOKENS = 6_000  # Providers scale images down to less than this.
_LINKED_DOCUMENT_TOKENS = 200_000


class ModelRequest:
    """The body of a model call.

    Its `hash` equals `hash_value(body)`, at a cost that does not grow with the history.
    """

    def __init__(self, body: Mapping[str, Json]) -> None:
        self._fields: dict[str, Json] = to_json({k: v for k, v in body.items() if k != "messages"})
        if not isinstance(self._fields.get("model"), str) or "messages" not in body:
            raise InvalidValue("a model request needs `model` and `messages`")
        self.model: str = self._fields["model"]
        self.max_tokens = int(self._fields.get("max_tokens", 4096))
        self.settings: Json = self._fields.get("settings")
        self.messages: list[Json] = []
        before = {k: v for k, v in self._fields.items() if k < "messages"}
        after = {k: v for k, v in self._fields.items() if k > "messages"}
        opening = encode({**before, "messages": []})[:-2]
        self._digest = sha256(opening)
        self._closing = b"]," + encode(after)[1:]
        # No token is shorter than a byte, so this bounds the input until a call has measured it.
        self.token_bound = len(opening) + len(self._closing)
        self.token_bound += _TOOL_PREAMBLE_TOKENS if self._fields.get("tools") else 0
        for message in body["messages"]:
            self.append(to_json(message))

    def append(self, message: Json) -> None:
        """Add a message, which must be plain JSON that nothing will mutate."""
        data = encode(message)
        self._digest.update(b"," + data if self.messages else data)
        self.messages.append(message)
        self.token_bound += len(data) + (_media_correction(message) if b'"source"' in data else 0)

    def copy(self) -> "ModelRequest":
        twin = copy.copy(self)
        twin.messages, twin._digest = self.messages.copy(), self._digest.copy()
        return twin

    def sort_fields(self) -> None:
        """Send the schemas as 0.1.0 did. The reasoning that it recorded is signed against them."""
        self._fields = sort_keys(self._fields)

    def measured(self, tokens: int) -> None:
        """Replace the bound on the messages so far with what the provider counted."""
        self.token_bound = tokens or self.token_bound

    @property
    def hash(self) -> str:
        digest = self._digest.copy()
        digest.update(self._closing)
        return "sha256:" + digest.hexdigest()

    def body(self) -> dict[str, Json]:
        return {"max_tokens": self.max_tokens, **self._fields, "messages": self.messages.copy()}


def _media_correction(block: Json) -> int:
    """Images and linked documents are not charged by their size in the request."""
    match block:
        case {"type": "image", "source": source}:
            return _IMAGE_TOKENS - len(encode(source))
        case {"type": "document", "source": {"type": "url" | "file"}}:
            return _LINKED_DOCUMENT_TOKENS
        case {"content": list(blocks)}:
            return sum(map(_media_correction, blocks))
    return 0
