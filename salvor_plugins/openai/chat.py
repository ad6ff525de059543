"""Requests to Chat Completions: OpenAI, Gemini, Ollama, vLLM, llama.cpp and their like."""

import re
from hashlib import sha256
from typing import NamedTuple

from salvor_core import Json
from salvor_core.toolkit import encode, ordered_json

from ..providers import azure
from ..providers.blocks import SAID, blocks_of, native_data, text_of, wire_name
from ..providers.client import Reply
from ..providers.history import EMPTY, joined, opened_by_the_user
from ..providers.mending import Mend, Mends
from ..providers.offers import Offer
from ..providers.schemas import without
from .chat_calls import extra_of
from .chat_reply import ChatReply
from .chat_text import content_of
from .gemini import gemini_schema
from .shared import (
    OpenAIStyleClient,
    call_fields,
    file_fields,
    function,
    output_format,
    parts_of,
    result_parts,
    source_url,
)

_MISTRAL_MODEL = re.compile(r"(mi|mini|magi|dev|code)stral|[mp]ixtral|voxtral")
_LONGEST_ID = 40
# What Gemini takes for the signature of a call that it did not make.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
# A server that holds a reply to a schema may not show the schema to the model.
_FORMAT_PROMPT = "Reply with only a JSON object that has this schema: "


class _Dialect(NamedTuple):
    """What one server, or one model's chat template, wants of a history."""

    gemini: bool  # A signature on calls, and the user to speak first.
    mistral: bool  # Turns that alternate, and call ids of nine letters and digits.
    reasoning_with_calls: bool
    no_reasoning: bool
    short_ids: bool


class ChatClient(OpenAIStyleClient):
    default_provider = "openai-chat"
    path = "/chat/completions"

    def url(self, model_id: str) -> str:
        if self.provider.vendor == "azure":
            return azure.chat_root(self.settings.base_url, model_id) + self.path
        return super().url(model_id)

    def build(self, request: dict[str, Json], offer: Offer, mends: Mends) -> dict[str, Json]:
        dialect = self._dialect(request["model"], mends)
        system = [text_of(request.get("system"))]
        if offer.format and not offer.tools:
            system.append(_FORMAT_PROMPT + ordered_json(offer.format))
        messages = self._messages(request["messages"], dialect)
        if prompt := "\n\n".join(filter(str.strip, system)):
            messages.insert(0, {"role": "system", "content": prompt})
        functions = list(map(function, offer.tools))
        if dialect.gemini or "gemini" in request["model"]:
            functions = [f | {"parameters": gemini_schema(f["parameters"])} for f in functions]
        body: dict[str, Json] = {
            "messages": messages,
            "tools": [{"type": "function", "function": each} for each in functions],
        }
        # Mistral counts unasked, and has refused to be asked.
        if Mend.NO_STREAM_OPTIONS not in mends and self.provider.vendor != "mistral":
            body["stream_options"] = {"include_usage": True}
        if offer.format:
            schema = output_format(offer.format)
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        return body | dict(request["settings"])

    def new_reply(self, request: dict[str, Json]) -> Reply:
        names = [wire_name(tool["name"]) for tool in request.get("tools", ())]
        return ChatReply(self.provider.name, names, request["max_tokens"])

    def _dialect(self, model_id: str, mends: Mends) -> _Dialect:
        server = f"{self.provider.name} {self.settings.base_url}"
        mistral = "mistral" in server or _MISTRAL_MODEL.search(model_id.lower())
        thinks = re.search("deepseek|moonshot", server)
        return _Dialect(
            gemini=self.provider.name == "gemini" or "generativelanguage.google" in server,
            mistral=bool(mistral) or Mend.ALTERNATING in mends,
            reasoning_with_calls=bool(thinks) or Mend.EMPTY_REASONING in mends,
            no_reasoning=Mend.NO_REASONING in mends,
            short_ids=self.provider.vendor in ("openai", "azure"),
        )

    def _messages(self, history: list[Json], dialect: _Dialect) -> list[Json]:
        history = joined(history, "user", "assistant")
        messages: list[Json] = []
        for turn in opened_by_the_user(history) if dialect.gemini or dialect.mistral else history:
            blocks = blocks_of(turn["content"])
            if turn["role"] == "assistant":
                messages.append(self._assistant(blocks, dialect))
                continue
            for message in _user(blocks, dialect):
                after_tool = bool(messages) and messages[-1]["role"] == "tool"
                if dialect.mistral and after_tool and message["role"] == "user":
                    messages.append({"role": "assistant", "content": "OK."})
                messages.append(message)
        return messages

    def _assistant(self, blocks: list[Json], dialect: _Dialect) -> Json:
        text = "".join(block["text"] for block in blocks if block["type"] in SAID)
        reasoning: dict[str, Json] = {}
        calls = []
        for block in blocks:
            own = native_data(self.provider.name, block)
            if block["type"] == "reasoning" and "type" not in own and not dialect.no_reasoning:
                reasoning |= own  # One with a type is from this provider's Responses API.
            elif block["type"] == "tool_use":
                id = _call_id(block["id"], dialect)
                call = {"id": id, "type": "function", "function": call_fields(block)}
                calls.append(extra_of(own) | call)
        message: Json = {"role": "assistant", "content": content_of(text, reasoning)}
        message |= without(reasoning, "tagged", "part")
        if not calls:
            blank = not text.strip() and not self.provider.self_hosted
            return message | {"content": EMPTY} if blank else message
        if dialect.gemini:
            calls[0].setdefault("extra_content", _UNSIGNED)
        if dialect.reasoning_with_calls and not dialect.no_reasoning:
            message.setdefault("reasoning_content", "")
        return message | {"content": message["content"] or None, "tool_calls": calls}


def _call_id(id: str, dialect: _Dialect) -> str:
    if dialect.mistral and not (len(id) == 9 and id.isascii() and id.isalnum()):
        return sha256(encode(id)).hexdigest()[:9]
    return wire_name(id, _LONGEST_ID) if dialect.short_ids and len(id) > _LONGEST_ID else id


def _user(blocks: list[Json], dialect: _Dialect) -> list[Json]:
    """A tool message holds only text, so a result's attachments follow in a user message."""
    messages: list[Json] = []
    rest = []
    for block in blocks:
        if block["type"] != "tool_result":
            rest += parts_of([block])
            continue
        parts, id = result_parts(block), _call_id(block["tool_use_id"], dialect)
        if attached := [part for part in parts if part["type"] != "text"]:
            parts += blocks_of("(The attachments are in the next user message.)")
            rest += blocks_of(f"Attachments of tool call {id}:") + attached
        messages.append({"role": "tool", "tool_call_id": id, "content": text_of(parts)})
    rest = [part for part in rest if part["type"] != "text" or part["text"].strip()]
    if any(part["type"] != "text" for part in rest):
        messages.append({"role": "user", "content": list(map(_part, rest))})
    elif rest or not messages:
        messages.append({"role": "user", "content": text_of(rest) or EMPTY})
    return messages


def _part(block: Json) -> Json:
    if block["type"] == "text":
        return {"type": "text", "text": block["text"]}
    if block["type"] == "image":
        return {"type": "image_url", "image_url": {"url": source_url(block)}}
    if block["source"]["type"] == "url":  # This API fetches images, but not documents.
        return {"type": "text", "text": f"[document at {source_url(block)}]"}
    return {"type": "file", "file": file_fields(block)}
