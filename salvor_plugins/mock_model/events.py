"""A Messages response, taken apart into the events that stream it."""

from collections.abc import Iterator

from salvor_core import Json
from salvor_core.toolkit import ordered_json

_PIECE = 24  # Characters in a delta.
_STREAMED = {"text": ("text",), "thinking": ("thinking", "signature")}
_ENDING = ("stop_reason", "stop_sequence", "stop_details")


def stream_events(response: Json) -> Iterator[Json]:
    usage = response.get("usage", {})
    ending = {name: response[name] for name in _ENDING if name in response}
    start = {"type": "message"} | response | dict.fromkeys(ending)
    yield {
        "type": "message_start",
        "message": start | {"content": [], "usage": usage | {"output_tokens": 0}},
    }
    for index, block in enumerate(response.get("content", ())):
        emptied, deltas = _split(block)
        yield {"type": "content_block_start", "index": index, "content_block": block | emptied}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": usage}
    yield {"type": "message_stop"}


def _split(block: Json) -> tuple[dict[str, Json], list[Json]]:
    """The block's streamed fields as they start, and the deltas that fill them."""
    if block["type"] == "tool_use" and isinstance(block.get("input"), dict):
        pieces = _pieces(ordered_json(block["input"]))
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": p} for p in pieces]
    streamed = _STREAMED.get(str(block["type"]), ())
    names = [name for name in streamed if isinstance(block.get(name), str)]
    return dict.fromkeys(names, ""), [
        {"type": f"{name}_delta", name: piece}
        for name in names
        for piece in ([block[name]] if name == "signature" else _pieces(block[name]))
    ]


def _pieces(text: str) -> list[str]:
    size = max(_PIECE, len(text) // 100)
    return [text[start : start + size] for start in range(0, len(text), size)]
