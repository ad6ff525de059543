"""Requests to Chat Completions: OpenAI, Gemini, Ollama, vLLM, llama.cpp and their like."""

from salvor_core import Json

from ..providers.blocks import blocks_of, native_data, text_of
from ..providers.client import HttpModelClient, Reply
from .chat_reply import ChatReply
from .shared import call_fields, file_fields, function, parts_of, result_parts, source_url


class ChatClient(HttpModelClient):
    default_provider = "openai-chat"
    path = "/chat/completions"

    def build(self, request: dict[str, Json]) -> dict[str, Json]:
        messages: list[Json] = []
        if system := text_of(request.get("system")):
            messages.append({"role": "system", "content": system})
        for message in request["messages"]:
            blocks = blocks_of(message["content"])
            if message["role"] == "assistant":
                messages.append(self._assistant(blocks))
            else:
                messages += _user(blocks)
        return {
            "messages": messages,
            "tools": [
                {"type": "function", "function": function(tool)}
                for tool in request.get("tools", ())
            ],
            "stream_options": {"include_usage": True},
        }

    def new_reply(self) -> Reply:
        return ChatReply(self.provider.name)

    def _assistant(self, blocks: list[Json]) -> Json:
        text = "".join(block["text"] for block in blocks if block["type"] == "text")
        message: dict[str, Json] = {"role": "assistant", "content": text}
        for block in blocks:
            own = native_data(self.provider.name, block)
            if block["type"] == "reasoning":
                message |= own
            elif block["type"] == "tool_use":
                call = {"id": block["id"], "type": "function", "function": call_fields(block)}
                message.setdefault("tool_calls", []).append(own | call)
                message["content"] = text or None
        return message


def _user(blocks: list[Json]) -> list[Json]:
    """A tool message holds only text, so a result's attachments follow in a user message."""
    messages, rest = [], []
    for block in blocks:
        if block["type"] != "tool_result":
            rest += parts_of([block])
            continue
        parts, id = result_parts(block), block["tool_use_id"]
        if attached := [part for part in parts if part["type"] != "text"]:
            parts += blocks_of("(The attachments are in the next user message.)")
            rest += blocks_of(f"Attachments of tool call {id}:") + attached
        messages.append({"role": "tool", "tool_call_id": id, "content": text_of(parts)})
    if any(part["type"] != "text" for part in rest):
        messages.append({"role": "user", "content": list(map(_part, rest))})
    elif rest or not messages:
        messages.append({"role": "user", "content": text_of(rest)})
    return messages


def _part(block: Json) -> Json:
    if block["type"] == "text":
        return {"type": "text", "text": block["text"]}
    if block["type"] == "image":
        return {"type": "image_url", "image_url": {"url": source_url(block)}}
    if block["source"]["type"] == "url":  # This API fetches images, but not documents.
        return {"type": "text", "text": f"[document at {source_url(block)}]"}
    return {"type": "file", "file": file_fields(block)}
