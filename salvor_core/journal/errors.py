"""Why a run cannot be owned, found or sent a command."""

from ..log import Opening
from ..values import InvalidValue, Json, SalvorError


class Stop(BaseException):
    """The run has stopped here: it parked, diverged, was cancelled or has another driver.

    This is not an `Exception`, so that `except Exception` lets it through. Catching it does not
    help: the context refuses every further operation.
    """


class OwnershipLost(SalvorError):
    """Another driver has taken the run."""

    code = "ownership_lost"


class UnknownRun(SalvorError):
    """The store has no run with this id."""

    code = "unknown_run"


class RunBusy(SalvorError):
    """A live driver has the run."""

    code = "run_busy"


class WrongState(SalvorError):
    """The run is not in a state that allows this."""

    code = "wrong_state"


class AnswerRejected(InvalidValue):
    """An answer does not fit its wait. Nothing was recorded."""

    def __init__(self, message: str, wait: Opening, violations: list[Json]) -> None:
        super().__init__(message)
        self.node = wait.payload.get("node") if wait.kind == "Suspended" else None
        self.violations = violations
        if self.node is not None and violations:
            self.code = "approval_schema_violation"


class WholeLogNeeded(Exception):
    """A drive that began at a checkpoint wants something from before it. It is driven again."""
