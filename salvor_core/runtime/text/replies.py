"""What one reader is shown of each reply, so that it has no gap and no repeat.

Text reaches a reader from its own runtime, from the store's buffer and from the recorded reply.
These overlap, and the first two may stop anywhere. Each piece says where in its reply it starts, so
only what goes beyond the reader's place is passed on. The recorded reply has the last word: if it
does not begin with what was shown, that is withdrawn.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from ...context import Reply
from ...log import AnyEvent
from ...specs import AttemptRestarted, TextDelta
from ...values import InvalidValue, brief

Live = TextDelta | AttemptRestarted
Offset: TypeAlias = int | Mapping[int, int]  # In the reply at `from_seq`, or in each by its `seq`.


@dataclass(slots=True)
class _Shown:
    intent: AnyEvent
    length: int = 0  # The characters that the reader has, some perhaps from an earlier stream.
    unsure: bool = False  # It may have some from an earlier stream, but did not say how many.
    streamed: list[str] = field(default_factory=list)  # The reply from its start, as far as known.
    streamed_length: int = 0

    def extend(self, delta: TextDelta) -> Iterator[Live]:
        if not delta.offset <= self.streamed_length < delta.offset + len(delta.text):
            return
        self.streamed.append(delta.text[self.streamed_length - delta.offset :])
        self.streamed_length = delta.offset + len(delta.text)
        yield from self._beyond(delta)

    def finish(self, whole: str, rewritten: bool) -> Iterator[Live]:
        if rewritten or len(whole) < self.length or not whole.startswith("".join(self.streamed)):
            yield from self.withdraw()
        yield from self._beyond(
            TextDelta(self.intent.run_id, self.intent.seq, self.intent.lane, whole)
        )

    def withdraw(self) -> Iterator[Live]:
        if self.length or self.unsure:
            yield AttemptRestarted(self.intent.run_id, self.intent.seq, self.intent.lane)
        self.length, self.unsure, self.streamed, self.streamed_length = 0, False, [], 0

    def _beyond(self, delta: TextDelta) -> Iterator[Live]:
        if self.unsure:
            self.unsure = False
            yield AttemptRestarted(delta.run_id, delta.seq, delta.lane)
        start, end = self.length, delta.offset + len(delta.text)
        if end > start:
            self.length = end
            if start > delta.offset:
                delta = replace(delta, text=delta.text[start - delta.offset :], offset=start)
            yield delta


class Replies:
    """Takes a run's events from the first on, and its live text, and says what to show.

    The reader has all of each reply that ended before `from_seq`, and `offset` of the others. With
    no `offset`, it does not want the replies that were recorded before it joined.
    """

    def __init__(self, from_seq: int, offset: Offset | None) -> None:
        counts = (
            [*offset.keys(), *offset.values()] if isinstance(offset, Mapping) else [offset or 0]
        )
        for count in (from_seq, *counts):
            if type(count) is not int or count < 0:
                raise InvalidValue(
                    f"`from_seq` and `offset` take whole numbers from 0 up, not {brief(str(count))}"
                )
        self._from_seq = from_seq
        self._offset = dict(offset) if isinstance(offset, Mapping) else offset
        self._open: dict[int, _Shown] = {}

    @property
    def intents(self) -> list[AnyEvent]:
        """The model calls that are open, and whose text the reader wants."""
        return [shown.intent for shown in self._open.values()]

    def join_at(self, next_seq: int) -> None:
        if self._offset is None:
            self._from_seq, self._offset = max(self._from_seq, next_seq), {}

    def on_text(self, item: Live) -> Iterator[Live]:
        if (shown := self._open.get(item.seq)) is not None:
            yield from shown.extend(item) if isinstance(item, TextDelta) else shown.withdraw()

    def on_event(self, event: AnyEvent) -> Iterator[Live]:
        """The text to show just before this event."""
        if event.kind == "ModelCallRequested":
            self._begin(event)
        elif event.seq == self._from_seq and isinstance(self._offset, int) and self._offset:
            raise InvalidValue(
                f"Event {event.seq} of run {event.run_id} is not a model call, so it has no text to"
                " take an `offset` in. Pass the `seq` of the last delta as `from_seq`."
            )
        elif event.kind == "ModelCallCompleted" or event.kind == "ModelCallFailed":
            shown = self._open.pop(event.payload["seq"], None)
            if shown is not None and (event.seq >= self._from_seq or shown.streamed):
                yield from shown.finish(_recorded_text(event), "rewritten" in event.payload)

    def _begin(self, intent: AnyEvent) -> None:
        seq, start, offset = intent.seq, self._from_seq, self._offset
        if not isinstance(offset, int):
            self._open[seq] = _Shown(intent, (offset or {}).get(seq, 0))
        elif seq == start:
            self._open[seq] = _Shown(intent, offset)
        elif offset:  # One offset says nothing of the replies that were written beside its own.
            self._open[seq] = _Shown(intent, unsure=seq < start or start in self._open)
        elif seq > start:
            self._open[seq] = _Shown(intent)


def _recorded_text(outcome: AnyEvent) -> str:
    """A call that was interrupted keeps its text so far. One that is made again has none."""
    payload: Mapping[str, Any] = outcome.payload
    if "retrying" in payload:
        return ""
    if outcome.kind == "ModelCallCompleted":
        return Reply(payload["response"], outcome).text
    return payload.get("text") or ""
