"""What the maintenance verbs return and raise."""

from dataclasses import dataclass, field

from ...values import Json, SalvorError, brief


class BadExport(SalvorError):
    """An export cannot be written, or a file cannot be read as one."""

    code = "bad_export"


class ImportConflict(SalvorError):
    """The store and the file disagree about a run or a claim."""

    code = "import_conflict"


@dataclass(frozen=True)
class Damage:
    """Where and how the log of one run is damaged."""

    run_id: str
    seq: int  # The first event that cannot be trusted.
    detail: str

    def __str__(self) -> str:
        return f"Run {brief(self.run_id)} is damaged at event {self.seq}: {self.detail}."


@dataclass
class Verified:
    """What `verify` checked and found. It is true if no run is damaged."""

    runs: int = 0
    events: int = 0
    damaged: list[Damage] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.damaged

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Json]:
        damaged = [{"run": d.run_id, "seq": d.seq, "detail": d.detail} for d in self.damaged]
        return {"ok": self.ok, "runs": self.runs, "events": self.events, "damaged": damaged}


@dataclass
class Pruned:
    """The runs that `prune` deleted, or would delete, and those that it had to keep."""

    dry_run: bool
    deleted: list[str] = field(default_factory=list)
    kept: dict[str, str] = field(default_factory=dict)  # Why, by run id.

    def to_dict(self) -> dict[str, Json]:
        kept = [{"run": run_id, "reason": reason} for run_id, reason in self.kept.items()]
        return {"dry_run": self.dry_run, "deleted": self.deleted, "kept": kept}


@dataclass
class Moved:
    """What an export wrote, or an import added."""

    runs: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # Why, by run id.
    unfinished: int = 0  # Of `runs`.
    copies: list[str] = field(default_factory=list)  # Those that do nothing where they arrive.
    moved_before: list[str] = field(default_factory=list)  # Those that an earlier file has too.
    taken_over: list[str] = field(default_factory=list)
    documents: int = 0
    claims: int = 0

    def to_dict(self) -> dict[str, Json]:
        skipped = [{"run": run_id, "reason": reason} for run_id, reason in self.skipped.items()]
        return {**vars(self), "skipped": skipped}
