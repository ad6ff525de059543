"""What becomes of a run when its driver lets go of it. `release_for` is the whole decision."""

import enum
from typing import NamedTuple

from ..values import SalvorError, brief, describe_exception

# Errors for what one process lacks and another may have.
MISSING_DEPENDENCY_CODES = frozenset(
    {"unknown_agent", "unknown_tool", "unknown_flow", "bad_config", "plugin_clash"}
)


class Release(NamedTuple):
    """What the store is told when a driver lets go of a run."""

    runnable: bool = False  # A worker should take it at once.
    retry_at: int | None = None  # When a lane wants to look again, as at a write in doubt.
    held: str | None = None  # What went wrong, for a person to read.


class Ending(enum.Enum):
    """How far a driver went with a run."""

    RECORDED = enum.auto()  # It only recorded commands.
    WOKEN = enum.auto()  # It was asked to have a worker look at the run again.
    SET_ASIDE = enum.auto()  # The run keeps killing its drivers.
    NOT_LOADED = enum.auto()  # The run's code could not be found.
    EXECUTED = enum.auto()  # The code ran until the run ended, parked or raised.
    INTERRUPTED = enum.auto()  # The code was stopped from outside while it had work to do.


class Outcome(NamedTuple):
    """How a driver's work on a run ended."""

    ending: Ending
    error: BaseException | None = None
    retry_at: int | None = None


def release_for(outcome: Outcome, so_far: Release) -> Release:
    """`so_far` is the journal's: what it loaded, and runnable if a command found no lane."""
    ending, error, retry_at = outcome
    reason = brief(describe_exception(error), 600) if isinstance(error, Exception) else None
    match ending:
        case Ending.RECORDED:
            return so_far
        case Ending.WOKEN:
            return Release(True, so_far.retry_at)
        case Ending.SET_ASIDE:
            return Release(held=reason)
        case Ending.NOT_LOADED:  # A parked run needs no code yet, so nothing is wrong with it.
            return so_far._replace(held=brief(str(error), 600)) if so_far.runnable else so_far
    process_is_exiting = error is not None and reason is None
    lacks_code = isinstance(error, SalvorError) and error.code in MISSING_DEPENDENCY_CODES
    has_work = so_far.runnable or ending is Ending.INTERRUPTED
    return Release(has_work or process_is_exiting or lacks_code, retry_at, reason)
