"""Requests to the Messages API.

A thinking block's signature covers everything before it, so the history must be the same in every
request. We change a block only where the API would refuse it, and always in the same way.
"""

import re

from salvor_core import Json
from salvor_core.toolkit import serialize

from ..providers.blocks import (
    OUR_KEYS,
    OUR_TYPES,
    SAID,
    THINKING,
    blocks_of,
    estimate_tokens,
    wire_name,
)
from ..providers.client import HttpModelClient, Reply
from ..providers.history import EMPTY, joined, opened_by_the_user
from ..providers.keys import Key
from ..providers.mending import Mend, Mends
from ..providers.offers import Offer, Strictness
from ..providers.strict import ANTHROPIC
from .reply import MessagesReply

API_VERSION = "2023-06-01"  # Later ones refuse `temperature`, which agents may pass through.
OAUTH_BETA = "oauth-2025-04-20"
_CACHEABLE_BYTES = 2000  # The API caches nothing shorter than some hundreds of tokens.
_HAS_STRUCTURED_OUTPUT = re.compile(r"claude-(opus-4-1\b|[a-z]+-(4-[5-9]\b|[5-9]))")


class AnthropicClient(HttpModelClient):
    default_provider = "anthropic"
    path = "/v1/messages"
    name_limit = 128
    limited_counts = ("input_tokens", "cache_creation_input_tokens")  # Cache reads are not limited.

    def headers(self, key: Key | None) -> dict[str, str]:
        headers = {"anthropic-version": API_VERSION} | super().headers(key)
        if key and self.settings.api_key_kind == "oauth":
            betas = (OAUTH_BETA, headers.get("anthropic-beta"))
            headers["anthropic-beta"] = ",".join(filter(None, betas))
        return headers

    def key_headers(self, key: Key) -> dict[str, str]:
        kind = self.settings.api_key_kind
        if kind in ("bearer", "oauth") or key.source == "ANTHROPIC_AUTH_TOKEN":
            return super().key_headers(key)
        return {"x-api-key": key.secret}

    def strictness(self, model_id: str, history: list[Json]) -> Strictness:
        # Thinking is signed against the tools as they were sent, so they must stay that way.
        blocks = (block for message in history for block in blocks_of(message["content"]))
        thought = next((block for block in blocks if block["type"] in THINKING), None)
        able = bool(
            _HAS_STRUCTURED_OUTPUT.search(model_id) and (not thought or "strict" in thought)
        )
        return Strictness(ANTHROPIC, tools=able, format=able)

    def limited_as(self, model_id: str) -> str:
        """Models of one class and generation, such as Opus 4, share their limits."""
        return found[0] if (found := re.match(r"claude-[a-z]+-\d+", model_id)) else model_id

    def limited_input(self, request: dict[str, Json], estimate: int) -> int:
        messages = request["messages"]
        cached = self.settings.prompt_caching and len(messages) > 2
        return estimate_tokens(serialize(messages[-2:])) if cached else estimate

    def build(self, request: dict[str, Json], offer: Offer, mends: Mends) -> dict[str, Json]:
        settings, system = request["settings"], request.get("system")
        messages = request["messages"]
        if Mend.ALTERNATING in mends:  # Anthropic's own server does this for itself.
            messages = opened_by_the_user(joined(messages, "user", "assistant"))
        body: dict[str, Json] = {
            "system": self._content(system or "") or None,
            "messages": [m | {"content": self._content(m["content"]) or EMPTY} for m in messages],
            "tools": [t | {"name": wire_name(t["name"], self.name_limit)} for t in offer.tools],
        }
        default = {"type": "ephemeral"} if self.settings.prompt_caching else None
        if cache := settings.get("cache_control", default):
            _mark_for_caching(body, cache)
        body |= settings
        if offer.format:
            output = {"format": {"type": "json_schema", "schema": offer.format}}
            body["output_config"] = (body.get("output_config") or {}) | output
        if Mend.NO_THINKING in mends:  # Older models cannot start to think in mid-turn.
            body["thinking"] = None
        return body

    def new_reply(self, request: dict[str, Json]) -> Reply:
        return MessagesReply()

    def _content(self, content: Json) -> Json:
        """The content without blank text, which the API refuses."""
        if isinstance(content, str):
            return content if content.strip() else ""
        return [self._block(block) for block in content if _accepted(block)]

    def _block(self, block: Json) -> Json:
        block = {name: value for name, value in block.items() if name not in OUR_KEYS}
        if block["type"] in SAID:
            block["type"] = "text"
        # The ids and names of calls made through another provider may have other characters.
        elif block["type"] == "tool_use":
            block["id"] = wire_name(block["id"], self.name_limit)
            block["name"] = wire_name(block["name"], self.name_limit)
        elif block["type"] == "tool_result":
            block["tool_use_id"] = wire_name(block["tool_use_id"], self.name_limit)
            nothing = EMPTY if block.get("is_error") else ""  # An error must say something.
            block["content"] = self._content(block.get("content") or "") or nothing
        return block


def _accepted(block: Json) -> bool:
    return bool(block["text"].strip()) if block["type"] in SAID else block["type"] not in OUR_TYPES


def _mark_for_caching(body: dict[str, Json], cache: Json) -> None:
    """Mark two prefixes for the prompt cache.

    The whole request is cached for this run's next turn. The system prompt and tools are cached
    apart, so that other runs of the agent can reuse them.
    """
    body["cache_control"] = cache
    system, tools = body["system"], body["tools"]
    if len(serialize([system, tools])) < _CACHEABLE_BYTES:
        return
    if isinstance(system, str):
        body["system"] = [{"type": "text", "text": system, "cache_control": cache}]
    elif not system:
        tools[-1]["cache_control"] = cache
