"""A model request that grows by one message at a time, and is hashed and sized as it grows.

It has two sizes. `token_bound` is never too low, so money is reserved by it. `size` is a guess at
the tokens, which `density` corrects once a provider has counted them, and the window is kept by it.
"""

import copy
from collections.abc import Mapping
from dataclasses import astuple
from hashlib import sha256

from ..log import present
from ..specs import ModelLimits
from ..values import InvalidValue, Json, encode, to_json
from .attachments import tokens_of
from .reply_limit import ReplyLimit

BYTES_PER_TOKEN = 3  # Prose has about four, and JSON fewer.

_TOOL_PREAMBLE_TOKENS = 800  # Providers add their own instructions for using tools.
_DENSITIES = 0.5, 4.0  # A count outside these is not of the request alone.


class ModelRequest:
    """The body of a model call. Hashing it again costs nothing, unless its reply limit changes."""

    def __init__(self, body: Mapping[str, Json]) -> None:
        self._fields: dict[str, Json] = to_json({k: v for k, v in body.items() if k != "messages"})
        if not isinstance(self._fields.get("model"), str) or "messages" not in body:
            raise InvalidValue("a model request needs `model` and `messages`")
        self.model: str = self._fields["model"]
        self.settings: Json = self._fields.get("settings")
        self.reply_limit = ReplyLimit.of(self._fields)
        self.messages: list[Json] = []
        self.stopped_text: str | None = None  # What had been written when its run was stopped.
        after = {k: v for k, v in self._fields.items() if k > "messages"}
        self._closing = b"]," + encode(after)[1:]
        self._hashed_limit: int | None = self.reply_limit.wanted
        self._digest = sha256(opening := self._opening())
        # No token is shorter than a byte, so this bounds the input until a call has measured it.
        self.token_bound = len(opening) + len(self._closing)
        self.size = self.empty_size = self.token_bound // BYTES_PER_TOKEN
        self.density, self._counted = 1.0, 0  # The provider's tokens for each of `_counted`.
        self.token_bound += _TOOL_PREAMBLE_TOKENS if self._fields.get("tools") else 0
        for message in body["messages"]:
            self.append(to_json(message))

    def append(self, message: Json) -> None:
        """Add a message, which must be plain JSON that nothing will mutate."""
        data = encode(message)
        self._digest.update(b"," + data if self.messages else data)
        self.messages.append(message)
        most, usual = _attachment_corrections(message) if b'"source"' in data else (0, 0)
        self.token_bound += len(data) + most
        self.size += len(data) // BYTES_PER_TOKEN + usual

    def copy(self) -> "ModelRequest":
        twin = copy.copy(self)
        twin.messages, twin._digest = self.messages.copy(), self._digest.copy()
        twin.reply_limit, twin.stopped_text = ReplyLimit.of(self._fields), None
        twin.reply_limit.stated = self.reply_limit.stated
        return twin

    def succeed(self, earlier: "ModelRequest", added: Json) -> None:
        """Keep what is known of an earlier request to this model, which lacked only `added`."""
        self.density, self._counted = earlier.density, min(earlier._counted, self.size)
        self.reply_limit.succeed(earlier.reply_limit)
        # What the provider has counted needs no bound by its bytes.
        new = len(encode(added)) + _attachment_corrections({"content": added})[0]
        new += _TOOL_PREAMBLE_TOKENS
        new += 0 if self._closing == earlier._closing else len(self._closing)
        self.token_bound = min(self.token_bound, earlier.token_bound + new)

    def measures(self) -> Json:
        """All that is known of it beyond its body, for `restore`."""
        limits = [astuple(each) for each in (self.reply_limit.learnt, self.reply_limit.stated)]
        counts = [self.token_bound, self.density, self._counted, self.reply_limit.least]
        return [*counts, *map(list, limits)]

    def restore(self, measures: Json) -> None:
        self.token_bound, self.density, self._counted, least, learnt, stated = measures
        limit = self.reply_limit
        limit.least, limit.learnt, limit.stated = least, ModelLimits(*learnt), ModelLimits(*stated)

    def measured(self, input_tokens: int, output_tokens: int) -> None:
        """Replace the bound and the guess for the messages so far with the provider's count."""
        self.token_bound = input_tokens + output_tokens
        self.density = min(max(input_tokens / self.size, _DENSITIES[0]), _DENSITIES[1])
        self._counted = self.size

    @property
    def tokens(self) -> int:
        """The best guess at the input."""
        new = self.size - self._counted
        return int(self._counted * self.density + new * max(self.density, 1))

    def hash_with(self, max_tokens: int | None) -> str:
        """`hash_value` of the body with this reply limit."""
        if max_tokens != self._hashed_limit:
            self._hashed_limit = max_tokens
            self._digest = sha256(self._opening() + b",".join(map(encode, self.messages)))
        digest = self._digest.copy()
        digest.update(self._closing)
        return "sha256:" + digest.hexdigest()

    def body(self) -> dict[str, Json]:
        """The request as its latest attempt sends it."""
        messages = self.messages.copy()
        return {**self._fields, "max_tokens": self.reply_limit.tokens, "messages": messages}

    def _opening(self) -> bytes:
        before = {k: v for k, v in self._fields.items() if k < "messages"}
        return encode({**before, **present(max_tokens=self._hashed_limit), "messages": []})[:-2]


def size_of(message: Json) -> int:
    """What a message, or one of its blocks, adds to a request's `size`."""
    return len(encode(message)) // BYTES_PER_TOKEN + _attachment_corrections(message)[1]


def _attachment_corrections(block: Json) -> tuple[int, int]:
    """What to add to the bound and to the guess, since attachments are not charged by the byte."""
    if (tokens := tokens_of(block)) is not None:
        length = len(encode(block["source"]))
        return tokens.most - length, tokens.usual - length // BYTES_PER_TOKEN
    match block:
        case {"content": list(blocks)} if blocks:
            most, usual = map(sum, zip(*map(_attachment_corrections, blocks), strict=True))
            return most, usual
    return 0, 0
