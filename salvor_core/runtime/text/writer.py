"""Copies the text that this runtime streams into the store's buffer, and removes it again.

A run never waits for this. One task looks at the replies in flight on each tick, and writes what
all of them have gained in one request. A reply that is recorded before its first tick is never
written. Text is dropped once its call's outcome is committed, or its drive has ended.

What a dead driver leaves is dropped by the run's next driver, or else by a sweep.
"""

from __future__ import annotations

import asyncio
import logging
import random
from collections.abc import Callable, Collection, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from time import monotonic
from typing import Any

from ...journal import end_tasks
from ...log import AnyEvent, RunState
from ...specs import RunQuery, Store, TextBuffer, TextDelta, TextKey, TextPiece
from ...values import describe_exception
from .frames import to_frame

Committing = Callable[[], Mapping[str, RunState]]  # The runs that are waiting for a commit.

TICK_SECONDS = 0.02
RETRY_SECONDS = 1.0
_SWEEP_SECONDS = 300.0
_SWEPT_AT_ONCE = 100  # Each costs a query, and in a fleet most of them are alive.
_CLOSE_TIMEOUT = 2.0

logger = logging.getLogger("salvor")


@dataclass(slots=True)
class _Reply:
    intent: AnyEvent
    deltas: Sequence[TextDelta]  # It grows as the model writes.
    began: float
    taken: int = 0  # The deltas that have been put into pieces.
    position: int = 0  # The bytes of those pieces.
    unsent: TextPiece | None = None

    def next_piece(self, key: TextKey) -> TextPiece | None:
        if self.unsent is None and (new := self.deltas[self.taken :]):
            self.taken += len(new)
            if text := "".join([delta.text for delta in new]):
                data = to_frame(self.intent, self.position, text)
                self.unsent = TextPiece(key, self.position, data)
                self.position += len(data)
        return self.unsent

    def is_being_recorded(self, committing: Mapping[str, RunState]) -> bool:
        """Whether it is over, and only waits for its commit. On a busy disk, every reply does."""
        if (state := committing.get(self.intent.run_id)) is None:
            return False
        call = state.calls.get(self.intent.lane)
        return call is None or call.seq != self.intent.seq


class TextWriter:
    def __init__(self, store: Store, buffer: TextBuffer, committing: Committing) -> None:
        self._store, self._buffer, self._committing = store, buffer, committing
        self._loop = asyncio.get_running_loop()
        self._replies: dict[TextKey, _Reply] = {}
        self._to_drop: set[TextKey] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._awake = self._closed = self._failing = False
        self._sweep_at = 0.0

    def begin(self, intent: AnyEvent, deltas: Sequence[TextDelta]) -> None:
        """Copy these deltas, and all that are added to them, until `end`."""
        self._replies[TextKey(intent.run_id, intent.seq)] = _Reply(intent, deltas, monotonic())
        self._wake()

    def end(self, run_id: str, seq: int) -> None:
        reply = self._replies.pop(key := TextKey(run_id, seq), None)
        if reply is not None and reply.position:
            self.drop([key])

    def drop(self, keys: Iterable[TextKey]) -> None:
        self._to_drop.update(keys)
        self._wake()

    async def sweep(self, run_ids: Collection[str] | None = None) -> None:
        """Drop the text of those of these runs that have no driver; by default, of a sample."""
        try:
            keys = await self._buffer.keys(run_ids)
            runs = list({key.run_id for key in keys} - {key.run_id for key in self._replies})
            if run_ids is None:
                runs = random.Random().sample(runs, min(len(runs), _SWEPT_AT_ONCE))
            dead = {run_id for run_id in runs if not await self._is_driven(run_id)}
            if dead:
                await self._buffer.drop([key for key in keys if key.run_id in dead])
        except Exception as error:
            self._report(error)

    async def close(self) -> None:
        self._closed = True
        await end_tasks(self._tasks, _CLOSE_TIMEOUT)
        for key in list(self._replies):
            self.end(*key)
        with suppress(Exception):  # A sweep will find it.
            async with asyncio.timeout(_CLOSE_TIMEOUT):
                await self._drop_ended()

    def _wake(self) -> None:
        if not (self._awake or self._closed):
            self._awake = True
            # A client may stream from a thread. The task serves every run, so it has no context.
            self._loop.call_soon_threadsafe(self._spawn, self._tick, context=Context())

    def _spawn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if not self._closed:
            self._tasks.add(task := asyncio.create_task(work()))
            task.add_done_callback(self._tasks.discard)

    async def _tick(self) -> None:
        while self._replies or self._to_drop:
            await asyncio.sleep(TICK_SECONDS)
            try:
                await self._write_new()
                await self._drop_ended()
            except Exception as error:
                self._report(error)
                self._to_drop.clear()  # So that it cannot grow without end. A sweep will find it.
                self._sweep_at = 0.0
                await asyncio.sleep(RETRY_SECONDS)
        self._awake = False

    async def _write_new(self) -> None:
        old_enough, committing = monotonic() - TICK_SECONDS, self._committing()
        due = [
            (reply, piece)
            for key, reply in list(self._replies.items())
            if reply.began <= old_enough
            and not reply.is_being_recorded(committing)
            and (piece := reply.next_piece(key))
        ]
        if not due:
            return
        await self._buffer.write([piece for _, piece in due])
        self._failing = False
        for reply, _ in due:
            reply.unsent = None
        if monotonic() >= self._sweep_at:
            self._sweep_at = monotonic() + _SWEEP_SECONDS
            self._spawn(self.sweep)

    async def _drop_ended(self) -> None:
        if keys := list(self._to_drop):
            await self._buffer.drop(keys)
            self._to_drop.difference_update(keys)

    async def _is_driven(self, run_id: str) -> bool:
        return any(row.driven for row in await self._store.runs(RunQuery(run_id=run_id)))

    def _report(self, error: Exception) -> None:
        if not self._failing:
            logger.warning(
                "Streamed text could not be stored or removed, so other processes may get each"
                " reply in one piece: %s",
                describe_exception(error),
            )
        self._failing = True
