"""The run under test, and how an incarnation takes it as far as it will go."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from inspect import isawaitable
from typing import Any, Final, TypeAlias

from ...journal import UnknownRun, deadline_of, find_row
from ...log import SECOND, AnyEvent, RunState, State, wait_kind
from ...runtime import Doubt, Run, Runtime, Wait
from ...specs import NOT_PERFORMED, RunQuery
from ..clock import ManualClock

UNANSWERED: Final[Any] = type("Unanswered", (), {"__repr__": lambda _: "UNANSWERED"})()
"""An answer that leaves its wait open, so that its deadline passes if it has one."""

Answers: TypeAlias = Sequence[object] | Mapping[str, object] | Callable[[Wait], object]

_BY = "crash_sweep"
_LOOK_AGAIN = 0.05
_NEEDS_NOBODY = ("timer", "claim", "child")


async def outcome_of(function: Callable[..., Any], *arguments: object) -> Any:
    """Call one of the user's functions, which may be async."""
    result = function(*arguments)
    return await result if isawaitable(result) else result


class SeededClock(ManualClock):
    """Time and chance that follow from the log alone, so that a crash changes neither.

    Only a deadline moves the time on. Back-off and `settle_after` pass in no time at all.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed, self._draws = seed, 0
        self._timers: set[int] = set()

    def resume_from(self, events: Sequence[AnyEvent]) -> None:
        self.move_to(max(event.at for event in events))
        self._draws = sum(event.kind == "RandomObserved" for event in events)
        self.watch(events)

    def watch(self, events: Sequence[AnyEvent]) -> None:
        timers = (e for e in events if e.kind == "Suspended" and wait_kind(e) == "timer")
        self._timers.update(filter(None, map(deadline_of, timers)))

    def move_to(self, at: int) -> None:
        self._now = max(self._now, at)

    def settling_time(self, settle_after: float) -> float:
        return 0

    def random(self) -> int:
        self._draws += 1
        return int.from_bytes(sha256(f"{self._seed} {self._draws}".encode()).digest()[:8])

    async def sleep(self, seconds: float) -> None:
        self._timers = {at for at in self._timers if at > self._now}
        if self._timers and (due := min(self._timers)) <= self._now + seconds * SECOND:
            self.move_to(due)
        await asyncio.sleep(0)


@dataclass
class Subject:
    program: Any
    input: object
    answers: Answers
    resolve: Callable[[Doubt], object] | None
    seed: int
    timeout: float
    start_options: Mapping[str, Any]
    runtime_options: Mapping[str, Any]
    # One id serves every trial, so that keys and outputs which derive from it can be compared.
    run_id: str = field(default_factory=lambda: str(uuid.uuid4()))

    async def drive(self, runtime: Runtime, clock: SeededClock) -> None:
        """Start or recover the run and play everybody that it waits for, then replay it."""
        if await runtime.store.runs(RunQuery(run_id=self.run_id)):
            family = await self._family(runtime)
            clock.resume_from([e for run in family for e in await runtime.history(run.id)])
        runtime.observe(clock.watch)
        run = await self._go_on(runtime)
        while not run.state.terminal and (moved := await self._step(runtime, clock)):
            run = moved
        if run.state is State.COMPLETED:
            await runtime.recover(self.run_id)

    async def _go_on(self, runtime: Runtime) -> Run[Any]:
        """Under a known id, starting does what a worker would, with the program at hand."""
        return await runtime.start(
            self.program, self.input, run_id=self.run_id, **self.start_options
        )

    async def _family(self, runtime: Runtime) -> list[Run[Any]]:
        """The run and its descendants, in the order of their starts."""
        family = [await runtime.get(self.run_id)]
        for run in family:
            for event in await runtime.history(run.id) if run.child_count else ():
                if event.kind == "ChildRunRequested":
                    with suppress(UnknownRun):
                        family.append(await runtime.get(event.payload["child"]))
        return family

    async def _step(self, runtime: Runtime, clock: SeededClock) -> Run[Any] | None:
        """Do the next thing that any run of the family waits for. None if there is nothing."""
        times, asked = [], 0
        for run in await self._family(runtime):
            events = await runtime.history(run.id)
            questions = _questions(events, asked)
            asked += len(questions)
            if run.state.terminal:
                continue
            due_at = (await find_row(runtime.store, run.id)).listing.due_at
            if moved := await self._serve(runtime, run, RunState(events), due_at, questions):
                return moved if run.id == self.run_id else await self._go_on(runtime)
            times += [] if due_at is None or run.doubts else [due_at]
        if not times:
            return None
        clock.move_to(min(times))
        return await self._go_on(runtime)

    async def _serve(
        self,
        runtime: Runtime,
        run: Run[Any],
        state: RunState,
        due_at: int | None,
        questions: Mapping[int, int],
    ) -> Run[Any] | None:
        deadlines = set(filter(None, map(deadline_of, state.waits.values())))
        held_by_doubt = any(wait.kind == "claim" for wait in run.waits) or any(
            "running_in" not in mark.payload for mark in state.doubts.values()
        )
        if due_at is not None and due_at not in deadlines and not held_by_doubt:
            await asyncio.sleep(_LOOK_AGAIN)  # It waits for something real, such as a thread.
            return await runtime.recover(run.id)
        if run.doubts:
            return await self._settle(runtime, run, run.doubts[0])
        for wait in run.waits:
            if (answer := await self._answer(wait, questions)) is UNANSWERED:
                continue
            if wait.kind == "signal":
                return await runtime.signal(run.id, wait.value, answer, by=_BY)
            return await runtime.resume(run.id, answer, wait=wait.id, by=_BY)
        return None

    async def _settle(self, runtime: Runtime, run: Run[Any], doubt: Doubt) -> Run[Any] | None:
        if self.resolve is None:
            return None
        output = await outcome_of(self.resolve, doubt)
        verdict = {"performed": False} if output is NOT_PERFORMED else {"output": output}
        await runtime.resolve(run.id, seq=doubt.seq, by=_BY, **verdict)
        return await self._go_on(runtime)

    async def _answer(self, wait: Wait, questions: Mapping[int, int]) -> object:
        answers = self.answers
        if wait.kind in _NEEDS_NOBODY:
            return UNANSWERED
        if callable(answers):
            return await outcome_of(answers, wait)
        if isinstance(answers, Mapping):
            signal = wait.value if wait.kind == "signal" else None
            node = None if wait.kind == "failure" else wait.node
            names = (name for name in (node, signal, wait.reason, wait.kind) if name in answers)
            return next((answers[name] for name in names if name is not None), UNANSWERED)
        place = questions.get(wait.id, len(answers))
        return answers[place] if place < len(answers) else UNANSWERED


def _questions(events: Sequence[AnyEvent], first: int) -> dict[int, int]:
    """Each wait that takes an answer, and its place in a list of answers."""
    asked = [
        event.seq
        for event in events
        if event.kind in ("Suspended", "BudgetExceeded")
        and wait_kind(event) not in (*_NEEDS_NOBODY, "failure")
        and not event.payload.get("fails")
    ]
    return {seq: place for place, seq in enumerate(asked, first)}
