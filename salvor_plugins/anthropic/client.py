"""Requests to the Messages API.

A thinking block's signature covers everything before it, so the history must be the same in every
request. We change a block only where the API would refuse it, and always in the same way.
"""

from salvor_core import Json
from salvor_core.toolkit import serialize

from ..providers.blocks import OUR_KEYS, OUR_TYPES, wire_name
from ..providers.client import HttpModelClient, Reply
from ..providers.settings import Key
from .reply import MessagesReply

API_VERSION = "2023-06-01"  # Later ones refuse `temperature`, which agents may pass through.
OAUTH_BETA = "oauth-2025-04-20"
_CACHEABLE_BYTES = 2000  # The API caches nothing shorter than some hundreds of tokens.


class AnthropicClient(HttpModelClient):
    default_provider = "anthropic"
    path = "/v1/messages"
    name_limit = 128

    def headers(self, key: Key | None) -> dict[str, str]:
        oauth = self.settings.api_key_kind == "oauth"
        bearer = oauth or (key is not None and key.source == "ANTHROPIC_AUTH_TOKEN")
        headers = {"anthropic-version": API_VERSION} | super().headers(key if bearer else None)
        if key and not bearer:
            headers["x-api-key"] = key.secret
        if key and oauth:
            betas = (OAUTH_BETA, headers.get("anthropic-beta"))
            headers["anthropic-beta"] = ",".join(filter(None, betas))
        return headers

    def build(self, request: dict[str, Json]) -> dict[str, Json]:
        body = {
            "system": request.get("system") or None,
            "messages": [self._message(message) for message in request["messages"]],
            "tools": [
                tool | {"name": wire_name(tool["name"], self.name_limit)}
                for tool in request.get("tools", ())
            ],
        }
        default = {"type": "ephemeral"} if self.settings.prompt_caching else None
        if cache := (request.get("settings") or {}).get("cache_control", default):
            _mark_for_caching(body, cache)
        return body

    def new_reply(self) -> Reply:
        return MessagesReply()

    def _message(self, message: Json) -> Json:
        content = message["content"]
        if not isinstance(content, str):
            content = [self._block(block) for block in content if _accepted(block)]
        return message | {"content": content or "(empty)"}  # The API refuses an empty message.

    def _block(self, block: Json) -> Json:
        block = {name: value for name, value in block.items() if name not in OUR_KEYS}
        # The ids and names of calls made through another provider may have other characters.
        if block["type"] == "tool_use":
            block["id"] = wire_name(block["id"], self.name_limit)
            block["name"] = wire_name(block["name"], self.name_limit)
        elif block["type"] == "tool_result":
            block["tool_use_id"] = wire_name(block["tool_use_id"], self.name_limit)
            if isinstance(block.get("content"), list):
                block["content"] = list(filter(_accepted, block["content"])) or ""
        return block


def _accepted(block: Json) -> bool:
    return block["type"] not in OUR_TYPES and (block["type"] != "text" or bool(block["text"]))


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
