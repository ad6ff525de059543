"""Brings text from the store's buffer to this runtime's readers of runs that are driven elsewhere.

One task serves them all, with one request on each tick for the calls that they know to be open.
A reader that is dozing may not know of a call yet, so it is woken when its run has new text.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Collection
from contextvars import Context
from dataclasses import dataclass, field
from time import monotonic
from typing import Protocol

from ...journal import end_tasks
from ...log import AnyEvent
from ...specs import TextBuffer, TextDelta, TextKey
from ...values import describe_exception
from .frames import read_frames
from .writer import RETRY_SECONDS, TICK_SECONDS

_SECONDS_PER_DOZER = 0.00005  # So that asking after very many of them keeps a fixed cost.
_CLOSE_TIMEOUT = 2.0

logger = logging.getLogger("salvor")


class Listener(Protocol):
    run_id: str

    def push(self, item: TextDelta) -> None: ...

    def notify(self) -> None: ...


@dataclass(slots=True)
class _Call:
    """What has been read of one call's text, which all its listeners share."""

    intent: AnyEvent
    listeners: set[Listener] = field(default_factory=set)
    position: int = 0
    text: str = ""

    def take(self, data: bytes) -> None:
        new, used = read_frames(self.intent, self.position, data)
        offset = len(self.text)
        self.position, self.text = self.position + used, self.text + new
        self.tell(self.listeners, offset)

    def tell(self, listeners: Collection[Listener], offset: int) -> None:
        if text := self.text[offset:]:
            intent = self.intent
            delta = TextDelta(intent.run_id, intent.seq, intent.lane, text, offset=offset)
            for listener in listeners:
                listener.push(delta)


class TextWatcher:
    def __init__(self, buffer: TextBuffer) -> None:
        self._buffer = buffer
        self._calls: dict[TextKey, _Call] = {}
        self._watched: dict[Listener, set[TextKey]] = {}
        self._dozing: dict[Listener, int] = {}  # The position of the first event it has not read.
        self._task: asyncio.Task[None] | None = None

    def watch(
        self, listener: Listener, intents: Collection[AnyEvent], dozing_at: int | None = None
    ) -> None:
        """From now on, give the listener the text of just these calls, from their start."""
        wanted = {TextKey(intent.run_id, intent.seq): intent for intent in intents}
        before = self._watched.pop(listener, set())
        for key in before - wanted.keys():
            self._calls[key].listeners.remove(listener)
            if not self._calls[key].listeners:
                del self._calls[key]
        for key in sorted(wanted.keys() - before):
            call = self._calls.setdefault(key, _Call(wanted[key]))
            call.listeners.add(listener)
            call.tell([listener], 0)
        if wanted:
            self._watched[listener] = set(wanted)
        if dozing_at is None:
            self._dozing.pop(listener, None)
        else:
            self._dozing[listener] = dozing_at
        if (self._calls or self._dozing) and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._tick(), context=Context())

    async def close(self) -> None:
        await end_tasks([self._task] if self._task else [], _CLOSE_TIMEOUT)

    async def _tick(self) -> None:
        wake_at = 0.0
        while self._calls or self._dozing:
            try:
                if self._calls:
                    await self._read()
                if self._dozing and monotonic() >= wake_at:
                    wake_at = monotonic() + len(self._dozing) * _SECONDS_PER_DOZER
                    await self._wake()
            except Exception as error:  # Readers still get each reply from the log.
                logger.debug("Streamed text could not be read: %s", describe_exception(error))
                await asyncio.sleep(RETRY_SECONDS)
            await asyncio.sleep(TICK_SECONDS)

    async def _read(self) -> None:
        calls = dict(self._calls)
        found = await self._buffer.read({key: call.position for key, call in calls.items()})
        for key in sorted(found):
            calls[key].take(found[key])

    async def _wake(self) -> None:
        keys = await self._buffer.keys({listener.run_id for listener in self._dozing})
        latest = dict(sorted(keys))
        for listener, unread in self._dozing.items() if latest else ():
            if latest.get(listener.run_id, -1) >= unread:
                listener.notify()
