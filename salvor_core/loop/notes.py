"""What stands in a view for something that was taken out.

These texts feed request hashes, so they never change.
"""

from collections.abc import Container, Iterator

from ..specs import FETCH_TOOL
from ..values import Json, as_text
from .content import as_blocks, contents_of, cut, is_attachment, shortened_from, text_of
from .history import History, Shown, Task
from .writes import LINE, Write

_GLIMPSE = 60  # Characters of a cleared result that stay, since they often say how it went.
_LONGEST_LIST = 8000

_BEGAN = "[This conversation began with:]\n"
_LEFT_OUT = (
    f"[Earlier messages are left out, to save room. `{FETCH_TOOL}` searches and reads them.]"
)
_ANSWERING = "[The message that you are answering:]"


def text_block(text: str) -> Json:
    return {"text": text, "type": "text"}


def pointer(message: int, part: int) -> str:
    return f"`{FETCH_TOOL}` with message {message}, part {part}"


def cleared(shown: Shown, keep: int = _GLIMPSE) -> Shown:
    """A user message with notes for its attachments, and `keep` characters of each long result."""
    message, origin = shown
    if origin is None or message["role"] != "user" or isinstance(message["content"], str):
        return shown
    blocks = [
        _cleared(block, pointer(origin, part), keep)
        for part, block in enumerate(message["content"])
    ]
    return shown if blocks == message["content"] else Shown({**message, "content": blocks}, origin)


def _cleared(block: Json, pointer: str, keep: int) -> Json:
    if is_attachment(block):
        return text_block(f"[This {block['type']} is left out. To see it, call {pointer}.]")
    if block.get("type") != "tool_result":
        return block
    text = text_of(block)
    length = shortened_from(block) or len(text)
    note = f"{cut(text, keep)}\n[Shortened from {length} characters. For all, call {pointer}.]"
    gains = len(note) < len(text) or any(map(is_attachment, contents_of(block)))
    return {**block, "content": note} if gains else block


def attachments_in(view: list[Shown]) -> Iterator[tuple[int, int]]:
    """The position in the view, and the part, of each attachment."""
    for position, (message, _) in enumerate(view):
        for part, block in enumerate(as_blocks(message["content"])):
            for _ in filter(is_attachment, contents_of(block)):
                yield position, part


def without_attachments(shown: Shown, part: int, alone: bool) -> Shown:
    """A message less the attachments of one part, because the provider refused the request."""
    blocks, note = as_blocks(shown.message["content"]), "the provider refused it"
    if not alone:
        note = "the provider refused one of several"
        if shown.origin is not None:
            note += f". To try this one alone, call {pointer(shown.origin, part)}"
    inner = [
        text_block(f"[This {block['type']} is left out: {note}.]")
        if is_attachment(block)
        else block
        for block in contents_of(blocks[part])
    ]
    is_result = blocks[part].get("type") == "tool_result"
    blocks[part] = {**blocks[part], "content": inner} if is_result else inner[0]
    return Shown({**shown.message, "content": blocks}, shown.origin)


def opening(history: History, rest: list[Shown], room: int) -> list[Json]:
    """What always stays: the tasks that `rest` lacks, the summary and the writes.

    All but the present task are cut to fit. A token of `room` is some three characters.
    """
    first, task, shown = history.first_task, history.task, {origin for _, origin in rest}
    assert first is not None and task is not None
    blocks = []
    if first is task:
        blocks += [] if task.message in shown else _task(history, task)
    elif first.message not in shown:
        blocks.append(text_block(_BEGAN + cut("\n".join(map(text_of, first.blocks)), room // 2)))
    summary = history.summary and f"\n\nA summary of them:\n{cut(history.summary, room // 2)}"
    writes = writes_made(history, shown, min(room // 4, _LONGEST_LIST))
    blocks.append(text_block(_LEFT_OUT + summary + writes))
    if first is not task and task.message not in shown:
        blocks += [text_block(_ANSWERING), *_task(history, task)]
    return blocks


def beside_opening(history: History, blocks: list[Json]) -> list[Json]:
    """Those of a first message's blocks that a new opening does not say again."""
    tasks = [b for task in (history.first_task, history.task) if task for b in task.blocks]
    ours = _BEGAN, _LEFT_OUT, _ANSWERING
    return [b for b in blocks if b not in tasks and not text_of(b).startswith(ours)]


def _task(history: History, task: Task) -> list[Json]:
    if task.message == len(history.messages) - 1:  # The model has yet to see its attachments.
        return task.blocks
    places = enumerate(task.blocks, task.part)
    return [_cleared(block, pointer(task.message, part), 0) for part, block in places]


def writes_made(
    history: History, shown: Container[int | None] = (), length: int = _LONGEST_LIST
) -> str:
    """The latest writes whose results are not in the `shown` messages."""
    made = [write for write in history.writes.made if write.message not in shown]
    lines: list[str] = []
    for write in reversed(made):
        if (length := length - len(line := _line(write))) < 0 and lines:
            break
        lines.append(line)
    if earlier := len(made) + history.writes.unlisted - len(lines):
        lines.append(f"- {earlier} earlier one(s)")
    title = "\n\nThese calls have been made already. Do not repeat them:\n"
    return title + "\n".join(reversed(lines)) if lines else ""


def _line(write: Write) -> str:
    result, input = write.result, [*write.inputs][-1]
    gave = "may have acted, and gave" if result.get("is_error") else "gave"
    outcome = " ".join(cut(text_of(result), LINE // 2).split())
    return f"- `{write.tool}` with {cut(as_text(input), LINE)} {gave}: {outcome}"
