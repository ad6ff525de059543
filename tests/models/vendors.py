"""The three APIs, as strict as their vendors about fields, pairing and signatures.

Each is stateless: turn k of `turns` answers a history that holds k replies. A turn is a text, or a
list of (tool name, arguments as JSON text).
"""

import json
import re
from hashlib import sha256

from models.standin import require

KEY = "sk-made-up-0123456789"
NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
LONG_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")


def sign(*values):
    return sha256(json.dumps(values).encode()).hexdigest()


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def only(value, allowed, required=""):
    require(set(value) <= set(f"{allowed} {required}".split()), f"extra fields in {value}")
    require(set(required.split()) <= set(value), f"missing fields in {value}")


def is_object(arguments):
    try:
        return isinstance(json.loads(arguments), dict)
    except ValueError:
        return False


def check_strict(schema, all_required):
    allowed = "type anyOf title description enum const format items minItems"
    allowed += " minimum maximum pattern maxItems" if all_required else ""
    only(schema, f"{allowed} properties required additionalProperties")
    fields = schema.get("properties", {})
    if schema.get("type") == "object":
        require(schema.get("additionalProperties") is False, "an object is open")
        require(not all_required or schema["required"] == list(fields), "a field is optional")
    items = [schema["items"]] if schema.get("type") == "array" else []
    for inner in [*fields.values(), *schema.get("anyOf", ()), *items]:
        check_strict(inner, all_required)


class Vendor:
    def __init__(self, *turns):
        self.turns = turns or ("Hello.",)
        self.key = KEY
        self.usage = (20, 7)
        self.settings = ""  # More fields to accept.
        self.served = {}  # What the reply says of its tier, speed and so on.

    def check_key(self, given):
        require(self.key is None or given == self.key, f"invalid key: {given}", 401)

    def turn(self, number):
        turn = self.turns[min(number, len(self.turns) - 1)]
        return (turn, []) if isinstance(turn, str) else ("Let me look.", turn)


class Messages(Vendor):
    model, path = "claude-sonnet-5-6", "/v1/messages"

    def check(self, headers, body):
        self.check_key(headers.get("x-api-key") or headers.get("authorization", "")[7:])
        require(headers.get("anthropic-version") == "2023-06-01", "bad version")
        optional = "system tools cache_control temperature output_config thinking"
        only(body, f"{optional} {self.settings}", "model max_tokens messages stream")
        require(":" not in body["model"], "unknown model", 404)
        for tool in body.get("tools", ()):
            require(LONG_NAME.fullmatch(tool["name"]), "bad tool name")
            require("type" in tool or tool["input_schema"]["type"] == "object", "bad schema")
            if tool.get("strict"):
                check_strict(tool["input_schema"], all_required=False)
        owed, seen = [], set()
        for index, message in enumerate(body["messages"]):
            only(message, "", "role content")
            require(message["content"], "empty message")
            blocks = message["content"] if isinstance(message["content"], list) else []
            given = [block.get("tool_use_id") for block in blocks[: len(owed)]]
            require(given == owed, f"tool_use ids {owed} need results right after them")
            results = [block for block in blocks if block["type"] == "tool_result"]
            require(len(results) == len(owed), "a result has no call")
            owed = [block["id"] for block in blocks if block["type"] == "tool_use"]
            require(not seen & set(owed), "tool_use ids must be unique")
            seen |= set(owed)
            for block in blocks:
                self._check_block(block)
            if any(block["type"].endswith("thinking") for block in blocks):
                issued = self.blocks(body, body["messages"][:index])
                require(blocks == issued, "thinking, or what came before it, was modified")
        require(not owed, "the last calls have no results")

    def _check_block(self, block):
        if block["type"] == "text":
            only(block, "citations", "type text")
            require(block["text"], "text blocks must not be empty")
        elif block["type"] == "tool_use":
            only(block, "caller", "type id name input")
            require(NAME.fullmatch(block["id"]) and NAME.fullmatch(block["name"]), "bad id or name")
            require(isinstance(block["input"], dict), "input must be an object")
        else:
            known = "thinking redacted_thinking hologram tool_result image document"
            require(block["type"] in known.split(), f"unknown block {block['type']}")

    def blocks(self, body, history):
        number = sum(message["role"] == "assistant" for message in history)
        text, calls = self.turn(number)
        signature = sign(body["model"], body.get("system"), body.get("tools"), history)
        return [
            {"type": "thinking", "thinking": "Hm\u2028é🙂", "signature": signature},
            {"type": "redacted_thinking", "data": signature[::-1]},
            {"type": "hologram", "z": [1.0, 10**30, None], "a": {"b": ""}},
            {"type": "text", "text": text},
            *(
                {
                    "type": "tool_use",
                    "id": f"toolu_{number}_{index}",
                    "name": name,
                    "input": json.loads(arguments) if is_object(arguments) else {},
                    "caller": {"type": "direct"},
                }
                for index, (name, arguments) in enumerate(calls)
            ),
        ]

    def events(self, body):
        _, calls = self.turn(sum(message["role"] == "assistant" for message in body["messages"]))
        arguments = (text for _, text in calls)
        usage = {"input_tokens": self.usage[0], "output_tokens": 1, "cache_read_input_tokens": 100}
        head = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"]}
        yield {"type": "message_start", "message": head | {"content": [], "usage": usage}}
        yield {"type": "ping"}
        for index, block in enumerate(self.blocks(body, body["messages"])):
            deltas = []
            if block["type"] == "tool_use":
                block["input"], pieces = {}, ("", *halves(next(arguments)))
                deltas = [{"type": "input_json_delta", "partial_json": p} for p in pieces]
            for name in ("text", "thinking", "signature"):
                if name in block:
                    pieces = [block[name]] if name == "signature" else halves(block[name])
                    deltas += [{"type": f"{name}_delta", name: piece} for piece in pieces]
                    block[name] = ""
            yield {"type": "content_block_start", "index": index, "content_block": block}
            yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
            yield {"type": "content_block_stop", "index": index}
        yield {
            "type": "message_delta",
            "delta": {"stop_reason": "tool_use" if calls else "end_turn", "stop_sequence": None},
            "usage": {"output_tokens": self.usage[1], "input_tokens": None} | self.served,
        }
        yield {"type": "message_stop"}


class Chat(Vendor):
    """Wants its reasoning back as DeepSeek does, and its signatures as Gemini does."""

    model, path = "vllm:qwen3:8b", "/chat/completions"

    def check(self, headers, body):
        self.check_key(headers.get("authorization", "")[7:])
        optional = "tools stream_options max_tokens max_completion_tokens temperature"
        optional += " response_format"
        only(body, f"{optional} {self.settings}", "model messages stream")
        require(body.get("tools") != [], "tools must not be empty")
        for tool in body.get("tools", ()):
            require(NAME.fullmatch(tool["function"]["name"]), "bad tool name")
            require(tool["function"]["parameters"]["type"] == "object", "bad schema")
        owed = []
        for message in body["messages"]:
            if message["role"] == "tool":
                only(message, "", "role tool_call_id content")
                require(isinstance(message["content"], str), "a tool message holds only text")
                require(owed and owed.pop(0) == message["tool_call_id"], "a result has no call")
                continue
            require(not owed, f"calls {owed} have no results")
            only(message, "tool_calls reasoning_content", "role content")
            for call in message.get("tool_calls", ()):
                only(call, "extra_content", "id type function")
                require(is_object(call["function"]["arguments"]), "bad JSON in history", 500)
                if call["id"].startswith("chat_"):
                    require(call.get("extra_content") == self.extra(call["id"]), "no signature")
                    require(message.get("reasoning_content") == "Hm\u2028é🙂", "no reasoning")
                owed.append(call["id"])
        require(not owed, f"calls {owed} have no results")

    def extra(self, id):
        return {"google": {"thought_signature": sign(id)}}

    def events(self, body):
        number = sum(message["role"] == "assistant" for message in body["messages"])
        text, calls = self.turn(number)
        deltas = [{"role": "assistant", "content": None}]
        deltas += [{"reasoning_content": piece} for piece in halves("Hm\u2028é🙂")]
        deltas += [{"content": piece} for piece in halves(text)]
        for index, (name, arguments) in enumerate(calls):
            id = f"chat_{number}_{index}"
            parts = [{"id": id, "type": "function", "function": {"name": name, "arguments": ""}}]
            parts += [{"function": {"arguments": piece}} for piece in halves(arguments)]
            parts += [{"extra_content": self.extra(id)}]
            deltas += [{"tool_calls": [{"index": index, **part}]} for part in parts]
        yield from map(chunk, deltas)
        yield chunk({}, "tool_calls" if calls else "stop")
        if body.get("stream_options") == {"include_usage": True}:
            usage = {"prompt_tokens": self.usage[0] + 100, "completion_tokens": self.usage[1]}
            usage["prompt_tokens_details"] = {"cached_tokens": 100}
            yield chunk({}) | {"choices": [], "usage": usage} | self.served
        yield "[DONE]"


def chunk(delta, finish=None):
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": "qwen3:8b",
        "choices": [{"index": 0, "delta": delta, "finish_reason": finish}],
    }


class Responses(Vendor):
    model, path = "openai:gpt-6-luna", "/responses"

    def check(self, headers, body):
        self.check_key(headers.get("authorization", "")[7:])
        optional = "instructions tools temperature reasoning include text"
        only(body, f"{optional} {self.settings}", "model input max_output_tokens store stream")
        require(":" not in body["model"] and body["store"] is False, "bad model, or stored")
        for tool in body.get("tools", ()):
            if tool["type"] == "web_search":
                continue
            require(NAME.fullmatch(tool["name"]) and "strict" in tool, "bad tool")
            if tool["strict"]:
                check_strict(tool["parameters"], all_required=True)
            require(tool["parameters"]["type"] == "object", "bad schema")
        items, owed, issued = body["input"], [], []
        for item in items:
            if issued:
                require(item == issued.pop(0), "an item after reasoning was modified")
            elif item.get("type") == "reasoning":
                first, *issued = self.items(int(item["id"][3:]))
                require(item == first, "the encrypted content could not be verified")
            else:
                require("id" not in item, "an item was provided without its reasoning item")
            if item.get("type") == "function_call":
                only(item, "id status", "type call_id name arguments")
                require(is_object(item["arguments"]), "bad JSON in history")
                owed.append(item["call_id"])
            elif item.get("type") == "function_call_output":
                require(owed and owed.pop(0) == item["call_id"], "a result has no call")
            elif item.get("type") != "reasoning":
                only(item, "id type status phase", "role content")
        require(not issued, "reasoning was provided without its following item")
        require(not owed, f"calls {owed} have no results")

    def items(self, number, as_sent=False):
        text, calls = self.turn(number)
        part = {"type": "output_text", "text": text, "annotations": []}
        return [
            {
                "type": "reasoning",
                "id": f"rs_{number}",
                "summary": [{"type": "summary_text", "text": "Hm\u2028é🙂"}],
                "encrypted_content": sign(number),
            },
            {
                "type": "message",
                "id": f"msg_{number}",
                "role": "assistant",
                "status": "completed",
                "phase": "commentary" if calls else "final_answer",
                "content": [part],
            },
            *(
                {
                    "type": "function_call",
                    "id": f"fc_{number}_{index}",
                    "call_id": f"call_{number}_{index}",
                    "name": name,
                    "arguments": arguments if as_sent or is_object(arguments) else "{}",
                    "status": "completed",
                }
                for index, (name, arguments) in enumerate(calls)
            ),
        ]

    def events(self, body):
        number = sum(item.get("role") == "assistant" for item in body["input"])
        items = self.items(number, as_sent=True)
        head = {"id": "resp_1", "model": body["model"], "output": []}
        yield {"type": "response.created", "response": head | {"status": "in_progress"}}
        for index, item in enumerate(items):
            begun = item | {"encrypted_content": "incomplete"} if index == 0 else item
            yield {"type": "response.output_item.added", "output_index": index, "item": begun}
            for piece in halves(self.turn(number)[0]) if item["type"] == "message" else ():
                yield {"type": "response.output_text.delta", "output_index": index, "delta": piece}
            yield {"type": "response.output_item.done", "output_index": index, "item": item}
        usage = {"input_tokens": self.usage[0] + 100, "output_tokens": self.usage[1]}
        usage["input_tokens_details"] = {"cached_tokens": 100, "cache_write_tokens": 0}
        final = head | {"status": "completed", "output": items, "usage": usage} | self.served
        yield {"type": "response.completed", "response": final}


VENDORS = (Messages, Chat, Responses)
