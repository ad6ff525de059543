"""What a sweep found."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ...runtime import Run
from ...values import Json, brief

_SHOWN = 4  # Faults of each kind.


@dataclass(frozen=True)
class Fault:
    point: str  # As `only=` takes it, or "no crash".
    detail: str  # What was being committed or called there.
    kind: str  # repeated, lost, diverged, differs, check or error
    message: str

    def __str__(self) -> str:
        where = f"{self.point} ({self.detail})" if self.detail else self.point
        return f"{where}: {self.kind}: {brief(self.message, 600)}"


@dataclass
class Trial:
    """One run from nothing, with the crashes that it met."""

    point: str
    detail: str
    crashes: int
    run: Run[Any] | None  # As it ended. None if nothing was ever recorded.
    observed: object
    faults: list[Fault] = field(default_factory=list)
    descendants: list[Run[Any]] = field(default_factory=list)

    @property
    def in_doubt(self) -> list[str]:
        """The tools of the writes on which the run, or one of its descendants, rests."""
        runs = [self.run, *self.descendants] if self.run else []
        return [doubt.tool for run in runs for doubt in run.doubts]


@dataclass(repr=False)
class SweepReport:
    """True if no trial has a fault."""

    clean: Trial  # The run that nothing disturbed, with which every other is compared.
    points: int  # How many the clean run passed.
    killed: bool
    trials: list[Trial] = field(default_factory=list)
    unreached: int = 0  # Points that a trial never came to, as its lanes shared commits otherwise.

    @property
    def faults(self) -> list[Fault]:
        return [fault for trial in (self.clean, *self.trials) for fault in trial.faults]

    @property
    def ok(self) -> bool:
        return not self.faults

    @property
    def crashes(self) -> int:
        return sum(trial.crashes for trial in self.trials)

    @property
    def in_doubt(self) -> list[Trial]:
        """The trials that rest on a write in doubt, which is safe but needs a person."""
        return [trial for trial in self.trials if trial.in_doubt]

    def assert_ok(self) -> SweepReport:
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))
        return self

    def to_dict(self) -> dict[str, Json]:
        return {
            "ok": self.ok,
            "state": self.clean.run and self.clean.run.state.value,
            "killed": self.killed,
            "points": self.points,
            "trials": len(self.trials),
            "crashes": self.crashes,
            "unreached": self.unreached,
            "in_doubt": [{"point": t.point, "tools": t.in_doubt} for t in self.in_doubt],
            "faults": [vars(fault) for fault in self.faults],
        }

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        faults, run = self.faults, self.clean.run
        sound = [trial for trial in self.trials if not trial.faults]
        resting = Counter(", ".join(sorted(set(t.in_doubt))) for t in sound if t.in_doubt)
        waits = "".join(f", waiting: {brief(w.reason)}" for w in run.waits[:1]) if run else ""
        lines = [
            f"Crash sweep: {len(faults) or 'no'} {'fault' if len(faults) == 1 else 'faults'}."
            f" {self.crashes} {'kills' if self.killed else 'crashes'} in {len(self.trials)} trials"
            f" over {self.points} points.",
            f"  {len(sound) - resting.total()} ended as the clean run did:"
            f" {run and run.state}{waits}",
            *(f"  {n} rested on a write in doubt: {brief(tools)}" for tools, n in resting.items()),
            *([f"  {self.unreached} points were not reached again"] if self.unreached else []),
        ]
        for kind in dict.fromkeys(fault.kind for fault in faults):
            alike = [fault for fault in faults if fault.kind == kind]
            lines += (f"  {fault}" for fault in alike[:_SHOWN])
            lines += [f"  and {len(alike) - _SHOWN} more like these"] if alike[_SHOWN:] else []
        return "\n".join(lines)
