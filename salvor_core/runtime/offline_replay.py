"""Replays with no live call and no commit, for what a log implies but does not hold."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from ..context import Execution, ModelRequest, ReplayObserver, Result, RunCtx, Services, cursor_over
from ..journal import Backlog, Loaded, WholeLogNeeded, WrongState, head_of
from ..log import AnyEvent, CompactLog, Divergence, Failure, Head, Intent, RunState, State
from ..loop import Dialogue, History, holds_history
from ..specs import Agent
from ..values import Json, clone
from .bounded_cache import BoundedCache
from .programs.child_code import ChildCode
from .programs.loader import Programs
from .programs.program import Program
from .queries import Reader
from .unfinished_calls import note_late_errors, result_of_unfinished

# The log is the authority, so a replay from snapshots does not have the last word.
NEEDS_WHOLE_LOG = (WholeLogNeeded, Divergence)


@dataclass(frozen=True)
class Item:
    """A finished item of a map. `map` is the map's position in the program."""

    map: str
    index: int
    output: Any
    failure: Failure | None


@dataclass(frozen=True)
class Problem:
    """Why an unfinished run could not go on with the code that is installed."""

    run_id: str
    code: str
    message: str
    position: int | None


class Holdup(NamedTuple):
    """Why a follow-up cannot begin yet, and the seconds until it should look again."""

    run_id: str
    reason: str
    look_again: float


class _Earlier(NamedTuple):
    """A conversation so far, and how much of it has no checkpoint."""

    history: History | None
    backlog: Backlog


def may_wait(head: Head) -> bool:
    """Whether the run is a follow-up that was sent before its conversation had come to rest."""
    return "after" in head.payload and "after_events" not in head.payload


class ReplayCollector:
    """A `ReplayObserver` that keeps the finished items, and the request of one model call."""

    def __init__(self, request_seq: int | None = None) -> None:
        self.items: list[Item] = []
        self.body: dict[str, Json] | None = None
        self._request_seq = request_seq

    def request(self, intent: Intent, request: ModelRequest) -> None:
        if intent.seq == self._request_seq:
            self.body = clone(request.body())

    def item(self, position: str, index: int, result: Result[Any]) -> None:
        output = None if result.failure else result.output
        self.items.append(Item(position, index, output, result.failure))


class Replays:
    """Runs code against recorded logs, and rebuilds the conversations of agent runs."""

    def __init__(self, programs: Programs, reader: Reader, services: Services) -> None:
        self._programs, self._reader = programs, reader
        self._services = replace(services, run_child=partial(programs.run_child, live=False))
        self._histories: BoundedCache[_Earlier] = BoundedCache(256)  # By run id and length of log.

    async def replay(
        self,
        events: Sequence[AnyEvent],
        program: Program,
        observer: ReplayObserver | None = None,
        dialogue: Dialogue | None = None,
        with_code: bool = False,
    ) -> None:
        """Run code against a log. Raises what a drive of that log would before it went live."""
        head = head_of(events)
        if dialogue is None:
            dialogue = (await self.dialogue_for(events, program, whole=not _skips(events)))[0]
        hand_off = partial(self._programs.hand_off, live=with_code)
        services = replace(
            self._services,
            replay_observer=observer,
            hand_off=hand_off,
            child_runs=ChildCode(self._programs),
        )
        execution = Execution(head.run_id, events, services, cursor=await cursor_over(events))
        async with execution as lane:
            await program.run(RunCtx(lane), head.payload["input"], dialogue)
        if execution.outcome.error is not None:
            raise execution.outcome.error

    async def check(self, run_id: str, full: bool) -> None:
        """Replay a run with today's code, as its next drive would, or in `full` from its start."""
        log = (await self._reader.recent(run_id))[1].log
        program = await self._programs.load(head_of(log))
        if not full:
            with suppress(*NEEDS_WHOLE_LOG if log.skips else ()):
                await self.replay(log, program, with_code=True)
                return
        events = (await self._reader.log(run_id))[1]
        await self.replay(events if full else generation_at(events), program, with_code=True)

    async def dialogue_for(
        self, log: Sequence[AnyEvent], program: Program, whole: bool, holdup: Holdup | None = None
    ) -> tuple[Dialogue | None, Backlog]:
        """A fresh dialogue for an agent run, and what had to be read of the runs that it continues.

        Unless `whole`, its history may come from a snapshot.
        """
        if not isinstance(program.target, Agent):
            return None, Backlog()
        head, earlier = head_of(log), _Earlier(None, Backlog())
        # One that is held up needs no history yet.
        if not (holdup or holds_history(log)) and (previous := _continued_by(head)):
            earlier = await self._conversation(*previous, whole)
        return _following(head, program.target, earlier.history, holdup), earlier.backlog

    def keep(self, run_id: str, event_count: int, history: History, backlog: Backlog) -> None:
        self._histories.put((run_id, event_count), _Earlier(history, backlog))

    async def transcript(self, run_id: str, event_count: int) -> list[Json]:
        """Every message up to this point of a run, with those of each run that it continues."""
        history = (await self._conversation(run_id, event_count, whole=True)).history
        assert history is not None
        return history.transcript

    async def _conversation(self, run_id: str, event_count: int | None, whole: bool) -> _Earlier:
        """Rebuild it from each run, back to one that is cached or that has a snapshot."""
        logs: list[Loaded] = []
        previous: tuple[str, int | None] | None = run_id, event_count
        earlier = _Earlier(None, Backlog())
        while previous is not None:
            if previous[1] is None:
                previous = previous[0], (await self._reader.info(previous[0])).event_count
            cached = self._histories.get(previous)
            if cached and cached.history and (cached.history.whole or not whole):
                earlier = cached
                break
            logs.append(loaded := await self._log_of(*previous, whole))
            if loaded.log[0].kind != "RunStarted":
                raise WrongState(f"Run {run_id} is not an agent run, so it has no conversation.")
            previous = None if holds_history(loaded.log) else _continued_by(head_of(loaded.log))
        try:
            for loaded in reversed(logs):
                history = await self._history_after(loaded.log, earlier.history)
                earlier = _Earlier(history, loaded.backlog.plus(earlier.backlog))
        except NEEDS_WHOLE_LOG:
            if whole:
                raise
            return await self._conversation(run_id, event_count, whole=True)
        # A run that has yet to ask its model may follow one that has not come to rest.
        if logs and any(event.kind == "ModelCallRequested" for event in logs[0].log):
            self._histories.put((run_id, logs[0].log.length), earlier)
        return earlier

    async def _log_of(self, run_id: str, length: int | None, whole: bool) -> Loaded:
        """What a run that was stopped had done is told from its whole log."""
        if not whole:
            loaded = (await self._reader.recent(run_id))[1]
            if loaded.state.status() is State.COMPLETED and loaded.state.next_seq == length:
                return loaded
        loaded = await self._reader.whole(run_id)
        return replace(loaded, log=CompactLog(loaded.log[:length]))

    async def _history_after(self, log: CompactLog, earlier: History | None) -> History:
        program = await self._programs.load(head := head_of(log), with_code=False)
        assert isinstance(program.target, Agent)
        dialogue = _following(head, program.target, earlier, None)
        await self.replay(log, program, dialogue=dialogue)
        dialogue.close(partial(result_of_unfinished, log))
        note_late_errors(log, dialogue.history.unconfirmed)
        return dialogue.history


def generation_at(events: Sequence[AnyEvent], seq: int | None = None) -> CompactLog:
    """A whole log up to an event, less all before the last `ContinuedAsNew` there."""
    log = CompactLog(events if seq is None else events[: seq + 1])
    return log.since_restart(RunState(log))


def _skips(events: Sequence[AnyEvent]) -> bool:
    return isinstance(events, CompactLog) and events.skips


def _following(
    head: Head, agent: Agent[Any], earlier: History | None, holdup: Holdup | None
) -> Dialogue:
    async def ready(ctx: RunCtx) -> None:
        await ctx.await_other_run(*holdup or ("", None, 0.0))

    messages = head.payload.get("messages", ()) if head.kind == "RunStarted" else ()
    follows = "after" in head.payload
    return Dialogue(
        agent,
        after=earlier,
        follows=follows,
        messages=messages,
        ready=ready if may_wait(head) else None,
    )


def _continued_by(head: Head) -> tuple[str, int | None] | None:
    if head.kind != "RunStarted" or "after" not in head.payload:
        return None
    return head.payload["after"], head.payload.get("after_events")
