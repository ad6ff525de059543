"""A conversation on the screen: its earlier messages, and replies as they are written.

What is said goes to standard output, and what happens around it to standard error.
"""

from collections.abc import Iterable

from ..context import Reply
from ..log import AnyEvent
from ..loop.content import as_blocks, text_of, user_content
from ..specs import AttemptRestarted, TextDelta
from ..values import Json, as_text, brief, brief_json
from .output import echo, echo_piece, note

_GLIMPSE = 200  # Characters that are shown of a tool's input or result.


def show_messages(messages: Iterable[Json]) -> None:
    for message in messages:
        for block in as_blocks(message["content"]):
            if block.get("type") == "tool_use":
                echo(_call(block["name"], block.get("input")))
            elif block.get("type") == "tool_result":
                outcome = "error" if block.get("is_error") else "result"
                echo(f"  [{outcome}: {brief(text_of(block), _GLIMPSE)}]")
            elif text := text_of(block):
                echo_piece(f"{'you' if message['role'] == 'user' else 'agent'}> {text}\n")


def _call(tool: str, input: Json) -> str:
    return f"  [{brief(tool)} {brief_json(input, _GLIMPSE)}]"


class RunView:
    """Shows one run's stream, and knows where to go on with it."""

    def __init__(self, typed: Json = None) -> None:
        self.next_seq = 0
        self._typed = typed  # A message that the person has in front of them already.
        self.offsets: dict[int, int] = {}  # The characters shown of each reply.
        self._writing: int | None = None  # The reply that the cursor is in.
        self._mid_line = False
        self._speaker: str | None = None
        self._answered_by_tool = False

    def show(self, item: AnyEvent | TextDelta | AttemptRestarted) -> None:
        if isinstance(item, TextDelta):
            if self._writing != item.seq:
                self._begin(item.agent)
            self._writing, self._mid_line = item.seq, not item.text.endswith("\n")
            self.offsets[item.seq] = item.offset + len(item.text)
            echo_piece(item.text)
        elif isinstance(item, AttemptRestarted):
            self.offsets.pop(item.seq, None)
            self.remark("  [that text is withdrawn]")
        else:
            self.next_seq = item.seq + 1
            self._on_event(item)

    def remark(self, text: str) -> None:
        self.end_line()
        note(text)

    def end_line(self) -> None:
        if self._mid_line:
            echo()
        self._writing, self._mid_line = None, False

    def _begin(self, speaker: str | None) -> None:
        self.end_line()
        self._speaker = speaker
        echo_piece(f"{brief(speaker or 'agent')}> ")

    def _on_event(self, event: AnyEvent) -> None:
        if event.kind == "RunStarted":
            self._speaker = event.payload.get("name")
            if (message := event.payload["input"]) != self._typed:
                show_messages([{"role": "user", "content": user_content(message)}])
        elif event.kind == "ToolCallRequested" and event.payload["tool"] != "salvor_instructions":
            self.remark(_call(event.payload["tool"], event.payload["input"]))
        elif event.kind == "HandedOff":
            self._speaker = event.payload["agent"]
        elif event.kind == "ModelChanged":
            self.remark(f"  [asking {brief(event.payload['model'])}]")
        elif event.kind == "ModelCallCompleted":
            blocks = Reply(event.payload["response"], event).content
            self._answered_by_tool = any(block.get("type") == "tool_use" for block in blocks)
        elif event.kind == "RunCompleted" and self._answered_by_tool:  # So it was not streamed.
            self._begin(self._speaker)
            echo_piece(as_text(event.payload["output"]) + "\n")
        elif event.kind == "RunFailed":
            self.remark(f"The reply failed: {brief(event.payload['error'], 2000)}")
        elif event.kind == "RunAbandoned":
            self.remark("  [stopped]")
