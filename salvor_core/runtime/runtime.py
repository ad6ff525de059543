"""`Runtime`: the verbs of a run's life, over one store and one set of plugins."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from datetime import datetime
from functools import partial
from typing import Any, Literal, Self, TypeVar, overload

from ..context.budgets import budgets_of
from ..context.services import Services
from ..context.writer import Writer
from ..graph import ForkPlan, Graph
from ..graph.fork import Alongside, Consent
from ..log import State, from_datetime
from ..specs import Agent, Budgets, Clock, Config, ModelClient, Store, Tool
from ..values import InvalidValue, SalvorError, to_json
from . import validation
from .code.agent_definitions import with_approvals
from .code.flow import Flow
from .create import Starts
from .drives import MISSING_DEPENDENCY_CODES, Drive, Drives
from .forks import Fork
from .inspection import Inspection
from .maintenance import Maintenance
from .offline_replay import Replays
from .parts import Parts
from .plugins.catalog import Catalog
from .plugins.manager import Plugins
from .programs.loader import Programs
from .queries import Reader
from .stranded import resolution_for
from .subscriptions import Subscriptions
from .validation import UNSET
from .views import Run, run_uuid
from .worker.loop import Worker
from .worker.queues import QueueFilter
from .worker.schedules import Schedules

T = TypeVar("T")
StoreTarget = Store | str | os.PathLike[str]

DEFAULT_STORE = "salvor.db"


class Runtime(Inspection, Maintenance):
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
        self._subscriptions = Subscriptions()
        services.around_call = self._subscriptions.around_call
        self._open: Parts | None = None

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
            with_approvals=with_approvals,
            find_agent=catalog.find_agent,
        )
        services.random = random or services.random
        if store is None:
            store = os.environ.get("SALVOR_STORE") or DEFAULT_STORE
        return cls(store, catalog, services, shutdown_grace)

    async def __aenter__(self) -> Self:
        if self._open is not None:
            raise SalvorError("This runtime is open already.")
        catalog, services, subscriptions = self.catalog, self._services, self._subscriptions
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
            stack.push_async_callback(programs.loans.close)
            services.run_child = partial(programs.run_child, live=True)
            services.on_events, services.on_text = subscriptions.on_events, subscriptions.on_text
            subscriptions.load_document = programs.document
            reader = Reader(store, programs, subscriptions, self.clock, active.__contains__)
            replays = Replays(programs, reader, services)
            drives = Drives(
                Writer(store), services, programs, replays, reader, subscriptions, active
            )
            drives.follow_ups.is_stopping = lambda run_id: active[run_id].spare is not None
            starts = Starts(store, programs, drives, reader)
            self._open = Parts(store, programs, reader, replays, drives, starts, stack.pop_all())
        return self

    async def __aexit__(self, *_: object) -> None:
        parts, self._open = self._parts, None
        closing = asyncio.create_task(parts.close(self._grace))
        try:
            await asyncio.shield(closing)
        except asyncio.CancelledError:
            # A cancel scope around the runtime would otherwise cut every write in flight short.
            from anyio import CancelScope

            with CancelScope(shield=True):
                await closing
            raise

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

        The same `run_id` with the same input and labels gives that same run. `budgets` covers the
        whole run. `after` continues the conversation of an agent run that has ended, and inherits
        its labels.
        """
        parts = self._parts
        prepared = parts.programs.prepare(program)
        after = None if after is None else run_uuid(after)
        return await parts.starts.start(
            run_id, prepared, input, labels, budgets=budgets, after=after, detach=detach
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
        request = validation.answer(input, wait)
        return await self._parts.drives.send(run_uuid(run_id), request, to_json(by), not detach)

    async def lend(self, run_id: str, program: Agent[Any] | Flow[Any] | Graph) -> None:
        """Give one run its code, as `start` did: after a restart, say. This drives nothing.

        It may be a newer version, of the same name. It serves that run alone, until the run ends.
        """
        head = (await self.history(run_id))[0]
        self._parts.programs.lend(head, program, replace=True)

    async def recover(self, run_id: str, *, detach: bool = False) -> Run[Any]:
        """Replay a run and go on from where its log ends. A parked run stays parked."""
        parts, run_id = self._parts, run_uuid(run_id)
        if detach:
            return await parts.drives.send(run_id, validation.recovery, None, False)
        if (await parts.reader.info(run_id)).state is not State.COMPLETED:
            return await parts.drives.recover(run_id, validation.recovery)
        row, events = await parts.reader.log(run_id)
        try:
            await parts.replays.replay(events, await parts.programs.load(events[0]))
        except SalvorError as error:
            if (
                error.code not in MISSING_DEPENDENCY_CODES
            ):  # Its output stands, with or without the code.
                raise
        return parts.reader.run_of(row, events)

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
        run = await drives.send(run_id, validation.signal(name, payload), to_json(by), False)
        try:
            woken = not (detach or run.driven or run.state.terminal)
            return (woken and await drives.take_up(run_id, lambda _: [])) or run
        except SalvorError as error:
            if (
                error.code in MISSING_DEPENDENCY_CODES
            ):  # It is recorded, and a worker that has the code will go on.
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
        parts, run_id = self._parts, run_uuid(run_id)
        request = await resolution_for(parts.store, parts.reader, run_id, output, performed, seq)
        return await parts.drives.send(run_id, request, to_json(by), False)

    async def abandon(
        self, run_id: str, reason: str | None = None, *, by: str | None = None
    ) -> Run[Any]:
        """End a run for good. Once this returns, the run starts no further call."""
        request = validation.abandonment(reason)
        return await self._parts.drives.send(run_uuid(run_id), request, to_json(by), False)

    @overload
    async def fork(
        self,
        run_id: str,
        at: str | int,
        *,
        acknowledge_writes: Consent = (),
        replace: bool = False,
        alongside: Alongside = (),
        dry_run: Literal[False] = False,
        new_id: str | None = None,
        by: str | None = None,
        detach: bool = False,
    ) -> Run[Any]: ...
    @overload
    async def fork(
        self,
        run_id: str,
        at: str | int,
        *,
        acknowledge_writes: Consent = (),
        replace: bool = False,
        alongside: Alongside = (),
        dry_run: Literal[True],
    ) -> ForkPlan: ...
    async def fork(
        self,
        run_id: str,
        at: str | int,
        *,
        acknowledge_writes: Consent = (),
        replace: bool = False,
        alongside: Alongside = (),
        dry_run: bool = False,
        new_id: str | None = None,
        by: str | None = None,
        detach: bool = False,
    ) -> Run[Any] | ForkPlan:
        """Copy a run up to a top-level node, or to the call at a position, and go on from there.

        Raises `ForkError` until each write that would be made again is acknowledged by its `seq`.
        A run that has not ended is either abandoned first, with `replace`, or named in `alongside`.
        Name there too each earlier fork or follow-up that has made writes or may still make them.
        """
        fork = Fork(self._parts, self.clock, run_id, at, acknowledge_writes, replace, alongside)
        if dry_run:
            return await fork.plan()
        return await fork.make(new_id, to_json(by), detach)

    async def preflight_run(self, run_id: str) -> None:
        """`preflight` for the program of a recorded run."""
        head, programs = (await self.history(run_id))[0], self._parts.programs
        programs.preflight(await programs.load(head), budgets_of(head))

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

        With `once`, return when none is left. Cancelling lets calls in flight finish first, and
        closing the runtime ends it too.
        `queues` keeps to the runs whose label `queue` is one of these; without it, a run is in
        `default`. Unless `once`, the settings' `schedules` start their runs too.
        """
        if concurrency < 1:
            raise InvalidValue("concurrency must be at least 1")
        parts, plugins, dispatcher = self._parts, self.catalog.plugins, None
        selection = QueueFilter(queues, labels or {})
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
            task.add_done_callback(_report_failure)


def _report_failure(worker: asyncio.Task[None]) -> None:
    if not worker.cancelled() and (error := worker.exception()):
        logging.getLogger("salvor").error("The background worker has stopped", exc_info=error)


class _FunctionClock(Clock):
    def __init__(self, read: Callable[[], datetime]) -> None:
        self._read = read

    def now(self) -> int:
        return from_datetime(self._read())
