"""A conversation: all that was said, and the *view* of it that the model is sent.

`messages` only grows. The view is the same list until it is shortened. From then on, some results
in it are notes, and its older turns may be one opening message. A note gives the number of the
message and of its part, by which the model fetches the original from `messages`.

The view changes only by recorded decisions, so a replay builds the same requests. Between two
such decisions it only grows, which keeps the provider's cache useful.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..context import ModelRequest, UnconfirmedWrites
from ..values import Json
from .content import as_blocks, assistant_message, shortened_from
from .writes import Defaults, NotInSnapshot, Writes

_REASONING = ("thinking", "redacted_thinking", "reasoning")
_SAVED = ("summary", "room", "owed", "handed", "refused_attachment", "_was_stopped")
_STOPPED = "[Your last reply was stopped before you had finished it.]"


class Shown(NamedTuple):
    """A message of the view, and the number of the one that it stands for, part by part."""

    message: Json
    origin: int | None


class Task(NamedTuple):
    """What the agent was asked, and where that begins."""

    blocks: list[Json]
    message: int
    part: int


class History:
    """It holds no code and no client, so it can be kept after its run for the follow-up."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self.whole = True  # If not, it comes from a snapshot, which lacks old messages and results.
        self.looked_back = False  # Whether it has needed those since its last snapshot.
        self.view: list[Shown] = []
        self.writes = Writes()
        self.unconfirmed = UnconfirmedWrites()
        self.first_task: Task | None = None
        self.task: Task | None = None
        self.summary = ""
        self.room = 0  # The tokens that it was last shortened for, if it ever was.
        self.owed: list[Json] = []  # Results that must open the next user message.
        self.handed: Sequence[Any] | None = None  # From the first agent, to which other.
        self.refused_attachment = False  # Whether its latest request was refused for one.
        self._was_stopped = False
        self._frame: Mapping[str, Json] = {}
        self._request: ModelRequest | None = None
        self._added: list[Json] | None = None  # Set while `_request` is out of date.

    def copy(self, with_request: bool = True) -> "History":
        twin = copy.copy(self)
        twin.messages, twin.view = [*self.messages], [*self.view]
        twin.writes, twin.unconfirmed = self.writes.copy(), self.unconfirmed.for_next_run()
        twin._request = self._request.copy() if self._request and with_request else None
        twin._added = copy.copy(self._added)
        return twin

    @property
    def transcript(self) -> list[Json]:
        owed = [{"content": self.owed, "role": "user"}] if self.owed else []
        return self.messages + owed

    def require_whole(self) -> None:
        self.looked_back = True
        if not self.whole:
            raise NotInSnapshot

    def to_json(self, defaults: Mapping[str, Defaults]) -> Json:
        """The view, and what else it takes to go on. Call this on a copy."""
        last = self.messages[-1]
        tasks = [self.task] if self.first_task is self.task else [self.first_task, self.task]
        return {
            **{name: getattr(self, name) for name in _SAVED},
            "view": list(map(list, self.view)),
            "length": len(self.messages),
            "last": [last["role"], len(as_blocks(last["content"]))],
            "tasks": [task and list(task) for task in tasks],
            "writes": self.writes.to_json({origin for _, origin in self.view}, defaults),
        }

    def restore(self, saved: Json) -> None:
        vars(self).update({name: saved[name] for name in _SAVED})
        self.view = [Shown(*each) for each in saved["view"]]
        self.whole, self.writes = False, Writes.from_json(saved["writes"])
        role, parts = saved["last"]
        absent = {"content": as_blocks("") * parts, "role": role}
        unshortened = None if self.room else [message for message, _ in self.view]
        self.messages = unshortened or [absent] * saved["length"]
        tasks = [Task(*each) for each in saved["tasks"]]
        self.first_task, self.task = tasks[0], tasks[-1]
        self._frame, self._request, self._added = {}, None, None

    def append(self, message: Json) -> None:
        self.view.append(Shown(message, len(self.messages)))
        self.messages.append(message)
        if self._added is not None:
            self._added.append(message)
        elif self._request is not None:
            self._request.append(message)

    def say(self, content: Json) -> None:
        self.append({"content": content, "role": "user"})

    def ask(self, content: Json) -> None:
        """Add the user's next message. Roles must alternate, so it joins one with no answer."""
        before = self.owed + (as_blocks(_STOPPED) if self._was_stopped else [])
        self.owed, self._was_stopped, blocks = [], False, as_blocks(content)
        if self.messages and self.messages[-1]["role"] == "user":
            self.messages[-1] = _extended(self.messages[-1], before + blocks)
            last, origin = self.view[-1]
            self.view[-1] = Shown(_extended(last, before + blocks), origin)
            self._added = [*(self._added or ()), *before, *blocks]
        else:
            self.say(before + blocks if before else content)
        number = len(self.messages) - 1
        part = len(as_blocks(self.messages[number]["content"])) - len(blocks)
        self.task = Task(blocks, number, part)
        self.first_task = self.first_task or self.task

    def keep_stopped_text(self) -> None:
        """Add what the model had written when its run was stopped."""
        if self._request is not None and (text := self._request.stopped_text):
            self._request.stopped_text, self._was_stopped = None, True
            self.append(assistant_message(as_blocks(text)))

    def show(self, view: Sequence[Shown], added: list[Json], room: int) -> None:
        """Replace the view. `added` is all that it has which the last one lacked."""
        self.view = [Shown(without_reasoning(message), origin) for message, origin in view]
        self.room, self._added = room, [*(self._added or ()), *added]
        shown = {origin: as_blocks(message["content"]) for message, origin in self.view}
        latest = len(self.messages) - 1
        self.writes.forget(lambda m, p: m in shown and not shortened_from(shown[m][p]), latest)

    def request(self, frame: Mapping[str, Json]) -> ModelRequest:
        """The view in this frame, which is all of a request but its messages."""
        earlier, old = self._request, self._frame
        if earlier is not None and self._added is None and (frame is old or frame == old):
            self._frame = frame
            return earlier
        if old and _signed(old) != _signed(frame):
            self.view = [Shown(without_reasoning(each), origin) for each, origin in self.view]
            self.messages = list(map(without_reasoning, self.messages))
        request = ModelRequest({**frame, "messages": []})
        for message, _ in self.view:
            request.append(dict(message))
        if earlier is not None and earlier.model == request.model:
            request.succeed(earlier, self._added or [])
        self._frame, self._request, self._added = frame, request, None
        return request


def _extended(message: Json, blocks: list[Json]) -> Json:
    return {**message, "content": as_blocks(message["content"]) + blocks}


def _signed(frame: Mapping[str, Json]) -> list[Json]:
    """What a provider signs reasoning against, besides the messages before it."""
    own_tools = (frame.get("settings") or {}).get("tools")
    return [frame.get("model"), frame.get("system"), frame.get("tools"), own_tools]


def without_reasoning(message: Json) -> Json:
    if message["role"] != "assistant" or isinstance(blocks := message["content"], str):
        return message
    kept = [b for b in blocks if b.get("type") not in _REASONING or b.get("unsigned")]
    return message if len(kept) == len(blocks) else assistant_message(kept)
