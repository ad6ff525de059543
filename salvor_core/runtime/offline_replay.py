"""Replays with no live call and no commit, for what a log implies but does not hold."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from ..context import Execution, ModelRequest, ReplayObserver, Result, RunCtx, Services
from ..journal import WrongState, head_of
from ..log import AnyEvent, Failure, Head, Intent
from ..loop import Dialogue, History
from ..specs import Agent
from ..values import Json, clone
from .bounded_cache import BoundedCache
from .programs.loader import Programs
from .programs.program import Program
from .queries import Reader
from .unfinished_calls import note_late_errors, result_of_unfinished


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
        self._histories: BoundedCache[History] = BoundedCache(256)  # By run id and length of log.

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
            dialogue = await self.dialogue_for(head, program)
        hand_off = partial(self._programs.hand_off, live=with_code)
        services = replace(self._services, replay_observer=observer, hand_off=hand_off)
        async with (execution := Execution(head.run_id, events, services)) as lane:
            await program.run(RunCtx(lane), head.payload["input"], dialogue)
        if execution.outcome.error is not None:
            raise execution.outcome.error

    async def dialogue_for(
        self, head: Head, program: Program, holdup: Holdup | None = None
    ) -> Dialogue | None:
        """A fresh dialogue for an agent run, holding the history that the run continues."""
        if not isinstance(program.target, Agent):
            return None
        previous = None if holdup else _continued_by(head)  # One that is held up needs none yet.
        earlier = None if previous is None else await self.conversation(*previous)
        return _following(head, program.target, earlier, holdup)

    def keep(self, run_id: str, event_count: int, history: History) -> None:
        self._histories.put((run_id, event_count), history)

    async def conversation(self, run_id: str, event_count: int | None) -> History:
        """The conversation up to this point of a run, rebuilt from each run that it continues."""
        logs: list[list[AnyEvent]] = []
        earlier: tuple[str, int | None] | None = run_id, event_count
        history = None
        while earlier is not None:
            if earlier[1] is None:
                earlier = earlier[0], (await self._reader.info(earlier[0])).event_count
            if (history := self._histories.get(earlier)) is not None:
                break
            events = (await self._reader.log(earlier[0]))[1][: earlier[1]]
            if events[0].kind != "RunStarted":
                raise WrongState(f"Run {run_id} is not an agent run, so it has no conversation.")
            logs.append(events)
            earlier = _continued_by(head_of(events))
        for events in reversed(logs):
            program = await self._programs.load(head_of(events), with_code=False)
            assert isinstance(program.target, Agent)
            dialogue = _following(head_of(events), program.target, history, None)
            await self.replay(events, program, dialogue=dialogue)
            dialogue.close(partial(result_of_unfinished, events))
            history = dialogue.history
            note_late_errors(events, history.unconfirmed)
        assert history is not None
        # A run that has yet to ask its model may follow one that has not come to rest.
        if logs and any(event.kind == "ModelCallRequested" for event in logs[0]):
            self.keep(run_id, len(logs[0]), history)
        return history


def _following(
    head: Head, agent: Agent[Any], earlier: History | None, holdup: Holdup | None
) -> Dialogue:
    async def ready(ctx: RunCtx) -> None:
        await ctx.await_other_run(*holdup or ("", None, 0.0))

    messages = head.payload.get("messages", ()) if head.kind == "RunStarted" else ()
    return Dialogue(
        agent, after=earlier, messages=messages, ready=ready if may_wait(head) else None
    )


def _continued_by(head: Head) -> tuple[str, int | None] | None:
    if head.kind != "RunStarted" or "after" not in head.payload:
        return None
    return head.payload["after"], head.payload.get("after_events")
