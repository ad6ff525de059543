"""A history from elsewhere, in the shape of Messages or of OpenAI's chat completions."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from ..specs import Tool
from ..values import InvalidValue, Json, brief_json, parse_json, to_json
from .content import as_blocks
from .history import History, Task, without_reasoning
from .notes import text_block
from .writes import Write

_OPENING = "[The conversation begins.]"


def accept_messages(given: object, repair: bool = False) -> list[Json]:
    """Messages whose roles alternate and whose tool calls each have a result, as providers need.

    Without `repair`, a call or a result that lacks its partner is refused. With it, it is dropped.
    """
    listed = to_json(given)
    if not isinstance(listed, list):
        raise InvalidValue("messages are a list, each with a `role` and `content`")
    messages: list[Json] = []
    for number, each in enumerate(listed):
        try:
            _add(messages, *_read(each))
        except InvalidValue as error:
            raise InvalidValue(f"message {number} {error}") from None
    paired: list[Json] = []
    for before, message, after in zip(
        [None, *messages], messages, [*messages[1:], None], strict=False
    ):
        partners = {*_ids(before, "tool_use", "id"), *_ids(after, "tool_result", "tool_use_id")}
        blocks = as_blocks(message["content"])
        lone = [b for b in blocks if (own := _id_of(b)) is not None and own not in partners]
        if lone and not repair:
            lacks = "result" if lone[0]["type"] == "tool_use" else "call"
            raise InvalidValue(
                f"the messages have no {lacks} for {brief_json(_id_of(lone[0]))}. The results of a"
                " reply's tool calls must come straight after it"
            )
        _add(
            paired,
            message["role"],
            [b for b in blocks if b not in lone] if lone else message["content"],
        )
    return paired if repair else _as_providers_need(paired)


def _as_providers_need(messages: list[Json]) -> list[Json]:
    """Other bots greet first, and number their calls afresh in each turn."""
    used: set[str] = set()
    renamed: dict[str, deque[str]] = {}
    for block in (block for message in messages for block in as_blocks(message["content"])):
        if block["type"] == "tool_use":
            given = block["id"]
            while block["id"] in used:
                block["id"] += f"_{len(used)}"
            used.add(block["id"])
            renamed.setdefault(given, deque()).append(block["id"])
        elif block["type"] == "tool_result":
            if not (ids := renamed.get(block["tool_use_id"])):
                raise InvalidValue(f"the messages answer {brief_json(block['tool_use_id'])} twice")
            block["tool_use_id"] = ids.popleft()
    greets = bool(messages) and messages[0]["role"] == "assistant"
    return [{"content": _OPENING, "role": "user"}, *messages] if greets else messages


def import_messages(history: History, messages: Sequence[Json], tools: Mapping[str, Tool]) -> None:
    """Begin a history with accepted messages. Their reasoning was signed for another prompt."""
    calls: dict[str, Json] = {}
    for number, message in enumerate(messages):
        history.append(without_reasoning(message))
        blocks = as_blocks(message["content"])
        if (
            message["role"] == "user"
            and history.first_task is None
            and message["content"] != _OPENING
        ):
            history.first_task = Task(blocks, number, 0)
        for part, block in enumerate(blocks):
            if block["type"] == "tool_use":
                calls[block["id"]] = block
            elif block["type"] == "tool_result" and not block.get("is_error"):
                call = calls[block["tool_use_id"]]
                if call["name"] in tools and tools[call["name"]].effect != "read":
                    history.writes.add(
                        Write(call["name"], call["input"], None, block, number, part)
                    )


def _add(messages: list[Json], role: str, content: Json) -> None:
    if content and messages and messages[-1]["role"] == role:
        messages[-1]["content"] = as_blocks(messages[-1]["content"]) + as_blocks(content)
    elif content:
        messages.append({"content": content, "role": role})


def _read(message: Json) -> tuple[str, Json]:
    match message:
        case {"role": "user"}:
            return "user", _content(message)
        case {"role": "assistant"}:
            calls = map(_call, message.get("tool_calls") or ())
            return "assistant", [*as_blocks(_content(message) or []), *calls]
        case {"role": "tool", "tool_call_id": str(id)}:
            return "user", [
                {"content": _content(message), "tool_use_id": id, "type": "tool_result"}
            ]
        case {"role": "system" | "developer"}:
            raise InvalidValue("is a system prompt. Leave it out, and give it to the agent")
    raise InvalidValue("needs a `role` of user or assistant, or of tool with a `tool_call_id`")


def _content(message: Mapping[str, Json]) -> Json:
    match message.get("content"):
        case None if "content" in message or "tool_calls" in message:
            return ""
        case str(text):
            return text
        case list(blocks):
            return [_block(block) for block in blocks]
    raise InvalidValue("needs `content`, as text or a list of blocks")


def _block(block: Json) -> Json:
    match block:
        case str():
            return text_block(block)
        case {"type": "input_text" | "output_text", "text": str(text)}:
            return text_block(text)
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            kind, is_inline, data = url.removeprefix("data:").partition(";base64,")
            inline = {"data": data, "media_type": kind, "type": "base64"}
            return {"source": inline if is_inline else {"type": "url", "url": url}, "type": "image"}
        case (
            {"type": "text", "text": str()}
            | {"type": "image" | "document", "source": {"type": str()}}
            | {"type": "tool_use", "id": str(), "name": str(), "input": _}
        ):
            return block
        case {"type": "tool_result", "tool_use_id": str()}:
            return {**block, "content": _content({"content": block.get("content")})}
        case {"type": str(kind)} if kind not in _CHECKED:  # It may be a provider's own.
            return block
    raise InvalidValue(f"has a block that cannot be read: {brief_json(block)}")


_CHECKED = ("text", "image", "image_url", "document", "tool_use", "tool_result")


def _call(call: Json) -> Json:
    match call:
        case {"id": str(id), "function": {"name": str(name), "arguments": arguments}}:
            if isinstance(arguments, str):
                arguments = parse_json(arguments or "{}", "has a tool call whose `arguments`")
            return {"id": id, "input": arguments, "name": name, "type": "tool_use"}
    raise InvalidValue(f"has a tool call that cannot be read: {brief_json(call)}")


def _id_of(block: Json) -> str | None:
    field = {"tool_use": "id", "tool_result": "tool_use_id"}.get(block["type"])
    return field and block[field]


def _ids(message: Json | None, kind: str, field: str) -> Iterator[str]:
    return (b[field] for b in as_blocks(message["content"] if message else []) if b["type"] == kind)
