"""The sweep itself: a clean run, and then a trial for each point that it passed."""

from __future__ import annotations

import asyncio
import os
import random
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack
from copy import deepcopy
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from ...journal import Summary, read_log
from ...log import RunState
from ...runtime import Doubt, Flow, Run, Runtime
from ...runtime.programs.loader import Programs
from ...runtime.runtime import StoreTarget
from ...runtime.sync import block_on
from ...specs import ClaimChange, Commit, ConfigError, Interceptor, RunQuery, RunRow, Store
from ...values import InvalidValue, SalvorError, describe_exception
from .incarnation import Incarnation, Note
from .report import Fault, SweepReport, Trial
from .subject import Answers, Subject, outcome_of
from .verdicts import (
    Verdict,
    broken_promises,
    compare_worlds,
    ending_of,
    orphans,
    repeated_writes,
    show,
)

if TYPE_CHECKING:
    from collections.abc import Mapping

    from ...specs import Agent, Budgets, Config, ModelClient, Tool

_THEN = ", then "
_FOR_START = ("labels", "budgets")
_FOR_RUNTIME = (
    "tools",
    "agents",
    "flows",
    "interceptors",
    "deps",
    "config",
    "client",
    "plugins",
    "extra_plugins",
)


class SweepOptions(TypedDict, total=False):
    """docs/reference/testing.md explains each. Those after `timeout` go to the runtime."""

    answers: Answers
    reset: Callable[[], object] | None
    observe: Callable[[], object] | None
    check: Callable[[Run[Any]], object] | None
    compare: Callable[[Run[Any]], object] | None
    resolve: Callable[[Doubt], object] | None
    kill: bool
    during_recovery: bool
    sample: int | None
    seed: int
    only: str | None
    store: StoreTarget | None
    timeout: float
    labels: Mapping[str, str] | None
    budgets: Budgets | None
    tools: Iterable[Tool]
    agents: Iterable[Agent[Any]]
    flows: Iterable[Flow[Any]]
    interceptors: Iterable[Interceptor]
    deps: object
    config: Config | None
    client: ModelClient | None
    plugins: Iterable[str] | None
    extra_plugins: Iterable[object]


def crash_sweep(
    program: object, input: object = None, **options: Unpack[SweepOptions]
) -> SweepReport:
    """Crash a run before and after every commit and call, recover it, and report each fault.

    `reset` puts the outside world back before each trial, and what `observe` returns afterwards
    must match the clean run's. Tools and models are really called, many times over.
    """
    return block_on(crash_sweep_async(program, input, **options))


async def crash_sweep_async(
    program: object, input: object = None, **options: Unpack[SweepOptions]
) -> SweepReport:
    """`crash_sweep` on the caller's event loop, for tools and checks that belong to that loop."""
    _check_options(options)
    given: dict[str, Any] = {
        name: list(value) if isinstance(value, Iterator) else value  # Every incarnation reads them.
        for name, value in options.items()
    }
    subject = Subject(
        program,
        input,
        answers=given.get("answers", ()),
        resolve=options.get("resolve"),
        seed=options.get("seed", 0),
        timeout=options.get("timeout", 60.0),
        start_options={name: given[name] for name in _FOR_START if name in given},
        runtime_options={name: given[name] for name in _FOR_RUNTIME if name in given},
    )
    async with AsyncExitStack() as stack:
        if (target := options.get("store")) is None:
            target = "memory://"
            if options.get("kill"):
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="salvor-sweep-"))
                target = os.path.join(folder, "sweep.db")
        sweep = _Sweep(subject, target, options)
        if options.get("kill"):
            from .processes import processes

            sweep.live = await stack.enter_async_context(processes(subject, sweep.store))
        return await sweep.run()


@dataclass
class _Played:
    trial: Trial
    incarnations: list[list[Note]]
    ending: object

    @property
    def notes(self) -> list[Note]:
        return [note for incarnation in self.incarnations for note in incarnation]

    def blame(self, verdicts: Iterable[Verdict]) -> None:
        trial = self.trial
        trial.faults += (Fault(trial.point, trial.detail, *verdict) for verdict in verdicts)


class _Sweep:
    def __init__(self, subject: Subject, target: StoreTarget, options: SweepOptions) -> None:
        self._subject, self._options = subject, options
        self._random = random.Random(subject.seed)
        catalog = Runtime.open(**subject.runtime_options).catalog
        # Finding plugins would otherwise take longer than most incarnations do.
        subject.runtime_options = {**subject.runtime_options, "plugins": catalog.plugins}
        self.store = target if isinstance(target, Store) else catalog.open_store(target)
        self._output_type = Programs(catalog, self.store).prepare(subject.program).output_type
        self._untouched: object = None  # What is observed before a clean run.
        self.live: Callable[[str | None], Awaitable[list[Note]]] = self._live_here

    async def run(self) -> SweepReport:
        clean = await self._play([])
        self._require_usable(clean)
        points = _points(clean.incarnations[0])
        report = SweepReport(clean.trial, len(points), self._options.get("kill", False))
        # What differs even without a crash is reported once, and then no longer compared.
        again = await self._play([])
        endings, worlds = list(_endings(clean, again)), list(_worlds(clean, again))
        clean.blame((kind, f"on a second run, {text}") for kind, text in endings + worlds)
        async for played in self._trials(points):
            if not played.trial.crashes:
                report.unreached += 1
                continue
            report.trials.append(played.trial)
            played.blame(repeated_writes(clean.notes, played.notes))
            if not any("error" in note for note in played.notes):
                played.blame(() if worlds else _worlds(clean, played))
                played.blame(() if endings else _endings(clean, played))
        if (only := self._options.get("only")) and not report.trials:
            raise InvalidValue(f"The run never reaches {only!r}. Name a point as a report does.")
        return report

    async def _trials(self, points: list[str]) -> AsyncIterator[_Played]:
        if only := self._options.get("only"):
            yield await self._play(only.split(_THEN))
            return
        sample = self._options.get("sample")
        for point in self._some(points, sample):
            yield (played := await self._play([point]))
            if self._options.get("during_recovery") and played.trial.crashes:
                for second in self._some(_recovery_points(played.incarnations[-1]), sample and 1):
                    yield await self._play([point, second])

    def _some(self, points: list[str], count: int | None) -> list[str]:
        if count is None or count >= len(points):
            return points
        return [points[i] for i in sorted(self._random.sample(range(len(points)), count))]

    async def _play(self, crashes: Sequence[str]) -> _Played:
        options = self._options
        if reset := options.get("reset"):
            await outcome_of(reset)
        self._untouched = None if crashes else await self._observe()
        incarnations: list[list[Note]] = []
        try:
            for crash_at in (*crashes, None):
                incarnations.append(await self.live(crash_at))
                if not any(note.get("crashed") for note in incarnations[-1]):
                    break
        finally:
            runs, records = await self._take_runs(
                [note for incarnation in incarnations for note in incarnation]
            )
        met = [note for incarnation in incarnations for note in incarnation if note.get("crashed")]
        point = _THEN.join(note["point"] for note in met) or "no crash"
        detail = "; ".join(note["detail"] for note in met)
        run = runs[0] if runs else None
        trial = Trial(point, detail, len(met), run, await self._observe(), descendants=runs[1:])
        played = _Played(trial, incarnations, None)
        played.blame(broken_promises(played.notes, records))
        played.blame(orphans(runs))
        if run is not None and not trial.faults and not (crashes and trial.in_doubt):
            played.ending = await outcome_of(options.get("compare") or ending_of, run)
            played.blame(await self._check(run))
        return played

    async def _live_here(self, crash_at: str | None) -> list[Note]:
        notes: list[Note] = []
        await Incarnation(self._subject, crash_at, notes.append).live(self.store)
        return notes

    async def _observe(self) -> object:
        observe = self._options.get("observe")
        return observe and deepcopy(await outcome_of(observe))

    async def _check(self, run: Run[Any]) -> list[Verdict]:
        try:
            if (check := self._options.get("check")) and await outcome_of(check, run) is False:
                return [("check", "it returned False")]
        except Exception as error:
            return [("check", describe_exception(error))]
        return []

    async def _take_runs(
        self, notes: list[Note]
    ) -> tuple[list[Run[Any]], dict[str, dict[int, bytes]]]:
        """Read the run and then its descendants, and remove them and their claims."""
        store, own = self.store, self._subject.run_id
        runs, records = list[Run[Any]](), {}
        claims = [ClaimChange(key, None) for note in notes for key in note.get("claims", ())]
        await store.open()
        async with AsyncExitStack() as stack:
            stack.push_async_callback(store.close)
            for run_id in dict.fromkeys([own, *(r for n in notes for r in n.get("made", ()))]):
                if not await store.runs(RunQuery(run_id=run_id)):
                    continue
                row = await self._acquire(run_id)
                state, records[run_id] = (
                    RunState(await read_log(store, row)),
                    dict(await store.read(run_id)),
                )
                output_type = self._output_type if run_id == own else None
                runs.append(Run(state, Summary.of(row), False, output_type))
                if claims and run_id == own:
                    at = run_id, row.epoch, row.next_seq, row.next_seq
                    await store.append(
                        [Commit(*at, None, row.summary, mail=row.unread, claims=claims)]
                    )
                await store.delete(run_id, row.epoch)
        return runs, records

    async def _acquire(self, run_id: str) -> RunRow:
        """A store may take a moment to notice that a process has gone."""
        give_up_at = monotonic() + self._subject.timeout
        while (row := await self.store.acquire(run_id)) is None:
            if monotonic() > give_up_at:
                raise ConfigError("Something else drives the sweep's run. Use a store of its own.")
            await asyncio.sleep(0.01)
        return row

    def _require_usable(self, clean: _Played) -> None:
        """A sweep that could not fail would prove nothing."""
        if errors := [fault for fault in clean.trial.faults if fault.kind == "error"]:
            raise SalvorError(f"The run fails even without a crash: {errors[0].message}")
        if clean.trial.run is None:
            raise ConfigError("kill=True needs a store that outlives a process, such as a file.")
        wrote = any("wrote" in note for note in clean.notes)
        blind = self._options.get("observe") and clean.trial.observed == self._untouched
        if wrote and blind and self._options.get("kill"):
            raise ConfigError(
                "observe saw nothing of the run's writes. With kill=True the tools run in other"
                " processes, so the world must be a file, a database or a server."
            )


def _check_options(options: SweepOptions) -> None:
    if unknown := sorted(options.keys() - SweepOptions.__optional_keys__):
        known = ", ".join(SweepOptions.__annotations__)
        raise InvalidValue(f"`{unknown[0]}` is not an option of crash_sweep; they are {known}")
    if (sample := options.get("sample")) is not None and (type(sample) is not int or sample < 1):
        raise InvalidValue(f"sample must be a whole number above zero, not {sample!r}")
    answers = options.get("answers", ())
    if isinstance(answers, str) or not (callable(answers) or isinstance(answers, Iterable)):
        raise InvalidValue("answers must be a list, a mapping or a function of the wait")


def _points(incarnation: Sequence[Note]) -> list[str]:
    return [note["point"] for note in incarnation if "point" in note]


def _recovery_points(incarnation: Sequence[Note]) -> list[str]:
    """Recovery is over once something new is recorded. Later points are ordinary ones."""
    recorded = next(
        (i for i, note in enumerate(incarnation) if "committed" in note), len(incarnation)
    )
    return _points(incarnation[: recorded + 2])


def _worlds(clean: _Played, played: _Played) -> Iterator[Verdict]:
    finished = not (played.trial.in_doubt or clean.trial.in_doubt)
    return compare_worlds(clean.trial.observed, played.trial.observed, finished)


def _endings(clean: _Played, played: _Played) -> Iterator[Verdict]:
    if None not in (clean.ending, played.ending) and played.ending != clean.ending:
        yield "differs", f"it ended as {show(played.ending)}, not {show(clean.ending)}"
