"""A follow-up waits until the runs before it in its conversation have come to rest.

A run is at rest once it has ended and has no write open. `send` may queue a message behind a run
that has not ended. And a model that is told that a refund may not have happened will make it again,
so a follow-up parks until each write that an abandoned run left open is settled, and asks the
tool's `reconcile` on that run's behalf. The head of a follow-up that may have to wait has no
`after_events`: it continues the whole of that log, as it is once at rest.

A run that comes to rest wakes its follow-up. A crash could come between the two, so the follow-up
also looks by itself: soon if that run is at work, and now and then if it is parked.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, Protocol

from ..context import Inquiry, Services, rest
from ..journal import (
    Abandon,
    Journal,
    LookAgain,
    Summary,
    WrongState,
    find_row,
    follow_up_key,
    head_of,
)
from ..log import AnyEvent, CompactLog, Head, RunState, State
from ..loop import Dialogue
from ..specs import Agent, RunQuery, RunRow, Store, Tool
from ..values import Json, SalvorError
from .offline_replay import Holdup, Replays, may_wait
from .programs.loader import Programs
from .programs.program import Program
from .queries import Reader
from .validation import Request, Send

_IN_FLIGHT_TIMEOUT = 30.0  # Seconds for which a caller waits in place for a write under way.
_LOOK_AGAIN, _LOOK_AGAIN_SOON = 60.0, 1.0


class Drivers(Protocol):
    """The supervisor, as follow-ups use it."""

    async def with_journal(
        self,
        run_id: str,
        act: Callable[[Journal, Sequence[AnyEvent]], Awaitable[None]],
        whole: bool = False,
    ) -> None: ...

    def is_stopping(self, run_id: str) -> bool: ...

    async def send(self, run_id: str, request: Request, by: Json, drive: bool) -> object: ...


class FollowUps:
    """Carries a conversation from one agent run to the next."""

    def __init__(
        self,
        store: Store,
        services: Services,
        programs: Programs,
        reader: Reader,
        replays: Replays,
        drivers: Drivers,
    ) -> None:
        self._store, self._services, self._programs = store, services, programs
        self._reader, self._replays, self._drivers = reader, replays, drivers

    async def dialogue_for(
        self, journal: Journal, log: CompactLog, program: Program, whole: bool
    ) -> Dialogue | None:
        """What an agent run goes on from. It parks that run until the earlier ones are at rest."""
        head = head_of(log)
        holdup = await self._holdup(head, program.target) if may_wait(head) else None
        if holdup is None and "conversation" in head.payload and journal.epoch:
            await self._wake_follow_up(head)  # So that it looks often, now that this run goes on.
        dialogue, backlog = await self._replays.dialogue_for(log, program, whole, holdup)
        if backlog.events and not whole:
            journal.checkpointer.inherit(backlog)
        return dialogue

    def keep(self, journal: Journal, dialogue: Dialogue) -> None:
        """Cache a completed run's conversation, so that its follow-up need not replay it."""
        if (state := journal.state).status() is State.COMPLETED:
            backlog = journal.checkpointer.backlog
            self._replays.keep(journal.run_id, state.next_seq, dialogue.history, backlog)

    async def settled_length(
        self,
        run_id: str,
        wait: bool,
        give_up: Callable[[], Awaitable[bool]] | None = None,
        follow_up: str = "",
    ) -> int | None:
        """The length of a run's log, or None while its conversation is not at rest."""
        give_up_at = monotonic() + _IN_FLIGHT_TIMEOUT * wait
        while (row := await self.unsettled(run_id)) is not None:
            writing = row.driven and _has_ended(row)
            if not writing or monotonic() >= give_up_at or (give_up and await give_up()):
                return None
            await rest(follow_up, asyncio.sleep(0.02))
        return (await find_row(self._store, run_id)).next_seq

    async def unsettled(self, run_id: str) -> RunRow | None:
        """The latest run of this conversation that is not at rest, if there is one."""
        while True:
            summary = Summary.of(row := await find_row(self._store, run_id))
            if summary.writing or not _has_ended(row):
                return row
            if summary.steps or summary.after is None:  # It asked its model, so it waits no more.
                return None
            run_id = summary.after

    async def interrupt(self, run_id: str, after: str) -> None:
        """Abandon the open runs before this one, latest first, so that none gets to begin."""
        request = Send(Abandon(f"interrupted by run {run_id}"))
        while (row := await self.unsettled(after)) is not None and not _has_ended(row):
            with suppress(WrongState):  # It has just ended by itself.
                await self._drivers.send(row.run_id, request, None, False)
            if not _has_ended(await find_row(self._store, row.run_id)):
                return  # Its driver is slow to read its mail.

    async def wake_after(self, state: RunState) -> None:
        """Have a worker look at the follow-up of a run that has come to rest."""
        head, end = state.head, state.terminal
        if head is None or end is None or state.open_write_count:
            return
        if "unresolved_write" in end.payload or "conversation" in head.payload:
            await self._wake_follow_up(head)

    async def open_turn_after(self, run_id: str) -> str | None:
        """The follow-up that waits for this run. Those between were abandoned as they waited."""
        while follow_up := await self._store.claim(follow_up_key(run_id)):
            summary = Summary.of(await find_row(self._store, run_id := follow_up.decode()))
            if summary.steps:
                break
            if not State(summary.state).terminal:
                return run_id
        return None

    async def _wake_follow_up(self, head: Head) -> None:
        with suppress(SalvorError):  # It looks again by itself.
            if waiting := await self.open_turn_after(head.run_id):
                await self._store.post(waiting, LookAgain(at=self._services.clock.now()).to_bytes())
                # Loading reads the mail, so whoever follows the run next sees that it is due.
                await self._drivers.with_journal(waiting, lambda *_: asyncio.sleep(0))

    async def _holdup(self, head: Head, agent: object) -> Holdup | None:
        """Why the run with this head cannot go on yet, once `reconcile` has been asked."""
        after = str(head.payload.get("after"))
        if "interrupts" in head.payload:  # Its sender may have died before it could.
            await self.interrupt(head.run_id, after)
        await self._wait_in_place(head.run_id, after)
        pauses = [_LOOK_AGAIN]
        if (row := await self.unsettled(after)) and _has_ended(row):
            await self._drivers.with_journal(
                row.run_id, partial(self._inquire, agent, pauses), whole=True
            )
        if (row := await self.unsettled(after)) is None:
            return None
        if not _has_ended(row):
            reason = f"this message is queued until run {row.run_id} has answered an earlier one"
            at_work = not self._reader.is_resting(row)
            return Holdup(row.run_id, reason, _LOOK_AGAIN_SOON if at_work else _LOOK_AGAIN)
        writes = (await self._reader.recent(row.run_id))[1].state.open_writes()
        what = f"its write `{writes[0].payload['tool']}`" if writes else "a write"
        reason = (
            f"run {row.run_id} was abandoned with {what} open, and this run goes on once that is"
            " settled. Unless the write finishes or reconcile finds out, resolve it in that run"
        )
        soon = row.driven or not (writes or Summary.of(row).custody)
        return Holdup(row.run_id, reason, _LOOK_AGAIN_SOON if soon else min(pauses))

    async def _wait_in_place(self, run_id: str, after: str) -> None:
        """Give a write under way time to finish, if the follow-up's `start` was detached."""

        async def give_up() -> bool:
            rows = await self._store.runs(RunQuery(run_id=run_id))
            # With no row, `start` has waited. Mail, such as a second Stop, must not wait too.
            is_new = any(row.next_seq == 1 and not row.unread for row in rows)
            return not is_new or self._drivers.is_stopping(run_id)

        await self.settled_length(after, True, give_up, run_id)

    async def _inquire(
        self, successor: object, pauses: list[float], journal: Journal, events: Sequence[AnyEvent]
    ) -> None:
        agent = await self._agent_of(head_of(events), successor)
        agents = self._programs.in_reach(agent).values() if isinstance(agent, Agent) else ()
        for intent in journal.state.open_writes():
            call = intent.payload
            tools = {t for each in agents for t in _tools_of(each) if t.name == call["tool"]}
            if len(tools) == 1 and (tool := tools.pop()).reconciles:
                key = call["idempotency_key"]
                attempt = sum(event.payload.get("idempotency_key") == key for event in events)
                record = partial(journal.record_outcome, intent)
                inquiry = Inquiry(journal, self._services, tool, intent, attempt, record)
                if pause := await inquiry.ask():
                    pauses.append(pause)

    async def _agent_of(self, head: Head, successor: object) -> object:
        """The abandoned run's agent, or else a newer one of the same name."""
        with suppress(SalvorError):
            return (await self._programs.load(head)).target
        same = isinstance(successor, Agent) and successor.name == head.payload.get("name")
        return successor if same else None


def _has_ended(row: RunRow) -> bool:
    return State(Summary.of(row).state).terminal


def _tools_of(agent: Agent[Any]) -> Iterator[Tool]:
    for tool in agent.tools.values():
        if tool.hands_off_to is None:
            yield from _tools_of(tool.agent) if tool.agent else [tool]
