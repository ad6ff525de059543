"""Making a view fit its model's window.

A plan is made live, from guesses at sizes, and recorded as `HistoryShortened`. Applying it is
exact, so a replay needs no guess. Each plan frees about half of the room, so that many turns pass
before the next one spoils the provider's cache:

1. The latest results are cut to an excerpt, if they alone take most of the room.
2. Older results and attachments become notes, oldest first, until enough is free.
3. If that is not enough, the older turns are summarised.

*Room* is in the tokens of `size_of`. It is what the window leaves for messages, after the prompt,
the tools, the task and a reply.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..context import BYTES_PER_TOKEN, ModelRequest, size_of
from ..values import InvalidValue, Json, clone, encode, to_json
from .content import as_blocks, is_attachment
from .fetching import FETCH_OFFER
from .history import History, Shown
from .imported import accept_messages
from .notes import (
    attachments_in,
    beside_opening,
    cleared,
    opening,
    without_attachments,
)

_LEAST_ROOM = 150  # Notes alone would fill less.
_ROOM_UNKNOWN = 8000  # For a view that changes although it fits.
_MANY_ATTACHMENTS = 20  # Providers have stricter limits for a request with more.


def room_in(
    history: History, request: ModelRequest, ceiling: float, most_tokens: float, refused: bool
) -> tuple[int, int] | None:
    """The room to shorten for, and the size that a whole request may have.

    `ceiling` is a size that has been refused. None if there is no need.
    """
    limit, scale = request.reply_limit, request.size / request.tokens
    roomy, tight = 0.8 * ceiling, 0.95 * ceiling
    if window := limit.window:
        for_reply = min(limit.wanted, window * 3 // 4 if limit.given else window // 4)
        roomy = min(roomy, 0.9 * (window - for_reply) * scale)
        tight = min(tight, 0.9 * (window - max(for_reply // 4, limit.least)) * scale)
    if request.size <= min(roomy, most_tokens * scale) and not refused:
        return None
    fixed = request.empty_size + _task_size(history) + (0 if history.room else size_of(FETCH_OFFER))
    # Where the prompt and the task take most of it, the reply and the agent's own number give way.
    whole = max(roomy, fixed + (tight - fixed) / 2)
    capacity = min(whole, max(most_tokens * scale, fixed + most_tokens * scale / 2))
    room = int(min(capacity, request.size) - fixed)
    if refused or (request.size > capacity and room >= _LEAST_ROOM):
        return max(room, _LEAST_ROOM), int(min(whole, 2 * capacity))
    return None


def plan(history: History, room: int, capacity: int, refused: bool) -> dict[str, Json] | None:
    view, task = history.view, history.task
    assert task is not None
    sizes = [size_of(message) for message, _ in view]
    holder = next((i for i, shown in enumerate(view) if shown.origin == task.message), 0)
    sizes[holder] -= _task_size(history)
    found: dict[str, Json] = {}
    if (latest := sizes.pop()) > room // 2 and holder != len(sizes):
        keep = room // 2 * BYTES_PER_TOKEN // len(as_blocks(view[-1].message["content"]))
        if (excerpt := cleared(view[-1], keep)) is not view[-1]:
            found["excerpt"], latest = keep, size_of(excerpt.message)
    goal, older = (room - latest) // 2, sum(sizes)
    for position, shown in enumerate(view[:-1]):
        if older > goal and (short := cleared(shown)) is not shown:
            gain = size_of(shown.message) - size_of(short.message)
            found["cleared"], older = position + 1, older - gain
            sizes[position] -= gain
    start = _start_of_rest(view, sizes, goal // 3)
    if latest + sum(sizes[start:]) > room * 3 // 4:
        found["summarised"] = len(view)
    elif older > goal * 4 // 3 and sum(sizes[:start]) > room // 8:
        found["summarised"] = start
    if refused and len(view) == 1 and room == _LEAST_ROOM:
        return None  # It is as short as it gets.
    if refused and len(view) > 1 and (room == _LEAST_ROOM or not any(found.values())):
        found["summarised"] = len(view)
    if found.get("summarised"):
        found["portion"] = capacity * BYTES_PER_TOKEN // 2
    return {"room": room, **found} if any(found.values()) else None


async def own_plan(history: History, room: int, shorten: Callable[..., Any]) -> dict[str, Json]:
    """The plan of an agent's own function. A message that it leaves alone is kept by position."""
    view = [message for message, _ in history.view]
    kept = shorten(clone(view))
    kept = to_json(await kept if inspect.isawaitable(kept) else kept)
    try:
        kept = accept_messages(kept, repair=True)
    except InvalidValue as error:
        raise InvalidValue(f"the agent's history function must return messages: {error}") from None
    while kept and kept[-1]["role"] != "user":
        kept.pop()
    positions: dict[bytes, list[int]] = {}
    for position, message in enumerate(view):
        positions.setdefault(encode(message), []).append(position)
    found = [(positions.get(encode(each)) or [each]).pop() for each in reversed(kept)]
    return {"room": room, "kept": found[::-1]}


def clear(history: History, plan: Mapping[str, Json]) -> None:
    """Apply all of a plan but its summary."""
    view, room = history.view, plan["room"]
    if "kept" in plan:
        kept = [view[k] if isinstance(k, int) else Shown(k, None) for k in plan["kept"]]
        _open_with(history, kept, room, [k for k in plan["kept"] if not isinstance(k, int)])
        return
    count = plan.get("cleared", 0)
    short = [cleared(shown) for shown in view[:count]] + view[count:]
    if "excerpt" in plan:
        short[-1] = cleared(short[-1], plan["excerpt"])
    history.show(
        short, [new.message for new, old in zip(short, view, strict=True) if new is not old], room
    )


def replace_with_summary(history: History, count: int, summary: str) -> None:
    history.summary = summary
    _open_with(history, history.view[count:], history.room, [])


def refused_attachments(history: History) -> list[Json]:
    """The places of the attachments that a provider may have refused: those that are new to it."""
    places = list(attachments_in(history.view))
    new = [place for place in places if place[0] == len(history.view) - 1]
    if len(places) > _MANY_ATTACHMENTS and new != places:
        return [list(place) for place in places if place not in new]
    return [list(place) for place in new or places]


def leave_out(history: History, places: Sequence[Json]) -> None:
    view = [*history.view]
    for position, part in places:
        view[position] = without_attachments(view[position], part, len(places) == 1)
    changed = [view[position].message for position in {position for position, _ in places}]
    history.show(view, changed, history.room or _ROOM_UNKNOWN)


def _open_with(history: History, rest: list[Shown], room: int, added: list[Json]) -> None:
    own: list[Json] = []
    if rest and rest[0].message["role"] == "user":  # Roles must alternate, so the two are joined.
        own, rest = beside_opening(history, as_blocks(rest[0].message["content"])), rest[1:]
    head = {"content": opening(history, rest, room) + own, "role": "user"}
    history.show([Shown(head, None), *rest], [*added, head], room)


def _task_size(history: History) -> int:
    task = history.task
    assert task is not None
    unseen = task.message == len(history.messages) - 1
    return sum(size_of(block) for block in task.blocks if unseen or not is_attachment(block))


def _start_of_rest(view: list[Shown], sizes: list[int], most: int) -> int:
    """The position of the oldest reply from which at most `most` tokens stay, or of the last."""
    start = 0
    for position in reversed(range(len(sizes))):
        if (most := most - sizes[position]) < 0 and start:
            break
        if view[position].message["role"] == "assistant":
            start = position
    return start
