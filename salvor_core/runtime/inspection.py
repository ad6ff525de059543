"""The verbs that look at runs and change nothing."""

from __future__ import annotations

import asyncio
import builtins
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..graph import Graph
from ..journal import UnknownRun
from ..log import Event, State, TamperEvident
from ..specs import Observer
from ..values import InvalidValue, Json, SalvorError, clone, describe_exception, to_json
from .offline_replay import Item, ReplayCollector
from .parts import Parts
from .queries import parse_states
from .subscriptions import Live, Subscriptions, text_only, with_recorded_text, with_speakers
from .views import Run, RunInfo, Wait, run_uuid


@dataclass(frozen=True)
class Problem:
    """Why an unfinished run could not go on with the code that is installed."""

    run_id: str
    code: str
    message: str
    position: int | None


class Inspection:
    """Part of `Runtime`."""

    _subscriptions: Subscriptions
    _open: Parts | None

    @property
    def is_open(self) -> bool:
        return self._open is not None

    async def get(self, run_id: str) -> Run[Any]:
        return await self._parts.reader.get(run_uuid(run_id))

    async def info(self, run_id: str) -> RunInfo:
        """A run's summary, for which its log is not read."""
        return await self._parts.reader.info(run_uuid(run_id))

    async def history(self, run_id: str) -> builtins.list[Event]:
        """The run's events, with the hash chain verified."""
        return (await self._parts.reader.log(run_uuid(run_id)))[1]

    async def list(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        state: str | Iterable[str] | None = None,
        waiting: bool = False,
        limit: int | None = None,
        after: str | None = None,
        newest_first: bool = False,
    ) -> builtins.list[RunInfo]:
        """Summaries, oldest first, read from no log. For the next page pass the last id as `after`.

        `waiting` keeps the runs that have an open wait or a write in doubt, or are held.
        """
        states = parse_states(state)
        after = None if after is None else run_uuid(after)
        wanted = to_json(labels or {})
        return await self._parts.reader.list(wanted, states, waiting, limit, after, newest_first)

    async def waits(
        self, *, labels: Mapping[str, str] | None = None, limit: int | None = None
    ) -> builtins.list[Wait]:
        """The open waits of all runs, or of the first `limit` runs that have any."""
        found: builtins.list[Wait] = []
        runs = await self._parts.reader.list(
            to_json(labels or {}), None, True, limit, None, False, keep=lambda run: run.open_waits
        )
        for run in runs:
            with suppress(UnknownRun, TamperEvident):  # One run must not hide the others.
                found += (await self.get(run.id)).waits
        return found

    async def wait(
        self, run_id: str, *, timeout: float | None = None, until_ended: bool = False
    ) -> Run[Any]:
        """Follow a run that something else drives, until it ends or rests."""
        async with asyncio.timeout(timeout):
            return await self._parts.reader.wait(run_uuid(run_id), until_ended)

    def stream(
        self, run_id: str, from_seq: int = 0, *, until_ended: bool = False, sub_agents: bool = False
    ) -> AsyncIterator[Event | Live]:
        """Yield a run's events until it ends or rests. A slow reader never holds up the run.

        If this runtime drives the run, `TextDelta` and `AttemptRestarted` come in between, as in
        `stream_text`. The events are the whole log, with every sub-agent's reply.
        """
        items = self._parts.reader.stream(run_uuid(run_id), until_ended)
        return with_speakers(items, self._parts.programs.document, from_seq, sub_agents)

    def stream_text(
        self, run_id: str, *, until_ended: bool = False, sub_agents: bool = False
    ) -> AsyncIterator[Live]:
        """Yield what a run's agents say, from the start, until it ends or rests.

        Text comes as it is written if this runtime drives the run, and otherwise a reply at a time.
        What sub-agents and branch nodes say is left out unless `sub_agents`.
        """
        items = with_recorded_text(self._parts.reader.stream(run_uuid(run_id), until_ended))
        return text_only(with_speakers(items, self._parts.programs.document, 0, sub_agents))

    def observe(
        self,
        on_events: Observer | None = None,
        on_text: Callable[[Live], None] | None = None,
        *,
        sub_agents: bool = False,
    ) -> Callable[[], None]:
        """Be told of what this runtime commits and streams, until the result is called."""
        return self._subscriptions.observe(on_events, on_text, sub_agents)

    async def messages(self, run_id: str) -> builtins.list[Json]:
        """An agent run's conversation, with all the runs that it continues."""
        run = await self._parts.reader.info(run_uuid(run_id))
        dialogue = await self._parts.replays.conversation(run.id, run.event_count)
        return builtins.list(map(clone, dialogue.messages))

    async def items(self, run_id: str) -> builtins.list[Item]:
        """The finished items of a run's maps, also while it is parked. It replays to find them."""
        collector = ReplayCollector()
        await self._replay(run_uuid(run_id), collector, with_code=True)
        return sorted(collector.items, key=lambda item: (item.map, item.index))

    async def request(self, run_id: str, seq: int) -> dict[str, Json]:
        """The model request at `seq`, rebuilt by replay from the hash that was stored."""
        collector = ReplayCollector(seq)
        await self._replay(run_uuid(run_id), collector, with_code=False)
        if collector.body is None:
            raise InvalidValue(f"Event {seq} of run {run_uuid(run_id)} is not a model request.")
        return collector.body

    async def check(self, *, labels: Mapping[str, str] | None = None) -> builtins.list[Problem]:
        """Replay every unfinished run against the installed code, with no live call or commit."""
        problems = []
        for run in await self.list(labels=labels, state=[s for s in State if not s.terminal]):
            try:
                await self._replay(run.id, None, with_code=True)
            except Exception as error:
                code = error.code if isinstance(error, SalvorError) else "exception"
                position = getattr(error, "position", None)
                problems.append(Problem(run.id, code, describe_exception(error), position))
        return problems

    async def graph(self, graph_hash: str) -> Graph | None:
        """A graph that the store holds, because a run used it or `save_graph` put it there."""
        document = await self._parts.programs.document(f"graph:{graph_hash}")
        return None if document is None else Graph.load(document)

    async def _replay(
        self, run_id: str, collector: ReplayCollector | None, with_code: bool
    ) -> None:
        parts = self._parts
        events = (await parts.reader.log(run_id))[1]
        program = await parts.programs.load(events[0], with_code=with_code)
        await parts.replays.replay(events, program, collector)

    @property
    def _parts(self) -> Parts:
        if self._open is None:
            raise SalvorError("The runtime is not open. Use `async with Runtime.open(...)`.")
        return self._open
