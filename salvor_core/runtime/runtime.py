"""`Runtime`: the verbs of a run's life, over one store and one set of plugins."""

from __future__ import annotations

import asyncio
import builtins
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, overload

from typing_extensions import TypeVar

from ..context import Services, budgets_of, random_bits, seconds_in
from ..graph import Graph
from ..journal import MISSING_DEPENDENCY_CODES, Abandon, Signal, UnknownRun, end_tasks, head_of
from ..log import SECOND, AnyEvent, State, TamperEvident, from_datetime
from ..specs import Agent, Budgets, Clock, Config, Interceptor, ModelClient, Observer, Store, Tool
from ..values import InvalidValue, Json, SalvorError, clone, describe_exception, to_input, to_json
from .code.agent_definitions import with_approvals
from .code.flow import Flow
from .conversations import Conversation, IfBusy, answer_queued
from .create import Options, Starts
from .offline_replay import Item, Problem, ReplayCollector, generation_at
from .plugins.catalog import Catalog
from .plugins.manager import Plugins, checked_interceptor
from .programs.loader import Programs
from .queries import Names, as_list, parse_states
from .subscriptions import Live, Subscriptions, text_only, with_speakers
from .supervisor import CANCEL_TIMEOUT, Supervisor
from .text.replies import Offset, Replies
from .validation import UNSET, Recover, Resolution, Resume, Send
from .views import Run, RunInfo, Wait, run_uuid
from .worker.schedules.listing import ScheduleInfo, list_schedules

if TYPE_CHECKING:
    from ..graph.fork import Alongside, Consent, ForkPlan
    from .maintenance.results import Moved, Pruned, Verified

T = TypeVar("T", default=Any)
StoreTarget = Store | str | os.PathLike[str]

DEFAULT_STORE = "salvor.db"


class Runtime:
    """Use it as `async with Runtime.open(...) as runtime`. One serves a whole application.

    Verbs that drive return when the run ends or rests; with `detach=True` they only record, and a
    worker drives. Cancelling a verb lets the calls in flight finish and leaves the run to a worker
    or to `recover`. Refusals raise a `SalvorError`.

    A verb that few processes use imports its modules when it is called.
    """

    def __init__(
        self,
        store: StoreTarget,
        catalog: Catalog,
        clock: Clock,
        random: Callable[[], int],
        deps: Any,
        interceptors: Iterable[Interceptor],
        shutdown_grace: float,
    ) -> None:
        self.catalog, self.clock, self.deps = catalog, clock, deps
        self._target, self._random, self._grace = store, random, shutdown_grace
        self._interceptors = tuple(map(checked_interceptor, interceptors))
        self._subscriptions = Subscriptions()
        # These exist only while it is open.
        self._open: Supervisor | None = None
        self._stack = AsyncExitStack()
        self._worker: asyncio.Task[None] | None = None
        self._worker_ready: asyncio.Future[None]

    @classmethod
    def open(
        cls,
        store: StoreTarget | None = None,
        *,
        tools: Iterable[Tool] = (),
        agents: Iterable[Agent[Any]] = (),
        flows: Iterable[Flow[Any]] = (),
        interceptors: Iterable[Interceptor] = (),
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
            listed = [] if plugins is None else as_list(plugins)
            allowed = None if plugins is None else [p for p in listed if isinstance(p, str)]
            extra = [*extra_plugins, *(p for p in listed if not isinstance(p, str))]
            plugins = Plugins(config or {}, allowed, extra)
        catalog = Catalog(plugins, client)
        catalog.add(*tools, *agents, *flows)
        if store is None:
            store = os.environ.get("SALVOR_STORE") or DEFAULT_STORE
        clock = _FunctionClock(clock) if callable(clock) else clock or Clock()
        return cls(store, catalog, clock, random or random_bits, deps, interceptors, shutdown_grace)

    async def __aenter__(self) -> Self:
        if self._open is not None:
            raise SalvorError("This runtime is open already.")
        catalog, subscriptions, store = self.catalog, self._subscriptions, self.store
        async with AsyncExitStack() as stack:
            await store.open()
            stack.push_async_callback(store.close)
            await catalog.plugins.start(stack)
            stack.push_async_callback(catalog.used_clients.close)
            for observer in catalog.plugins.observers():
                stack.callback(self.observe(observer))
            programs = Programs(catalog, store)
            stack.push_async_callback(programs.loans.close)
            services = Services(
                self.clock,
                self._random,
                self.deps,
                client_for=catalog.client_for,
                check_model=catalog.check_model,
                prices_for=catalog.prices_for,
                find_tool=catalog.find_tool,
                find_agent=catalog.find_agent,
                with_approvals=with_approvals,
                run_child=partial(programs.run_child, live=True),
                hand_off=partial(programs.hand_off, live=True),
                before_model_call=partial(subscriptions.before_model_call, programs.document),
                on_text=subscriptions.on_text,
                interceptors=(*self._interceptors, *catalog.plugins.interceptors()),
            )
            supervisor = Supervisor(store, services, programs, subscriptions)
            text = subscriptions.sharing_text(store, supervisor.committing)
            await stack.enter_async_context(text)
            self._open = supervisor
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        supervisor, self._open = self._supervisor, None
        closing = asyncio.create_task(self._close(supervisor))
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

    async def start(
        self,
        program: Agent[T] | Flow[T] | Graph | str,
        input: object = None,
        *,
        run_id: str | None = None,
        labels: Mapping[str, str] | None = None,
        budgets: Budgets | None = None,
        after: str | None = None,
        messages: Iterable[object] | None = None,
        detach: bool = False,
    ) -> Run[T]:
        """Start an agent, a graph or a flow; or, by its name, a known flow or agent.

        The same `run_id` with the same input and labels gives that same run. `budgets` covers the
        whole run. `after` continues the conversation of an agent run that has ended, and inherits
        its labels. `messages` is a history from elsewhere, which an agent goes on from.
        """
        supervisor = self._supervisor
        prepared = supervisor.programs.prepare(program)
        after = None if after is None else run_uuid(after)
        options = Options(budgets, after, messages, detach)
        return await Starts(supervisor).start(run_id, prepared, input, labels, options)

    async def send(
        self,
        agent: Agent[T] | str,
        conversation: str,
        message: object,
        *,
        if_busy: IfBusy = "queue",
        message_id: str | None = None,
        labels: Mapping[str, str] | None = None,
        budgets: Budgets | None = None,
        messages: Iterable[object] | None = None,
        detach: bool = False,
    ) -> Run[T]:
        """Add a message to the conversation of this name, and return the run that answers it.

        While an earlier message is being answered, this one is queued, interrupts that, or is
        rejected. It never answers a wait: the run's `waits` begin with any that hold it up. The
        same `message_id` with the same message gives that same run. `messages` is a history from
        elsewhere, for a conversation's first message.
        """
        supervisor = self._supervisor
        program = supervisor.programs.prepare(agent)
        return await Conversation(supervisor, conversation).send(
            program, message, if_busy, message_id, labels, Options(budgets, None, messages, detach)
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
        """Answer a wait and go on. `wait` may be left out until the run has asked twice.

        With no input, failed calls are made afresh, and a run that crashed is recovered.
        """
        supervisor, request = self._supervisor, Resume(input, wait)
        run = await supervisor.send(run_uuid(run_id), request, to_json(by), not detach)
        return (
            run if detach else await answer_queued(supervisor, await supervisor.family.pass_up(run))
        )

    async def lend(self, run_id: str, program: Agent[Any] | Flow[Any] | Graph) -> None:
        """Give one run its code, as `start` did: after a restart, say. This drives nothing.

        It may be a newer version, of the same name. It serves that run alone, until the run ends.
        """
        head = await self._supervisor.reader.head(run_uuid(run_id))
        self._supervisor.programs.lend(head, program, replace=True)

    async def recover(self, run_id: str, *, detach: bool = False) -> Run[Any]:
        """Replay a run and go on from where its log ends. A parked run stays parked."""
        supervisor, run_id = self._supervisor, run_uuid(run_id)
        if detach:
            return await supervisor.send(run_id, Recover(), None, False)
        if (await supervisor.reader.info(run_id)).state is not State.COMPLETED:
            run = await supervisor.family.pass_up(await supervisor.recover(run_id, Recover()))
            return await answer_queued(supervisor, run)
        try:
            await supervisor.replays.check(run_id, full=False)
        except SalvorError as error:
            # Its output stands, with or without the code.
            if error.code not in MISSING_DEPENDENCY_CODES:
                raise
        return await supervisor.reader.get(run_id)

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
        supervisor, run_id = self._supervisor, run_uuid(run_id)
        signal = Signal(to_json(str(name)), to_input(payload, "the signal's payload"))
        run = await supervisor.send(run_id, Send(signal), to_json(by), False)
        try:
            woken = not (detach or run.driven or run.state.terminal)
            driven = woken and await supervisor.acquire_and_drive(run_id, for_caller=True)
            return await supervisor.family.pass_up(driven) if driven else run
        except SalvorError as error:
            if error.code in MISSING_DEPENDENCY_CODES:  # A worker that has the code will go on.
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
        supervisor, run_id = self._supervisor, run_uuid(run_id)
        request = Resolution(output, performed, seq)
        await request.find_stranded(supervisor.store, supervisor.reader, run_id)
        return await supervisor.send(run_id, request, to_json(by), False)

    async def abandon(
        self, run_id: str, reason: str | None = None, *, by: str | None = None
    ) -> Run[Any]:
        """End a run and its descendants for good. Once this returns, they start no further call."""
        request = Send(Abandon(reason and to_json(str(reason))))
        run = await self._supervisor.send(run_uuid(run_id), request, to_json(by), False)
        await self._supervisor.family.abandon_below(run.id)
        return run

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
        from .forks import Fork

        fork = Fork(self._supervisor, run_id, at, acknowledge_writes, replace, alongside)
        if dry_run:
            return await fork.plan()
        return await fork.make(new_id, to_json(by), detach)

    async def preflight_run(self, run_id: str) -> None:
        """`preflight` for the program of a recorded run."""
        head, programs = (
            await self._supervisor.reader.head(run_uuid(run_id)),
            self._supervisor.programs,
        )
        programs.preflight(await programs.load(head), budgets_of(head))

    async def save_graph(self, graph: Graph) -> None:
        await self._supervisor.programs.save({f"graph:{graph.hash}": graph.to_dict()})

    async def work(
        self,
        concurrency: int = 64,
        *,
        once: bool = False,
        labels: Mapping[str, str] | None = None,
        queues: Iterable[str] | None = None,
        poll_seconds: float | None = None,
        on_ready: Callable[[], object] | None = None,
    ) -> None:
        """Drive every run that is new, answered, due or has lost its driver, until cancelled.

        With `once`, return when none is left. Cancelling lets calls in flight finish first, and
        closing the runtime ends it too.
        `queues` keeps to the runs whose label `queue` is one of these; without it, a run is in
        `default`. Unless `once`, the settings' `schedules` start their runs too.

        A worker that cannot start raises, and one that can calls `on_ready`.
        """
        from .worker.loop import Worker
        from .worker.queues import QueueFilter

        selection = QueueFilter(queues, labels or {})
        plugins = self.catalog.plugins
        worker = Worker(self._supervisor, plugins, concurrency, selection, once, poll_seconds)
        await worker.check()
        if on_ready is not None:
            on_ready()
        await worker.run()

    def work_in_background(self, concurrency: int = 64) -> asyncio.Future[None]:
        """Keep `work()` going until the runtime closes. Calling it again changes nothing.

        It raises if the worker cannot start. A schedule that names a hash is checked against the
        store just afterwards: await the result to have that raised as well as logged.
        """
        supervisor = self._supervisor
        if self._worker is None or self._worker.done():
            from .worker.background import start_in_background

            plugins = self.catalog.plugins
            self._worker, self._worker_ready = start_in_background(supervisor, plugins, concurrency)
        return self._worker_ready

    # Looking at runs. None of these changes anything.

    @property
    def is_open(self) -> bool:
        return self._open is not None

    async def get(self, run_id: str) -> Run[Any]:
        return await self._supervisor.reader.get(run_uuid(run_id))

    async def info(self, run_id: str) -> RunInfo:
        """A run's summary, for which its log is not read."""
        return await self._supervisor.reader.info(run_uuid(run_id))

    async def history(self, run_id: str) -> builtins.list[AnyEvent]:
        """The run's events, with the hash chain verified."""
        return (await self._supervisor.reader.log(run_uuid(run_id)))[1]

    async def list(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        state: Names = None,
        waiting: bool = False,
        limit: int | None = None,
        after: str | None = None,
        newest_first: bool = False,
        parent: str | None = None,
    ) -> builtins.list[RunInfo]:
        """Summaries, oldest first, read from no log. For the next page pass the last id as `after`.

        `waiting` keeps the runs that have an open wait or a write in doubt, or are held.
        `parent` keeps the children of one run.
        """
        states = parse_states(state)
        after = None if after is None else run_uuid(after)
        reader = self._supervisor.reader
        of = None if parent is None else run_uuid(parent)
        keep = None if of is None else lambda run: run.parent == of
        return await reader.list(
            to_json(labels or {}), states, waiting, limit, after, newest_first, keep
        )

    async def schedules(self) -> builtins.list[ScheduleInfo]:
        """The schedules in the settings, with their next and last ticks."""
        store, config = self._supervisor.store, self.catalog.plugins.config
        return await list_schedules(store, config, self.clock.now())

    async def waits(
        self, *, labels: Mapping[str, str] | None = None, limit: int | None = None
    ) -> builtins.list[Wait]:
        """The open waits of all runs, or of the first `limit` runs that have any, but for joins."""
        found: builtins.list[Wait] = []
        runs = await self._supervisor.reader.list(
            to_json(labels or {}),
            waiting=True,
            limit=limit,
            keep=lambda run: run.open_waits > run.open_joins,
        )
        for run in runs:
            with suppress(UnknownRun, TamperEvident):  # One run must not hide the others.
                found += (w for w in (await self.get(run.id)).waits if w.kind != "child")
        return found

    async def wait(
        self, run_id: str, *, timeout: float | None = None, until_ended: bool = False
    ) -> Run[Any]:
        """Follow a run that something else drives, until it ends or rests."""
        async with asyncio.timeout(timeout):
            return await self._supervisor.reader.wait(run_uuid(run_id), until_ended)

    def stream(
        self,
        run_id: str,
        from_seq: int = 0,
        *,
        offset: Offset | None = None,
        until_ended: bool = False,
        sub_agents: bool = False,
    ) -> AsyncGenerator[AnyEvent | Live]:
        """Yield a run's events until it ends or rests. A slow reader never holds up the run.

        The events are the whole log, with every sub-agent's reply. The items of `stream_text` come
        in between, for the replies that are not recorded yet; with an `offset`, for all after it.
        """
        supervisor = self._supervisor
        items = supervisor.reader.stream(
            run_uuid(run_id), from_seq, until_ended, Replies(from_seq, offset)
        )
        return with_speakers(items, supervisor.programs.document, from_seq, sub_agents)

    def stream_text(
        self,
        run_id: str,
        *,
        from_seq: int = 0,
        offset: Offset = 0,
        until_ended: bool = False,
        sub_agents: bool = False,
    ) -> AsyncIterator[Live]:
        """Yield what a run's agents say as they write it, in any process, until it ends or rests.

        To go on after a delta, pass its `seq` as `from_seq` and `delta.offset + len(delta.text)` as
        `offset`. Replies that other lanes wrote at the same time then start again, unless `offset`
        maps the `seq` of each reply to its own.
        What sub-agents and branch nodes say is left out unless `sub_agents`.
        """
        return text_only(
            self.stream(
                run_id, from_seq, offset=offset, until_ended=until_ended, sub_agents=sub_agents
            )
        )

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
        run = await self._supervisor.reader.info(run_uuid(run_id))
        transcript = await self._supervisor.replays.transcript(run.id, run.event_count)
        return builtins.list(map(clone, transcript))

    async def conversation(self, name: str) -> builtins.list[Json]:
        """All the messages of the conversation that `send` knows by this name."""
        latest = await Conversation(self._supervisor, name).latest()
        return [] if latest is None else await self.messages(latest.id)

    async def items(self, run_id: str) -> builtins.list[Item]:
        """The finished items of a run's maps, even if it has not ended. A replay finds them."""
        collector = ReplayCollector()
        await self._replay(await self.history(run_id), collector, with_code=True)
        return sorted(collector.items, key=lambda item: (item.map, item.index))

    async def request(self, run_id: str, seq: int) -> dict[str, Json]:
        """The model request at `seq`, rebuilt by replay from the hash that was stored."""
        collector = ReplayCollector(seq)
        events = generation_at(await self.history(run_id), max(seq, 0))
        await self._replay(events, collector, with_code=False)
        if collector.body is None:
            raise InvalidValue(f"Event {seq} of run {run_uuid(run_id)} is not a model request.")
        return collector.body

    async def check(
        self, *, labels: Mapping[str, str] | None = None, full: bool = False
    ) -> builtins.list[Problem]:
        """Replay every unfinished run against the installed code, with no live call or commit.

        It replays what a resume would. With `full` it starts at each run's first event.
        """
        problems, supervisor = [], self._supervisor
        for run in await self.list(labels=labels, state=[s for s in State if not s.terminal]):
            try:
                if run.parent is not None:  # Its code may be what its parent passed.
                    await supervisor.family.load(await supervisor.reader.head(run.id))
                await supervisor.replays.check(run.id, full)
            except Exception as error:
                code = error.code if isinstance(error, SalvorError) else "exception"
                position = getattr(error, "position", None)
                problems.append(Problem(run.id, code, describe_exception(error), position))
        return problems

    async def graph(self, graph_hash: str) -> Graph | None:
        """A graph that the store holds, because a run used it or `save_graph` put it there."""
        document = await self._supervisor.programs.document(f"graph:{graph_hash}")
        return None if document is None else Graph.load(document)

    # Maintenance, which needs no run's code. Where runs are chosen in several ways, all must hold.

    async def verify(
        self, run_ids: Names = None, *, labels: Mapping[str, str] | None = None
    ) -> Verified:
        """Check each run's hash chain, its summary and the documents that it needs."""
        from .maintenance.selection import RunFilter
        from .maintenance.verifying import verify

        return await verify(self.store, RunFilter.of(run_ids, labels, None))

    async def delete(self, run_id: str, *, damaged: bool = False) -> None:
        """Remove a run that has ended, or a copy. Its claims stay, and its id is not used again.

        With `damaged`, a run that fails `verify` is removed whatever state it seems to be in.
        """
        from .maintenance.deleting import Deleter

        await Deleter(self.store).delete(run_id, damaged)
        await self._subscriptions.forget_text([run_uuid(run_id)])

    async def prune(
        self,
        run_ids: Names = None,
        *,
        older_than: float | timedelta | None = None,
        labels: Mapping[str, str] | None = None,
        state: Names = None,
        dry_run: bool = False,
        damaged: bool = False,
    ) -> Pruned:
        """Delete the chosen runs that have ended, and say why any of them had to be kept.

        `older_than` counts from a run's last event.
        """
        from .maintenance.deleting import Deleter
        from .maintenance.selection import RunFilter

        selection = RunFilter.of(run_ids, labels, state)
        if older_than is None and selection == RunFilter():
            raise InvalidValue("say which runs to prune; an age of 0 means all that have ended")
        if unfinished := [state for state in selection.states or () if not state.terminal]:
            raise InvalidValue(f"only runs that have ended are pruned, not {unfinished[0]} ones")
        if older_than is not None:
            if not seconds_in(older_than) and older_than:
                raise InvalidValue("an age cannot be negative")
            selection.idle_since = self.clock.now() - int(seconds_in(older_than) * SECOND)
        pruned = await Deleter(self.store).prune(selection, dry_run, damaged)
        await self._subscriptions.forget_text(() if dry_run else pruned.deleted)
        return pruned

    async def export_runs(
        self,
        path: str | os.PathLike[str],
        run_ids: Names = None,
        *,
        labels: Mapping[str, str] | None = None,
        state: Names = None,
        move: bool = False,
        all_claims: bool | None = None,
    ) -> Moved:
        """Write runs to a new file. Unfinished ones arrive as copies, which do nothing.

        With `move`, they end here and go on where the file is imported; if that is cut short or
        the file is lost, move them again. Runs that are being driven or are damaged are skipped,
        or refused if they were named.

        Other runs' claims go along in a move and in an export of everything, unless `all_claims`
        says otherwise. Their outputs go along only in an export of everything.
        """
        from .maintenance.exporting import export_runs
        from .maintenance.handing_over import Handovers
        from .maintenance.selection import RunFilter

        selection = RunFilter.of(run_ids, labels, state)
        if all_claims is None:
            all_claims = move or selection == RunFilter()
        elif move and not all_claims:
            raise InvalidValue(
                "a move takes every claim along, or its runs could repeat other runs' writes."
                " Leave out all_claims=False (--own-claims)"
            )
        async with aclosing(Handovers(self.store, self.clock)) as hands:
            return await export_runs(hands, Path(path), selection, move, all_claims)

    async def import_runs(
        self,
        path: str | os.PathLike[str],
        *,
        take_over: bool = False,
        by: str | None = None,
        force: bool = False,
    ) -> Moved:
        """Add an exported file's runs to this store. All of it is checked before any is added.

        An unfinished run arrives as a copy unless it was moved. With `take_over` it goes on here
        all the same, so make sure that its original never will. That is refused, unless
        `force`, for a move that another store is known to have imported.
        """
        from .maintenance.handing_over import Handovers
        from .maintenance.importing import import_runs

        async with aclosing(Handovers(self.store, self.clock)) as hands:
            return await import_runs(hands, Path(path), take_over, to_json(by), force)

    async def take_over(
        self, run_id: str, *, by: str | None = None, force: bool = False
    ) -> Run[Any]:
        """Let a copy, or a run that was moved away, go on in this store. No other may drive it.

        A move that is known to have arrived is refused, unless `force`. This only records:
        `recover` or a worker goes on.
        """
        from .maintenance.handing_over import Handovers

        async with aclosing(Handovers(self.store, self.clock)) as hands:
            await hands.take_over(run_uuid(run_id), to_json(by), force)
        return await self.get(run_id)

    async def _replay(
        self, events: Sequence[AnyEvent], collector: ReplayCollector, with_code: bool
    ) -> None:
        supervisor = self._supervisor
        program = await supervisor.programs.load(head_of(events), with_code=with_code)
        await supervisor.replays.replay(events, program, collector, with_code=with_code)

    @property
    def _supervisor(self) -> Supervisor:
        if self._open is None:
            raise SalvorError("The runtime is not open. Use `async with Runtime.open(...)`.")
        return self._open

    async def _close(self, supervisor: Supervisor) -> None:
        async with self._stack:
            if (worker := self._worker) is not None:
                self._worker = None
                await end_tasks([worker], 0.01)  # Time for it to spare its calls in flight.
                self._stack.push_async_callback(asyncio.wait, [worker], timeout=CANCEL_TIMEOUT)
            await supervisor.close(self._grace)


class _FunctionClock(Clock):
    """A clock that reads the time from the function given to `Runtime.open`."""

    def __init__(self, read: Callable[[], datetime]) -> None:
        self._read = read

    def now(self) -> int:
        return from_datetime(self._read())
