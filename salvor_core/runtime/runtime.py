"""`Runtime`: the verbs of a run's life, over one store and one set of plugins."""

from __future__ import annotations

import asyncio
import builtins
import contextvars
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, Literal, Self, TypeVar, overload

from ..context import UnknownRun
from ..context.services import Services
from ..context.writer import Writer
from ..graph import ForkPlan, Graph, plan_fork
from ..log import Event, State, TamperEvident, from_datetime
from ..specs import Agent, Budgets, Clock, Config, ModelClient, Observer, Store, Tool
from ..values import InvalidValue, Json, SalvorError, clone, describe_exception, to_json
from . import requests
from .catalog import Catalog
from .drives import LACKING, Drive, Drives
from .flows import Flow
from .following import Followers, Live, reply_text
from .maintenance import Maintenance
from .plugins import Plugins
from .programs import Programs
from .queues import Selection
from .reading import Reader, parse_states
from .replays import Findings, Item, Replays
from .requests import UNSET
from .runs import Run, RunInfo, Wait, run_uuid
from .schedules import Schedules
from .starts import Starts
from .work import Worker

T = TypeVar("T")
StoreTarget = Store | str | os.PathLike[str]
Consent = Iterable[int] | Literal["all"]

DEFAULT_STORE = "salvor.db"


@dataclass(frozen=True)
class Problem:
    """Why an unfinished run could not go on with the code that is installed."""

    run_id: str
    code: str
    message: str
    position: int | None


@dataclass
class _Parts:
    """What exists only while the runtime is open."""

    store: Store
    programs: Programs
    reader: Reader
    replays: Replays
    drives: Drives
    starts: Starts
    stack: AsyncExitStack
    worker: asyncio.Task[None] | None = None


class Runtime(Maintenance):
    """Use it as `async with Runtime.open(...) as runtime`. One serves a whole application.

    Verbs that drive return when the run ends or rests; with `detach=True` they only record, and a
    worker drives. Cancelling a verb lets the calls in flight finish and leaves the run to a worker
    or to `recover`. Refusals raise a `SalvorError`.
    """

    def __init__(
        self, store: StoreTarget, catalog: Catalog, services: Services, shutdown_grace: float
    ) -> None:
        self.catalog = catalog
        self.clock = services.clock
        self.deps = services.deps
        self._target, self._services, self._grace = store, services, shutdown_grace
        self._followers = Followers()
        self._open: _Parts | None = None

    @classmethod
    def open(
        cls,
        store: StoreTarget | None = None,
        *,
        tools: Iterable[Tool] = (),
        agents: Iterable[Agent[Any]] = (),
        flows: Iterable[Flow[Any]] = (),
        deps: object = None,
        config: Config | None = None,
        client: ModelClient | None = None,
        plugins: Iterable[str] | Plugins | None = None,
        extra_plugins: Iterable[object] = (),
        clock: Clock | Callable[[], datetime] | None = None,
        random: Callable[[], int] | None = None,
        shutdown_grace: float = 10.0,
    ) -> Self:
        """`store` is a path, a URL or a store; by default `SALVOR_STORE`, or else `salvor.db`.

        `client` replaces every agent's model. `plugins` is an allow-list of installed plugins;
        `extra_plugins` are modules, module names or files. Closing gives writes in flight
        `shutdown_grace` seconds to finish.
        """
        if not isinstance(plugins, Plugins):  # Or else they are another runtime's, found already.
            listed = [plugins] if isinstance(plugins, str) else [*(plugins or ())]
            allowed = None if plugins is None else [p for p in listed if isinstance(p, str)]
            extra = [*extra_plugins, *(p for p in listed if not isinstance(p, str))]
            plugins = Plugins(config or {}, allowed, extra)
        catalog = Catalog(plugins, tools, agents, flows, client)
        services = Services(
            clock=_FunctionClock(clock) if callable(clock) else clock or Clock(),
            deps=deps,
            client_for=catalog.client_for,
            prices_for=catalog.prices_for,
            find_tool=catalog.find_tool,
            find_agent=catalog.find_agent,
        )
        services.random = random or services.random
        if store is None:
            store = os.environ.get("SALVOR_STORE") or DEFAULT_STORE
        return cls(store, catalog, services, shutdown_grace)

    async def __aenter__(self) -> Self:
        if self._open is not None:
            raise SalvorError("This runtime is open already.")
        catalog, services, followers = self.catalog, self._services, self._followers
        store = self.store
        async with AsyncExitStack() as stack:
            await store.open()
            stack.push_async_callback(store.close)
            await catalog.plugins.start(stack)
            stack.push_async_callback(catalog.close)
            for observer in catalog.plugins.observers():
                stack.callback(self.observe(observer))
            active: dict[str, Drive] = {}
            programs = Programs(catalog, store)
            services.run_child = partial(programs.run_child, live=True)
            services.on_events, services.on_text = followers.on_events, followers.on_text
            reader = Reader(store, programs, followers, self.clock, active.__contains__)
            replays = Replays(programs, reader, services)
            drives = Drives(Writer(store), services, programs, replays, reader, followers, active)
            stack.push_async_callback(drives.close, self._grace)
            starts = Starts(store, programs, drives, reader)
            self._open = _Parts(store, programs, reader, replays, drives, starts, stack.pop_all())
        return self

    async def __aexit__(self, *_: object) -> None:
        parts, self._open = self._parts, None
        closing = asyncio.create_task(parts.stack.aclose())
        try:
            await asyncio.shield(closing)
        except asyncio.CancelledError:
            # A cancel scope around the runtime would otherwise cut every write in flight short.
            from anyio import CancelScope

            with CancelScope(shield=True):
                await closing
            raise

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @property
    def store(self) -> Store:
        """Until the runtime is open, this store is not open either."""
        target = self._open.store if self._open else self._target
        return target if isinstance(target, Store) else self.catalog.open_store(target)

    def preflight(
        self, program: object, budgets: Budgets | None = None, *, detach: bool = False
    ) -> None:
        """Raise what `start` would for a missing agent, tool, key or price. It needs no opening."""
        programs = self._open.programs if self._open else Programs(self.catalog, self.store)
        prepared = programs.prepare(program)
        if not detach:
            programs.preflight(prepared, budgets)

    @overload
    async def start(
        self,
        program: Agent[T] | Flow[T],
        input: object = None,
        *,
        run_id: str | None = None,
        labels: Mapping[str, str] | None = None,
        budgets: Budgets | None = None,
        after: str | None = None,
        detach: bool = False,
    ) -> Run[T]: ...
    @overload
    async def start(
        self,
        program: Graph | str,
        input: object = None,
        *,
        run_id: str | None = None,
        labels: Mapping[str, str] | None = None,
        budgets: Budgets | None = None,
        after: str | None = None,
        detach: bool = False,
    ) -> Run[Any]: ...
    async def start(
        self,
        program: object,
        input: object = None,
        *,
        run_id: str | None = None,
        labels: Mapping[str, str] | None = None,
        budgets: Budgets | None = None,
        after: str | None = None,
        detach: bool = False,
    ) -> Run[Any]:
        """Start an agent, a graph or a flow; or, by its name, a known flow or agent.

        The same `run_id` with the same input gives that same run. `budgets` covers the whole run.
        `after` continues the conversation of an agent run that has ended, and inherits its labels.
        """
        parts = self._parts
        return await parts.starts.start(
            run_id,
            parts.programs.prepare(program),
            *(input, labels, budgets, None if after is None else run_uuid(after), detach),
        )

    async def resume(
        self,
        run_id: str,
        input: object = UNSET,
        *,
        wait: int | None = None,
        by: str | None = None,
        detach: bool = False,
    ) -> Run[Any]:
        """Answer a wait and go on. `wait` may be left out while only one is open.

        With no input, failed calls are made afresh, and a run that crashed is recovered.
        """
        request = requests.answer(input, wait)
        return await self._parts.drives.send(run_uuid(run_id), request, to_json(by), not detach)

    async def recover(self, run_id: str, *, detach: bool = False) -> Run[Any]:
        """Replay a run and go on from where its log ends. A parked run stays parked."""
        parts, run_id = self._parts, run_uuid(run_id)
        if detach:
            return await parts.drives.send(run_id, requests.recovery, None, False)
        if (await parts.reader.info(run_id)).state is State.COMPLETED:
            try:
                await self._replay(run_id, None, with_code=True)
            except SalvorError as error:
                if error.code not in LACKING:  # Its output stands, with or without the code.
                    raise
        return await parts.drives.recover(run_id, requests.recovery)

    async def signal(
        self,
        run_id: str,
        name: str,
        payload: object = None,
        *,
        by: str | None = None,
        detach: bool = False,
    ) -> Run[Any]:
        """Send a named signal, which is kept until the run waits for it."""
        drives, run_id = self._parts.drives, run_uuid(run_id)
        run = await drives.send(run_id, requests.signal(name, payload), to_json(by), False)
        try:
            woken = not (detach or run.driven or run.state.terminal)
            return (woken and await drives.take_up(run_id, lambda _: [])) or run
        except SalvorError as error:
            if error.code in LACKING:  # It is recorded, and a worker that has the code will go on.
                return run
            raise

    async def resolve(
        self,
        run_id: str,
        output: object = UNSET,
        *,
        performed: bool | None = None,
        seq: int | None = None,
        by: str | None = None,
    ) -> Run[Any]:
        """Settle a write in doubt with its output, or with `performed=False` to let it run again.

        This only records: `recover` or a worker goes on. It also replaces an unusable output.
        """
        request = requests.resolution(output, performed, seq)
        return await self._parts.drives.send(run_uuid(run_id), request, to_json(by), False)

    async def abandon(
        self, run_id: str, reason: str | None = None, *, by: str | None = None
    ) -> Run[Any]:
        """End a run for good. Once this returns, the run starts no further call."""
        request = requests.abandonment(reason)
        return await self._parts.drives.send(run_uuid(run_id), request, to_json(by), False)

    @overload
    async def fork(
        self,
        run_id: str,
        at: str | int,
        *,
        acknowledge_writes: Consent = (),
        dry_run: Literal[False] = False,
        new_id: str | None = None,
        detach: bool = False,
    ) -> Run[Any]: ...
    @overload
    async def fork(
        self,
        run_id: str,
        at: str | int,
        *,
        acknowledge_writes: Consent = (),
        dry_run: Literal[True],
    ) -> ForkPlan: ...
    async def fork(
        self,
        run_id: str,
        at: str | int,
        *,
        acknowledge_writes: Consent = (),
        dry_run: bool = False,
        new_id: str | None = None,
        detach: bool = False,
    ) -> Run[Any] | ForkPlan:
        """Copy a run up to a top-level node, or to the call at a position, and go on from there.

        Raises `ForkError` until each write that would be made again is acknowledged by its `seq`.
        """
        plan = plan_fork(await self.history(run_id), at, acknowledge_writes)
        if dry_run:
            return plan
        return await self._parts.starts.fork(new_id, plan, self.clock.now(), detach)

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

        `waiting` keeps the runs that have an open wait or a write in doubt.
        """
        states = parse_states(state)
        after = None if after is None else run_uuid(after)
        wanted = to_json(labels or {})
        return await self._parts.reader.list(wanted, states, waiting, limit, after, newest_first)

    async def waits(
        self, *, labels: Mapping[str, str] | None = None, limit: int | None = None
    ) -> builtins.list[Wait]:
        """The open waits of all runs, or of the first `limit` runs that are waiting."""
        found: builtins.list[Wait] = []
        for run in await self.list(labels=labels, waiting=True, limit=limit):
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
        self, run_id: str, from_seq: int = 0, *, until_ended: bool = False
    ) -> AsyncIterator[Event | Live]:
        """Yield a run's events until it ends or rests. A slow reader never holds up the run.

        If this runtime drives the run, `TextDelta` and `AttemptRestarted` come in between.
        """
        return self._parts.reader.stream(run_uuid(run_id), from_seq, until_ended)

    def stream_text(self, run_id: str, *, until_ended: bool = False) -> AsyncIterator[Live]:
        """Yield all that a run's models say, from the start, until it ends or rests.

        Text comes as it is written if this runtime drives the run, and otherwise a reply at a time.
        """
        return reply_text(self._parts.reader.stream(run_uuid(run_id), 0, until_ended))

    def observe(
        self, on_events: Observer | None = None, on_text: Callable[[Live], None] | None = None
    ) -> Callable[[], None]:
        """Be told of what this runtime commits and streams, until the result is called."""
        return self._followers.observe(on_events, on_text)

    async def messages(self, run_id: str) -> builtins.list[Json]:
        """An agent run's conversation, with all the runs that it continues."""
        run = await self._parts.reader.info(run_uuid(run_id))
        dialogue = await self._parts.replays.conversation(run.id, run.event_count)
        return builtins.list(map(clone, dialogue.messages))

    async def items(self, run_id: str) -> builtins.list[Item]:
        """The finished items of a run's maps, also while it is parked. It replays to find them."""
        findings = Findings()
        await self._replay(run_uuid(run_id), findings, with_code=True)
        return sorted(findings.items, key=lambda item: (item.map, item.index))

    async def request(self, run_id: str, seq: int) -> dict[str, Json]:
        """The model request at `seq`, rebuilt by replay from the hash that was stored."""
        findings = Findings(seq)
        await self._replay(run_uuid(run_id), findings, with_code=False)
        if findings.body is None:
            raise InvalidValue(f"Event {seq} of run {run_uuid(run_id)} is not a model request.")
        return findings.body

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

    async def preflight_run(self, run_id: str) -> None:
        """`preflight` for the program of a recorded run."""
        head, programs = (await self.history(run_id))[0], self._parts.programs
        programs.preflight(await programs.load(head), Budgets(**head.payload.get("budgets", {})))

    async def graph(self, graph_hash: str) -> Graph | None:
        """A graph that the store holds, because a run used it or `save_graph` put it there."""
        document = await self._parts.programs.document(f"graph:{graph_hash}")
        return None if document is None else Graph.load(document)

    async def save_graph(self, graph: Graph) -> None:
        await self._parts.programs.save({f"graph:{graph.hash}": graph.to_dict()})

    async def work(
        self,
        concurrency: int = 64,
        *,
        once: bool = False,
        labels: Mapping[str, str] | None = None,
        queues: Iterable[str] | None = None,
        poll_seconds: float | None = None,
    ) -> None:
        """Drive every run that is new, answered, due or has lost its driver, until cancelled.

        With `once`, return when none is left. Cancelling lets calls in flight finish first.
        `queues` keeps to the runs whose label `queue` is one of these; without it, a run is in
        `default`. Unless `once`, the settings' `schedules` start their runs too.
        """
        if concurrency < 1:
            raise InvalidValue("concurrency must be at least 1")
        parts, plugins, dispatcher = self._parts, self.catalog.plugins, None
        selection = Selection(queues, labels or {})
        schedules = Schedules(parts.programs, parts.starts)
        if not once:
            await schedules.load(plugins.config, selection)
            dispatcher = plugins.one("salvor_dispatcher", "A dispatcher", store=parts.store)
        worker = Worker(
            parts.drives, parts.store, self.clock, concurrency, selection, schedules, plugins.config
        )
        await worker.run(once, poll_seconds, dispatcher)

    def work_in_background(self, concurrency: int = 64) -> None:
        """Keep `work()` going until the runtime closes. Calling it again changes nothing."""
        parts = self._parts
        if parts.worker is None or parts.worker.done():
            # The runs must not inherit the context of whichever caller came first.
            task = asyncio.create_task(self.work(concurrency), context=contextvars.Context())
            parts.worker = task
            parts.stack.push_async_callback(asyncio.wait, [task], timeout=0.01)
            parts.stack.callback(task.cancel)

    async def _replay(self, run_id: str, findings: Findings | None, with_code: bool) -> None:
        parts = self._parts
        events = (await parts.reader.log(run_id))[1]
        program = await parts.programs.load(events[0], with_code=with_code)
        await parts.replays.replay(events, program, findings)

    @property
    def _parts(self) -> _Parts:
        if self._open is None:
            raise SalvorError("The runtime is not open. Use `async with Runtime.open(...)`.")
        return self._open


class _FunctionClock(Clock):
    def __init__(self, read: Callable[[], datetime]) -> None:
        self._read = read

    def now(self) -> int:
        return from_datetime(self._read())
