"""A follow-up waits for the writes that an abandoned run of its conversation left open.

A model that is told that a refund may not have happened will make it again. So the follow-up parks
until each such write is settled, and asks the tool's `reconcile` on the abandoned run's behalf.
Its head then has no `after_events`: it continues the whole of that log, as it is once settled.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, Protocol

from ..context import Inquiry, Services
from ..journal import Journal, LookAgain, Summary, find_row, follow_up_key, head_of
from ..log import AnyEvent, Head, RunState, State
from ..loop import Dialogue
from ..specs import Agent, RunQuery, RunRow, Store, Tool
from ..values import SalvorError
from .offline_replay import Holdup, Replays, may_wait
from .programs.loader import Programs
from .programs.program import Program
from .queries import Reader

_IN_FLIGHT_TIMEOUT = 30.0  # Seconds for which a caller waits in place for a write under way.
_LOOK_AGAIN, _LOOK_AGAIN_SOON = 60.0, 1.0


class Drivers(Protocol):
    """The supervisor, as follow-ups use it."""

    async def with_journal(
        self, run_id: str, act: Callable[[Journal, Sequence[AnyEvent]], Awaitable[None]]
    ) -> None: ...

    def is_stopping(self, run_id: str) -> bool: ...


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

    async def dialogue_for(self, head: Head, program: Program) -> Dialogue | None:
        """What an agent run goes on from. It parks that run while an earlier write is open."""
        holdup = await self._holdup(head, program.target) if may_wait(head) else None
        return await self._replays.dialogue_for(head, program, holdup)

    def keep(self, state: RunState, dialogue: Dialogue) -> None:
        """Cache a completed run's conversation, so that its follow-up need not replay it."""
        if state.head is not None and state.status() is State.COMPLETED:
            dialogue.agent = self._programs.outline(dialogue.agent)  # It outlives the loan.
            self._replays.keep(state.head.run_id, state.next_seq, dialogue)

    async def settled_length(
        self, run_id: str, wait: bool, give_up: Callable[[], Awaitable[bool]] | None = None
    ) -> int | None:
        """The length of an ended run's log, or None while its conversation has a write open."""
        give_up_at = monotonic() + _IN_FLIGHT_TIMEOUT * wait
        while (row := await self._unsettled(run_id)) is not None:
            if not row.driven or monotonic() >= give_up_at or (give_up and await give_up()):
                return None
            await asyncio.sleep(0.02)
        return (await find_row(self._store, run_id)).next_seq

    async def _holdup(self, head: Head, agent: object) -> Holdup | None:
        """Why the run with this head cannot go on yet, once `reconcile` has been asked."""
        after = str(head.payload.get("after"))
        await self._wait_in_place(head.run_id, after)
        pauses = [_LOOK_AGAIN]
        if row := await self._unsettled(after):
            await self._drivers.with_journal(row.run_id, partial(self._inquire, agent, pauses))
        if (row := await self._unsettled(after)) is None:
            return None
        writes = RunState((await self._reader.log(row.run_id))[1]).open_writes()
        what = f"its write `{writes[0].payload['tool']}`" if writes else "a write"
        reason = (
            f"run {row.run_id} was abandoned with {what} open, and this run goes on once that is"
            " settled. Unless the write finishes or reconcile finds out, resolve it in that run"
        )
        soon = row.driven or not (writes or Summary.of(row).custody)
        return Holdup(row.run_id, reason, _LOOK_AGAIN_SOON if soon else min(pauses))

    async def wake_after(self, state: RunState) -> None:
        """Have a worker look at the follow-up of an abandoned run whose writes are now settled."""
        end = state.terminal
        if end is not None and "unresolved_write" in end.payload and not state.open_write_count:
            with suppress(SalvorError):  # It looks again by itself.
                if waiting := await self._open_turn_after(end.run_id):
                    await self._store.post(waiting, LookAgain(at=state.updated_at).to_bytes())
                    # Loading reads the mail, so whoever follows the run next sees that it is due.
                    await self._drivers.with_journal(waiting, lambda *_: asyncio.sleep(0))

    async def _wait_in_place(self, run_id: str, after: str) -> None:
        """Give a write under way time to finish, if the follow-up's `start` was detached."""

        async def give_up() -> bool:
            rows = await self._store.runs(RunQuery(run_id=run_id))
            # With no row, `start` has waited. Mail, such as a second Stop, must not wait too.
            is_new = any(row.next_seq == 1 and not row.unread for row in rows)
            return not is_new or self._drivers.is_stopping(run_id)

        await self.settled_length(after, True, give_up)

    async def _open_turn_after(self, run_id: str) -> str | None:
        """The follow-up that waits for this run. Those between were abandoned as they waited."""
        while follow_up := await self._store.claim(follow_up_key(run_id)):
            summary = Summary.of(await find_row(self._store, run_id := follow_up.decode()))
            if summary.steps:
                break
            if not State(summary.state).terminal:
                return run_id
        return None

    async def _unsettled(self, run_id: str) -> RunRow | None:
        """The run of this conversation that has a write open, if there is one."""
        while True:
            summary = Summary.of(row := await find_row(self._store, run_id))
            if summary.writing:
                return row
            if summary.steps or summary.after is None:  # It asked its model, so it waits no more.
                return None
            run_id = summary.after

    async def _inquire(
        self, successor: object, pauses: list[float], journal: Journal, events: Sequence[AnyEvent]
    ) -> None:
        agent = await self._agent_of(head_of(events), successor)
        for intent in journal.state.open_writes():
            call = intent.payload
            tools = {tool for tool in _tools_of(agent) if tool.name == call["tool"]}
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


def _tools_of(agent: Agent[Any] | object) -> Iterator[Tool]:
    for tool in agent.tools.values() if isinstance(agent, Agent) else ():
        yield from _tools_of(tool.agent) if tool.agent else [tool]
