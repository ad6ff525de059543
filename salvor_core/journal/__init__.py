"""One owned log: commits, commands from outside, and claims. It knows nothing of lanes.

This package is internal. Import public names from `salvor_core`.
"""

from .claims import (
    DONE,
    EXECUTING,
    PERFORMED,
    UNFINISHED,
    Claim,
    claim_after,
    claim_key,
    claim_key_of,
)
from .errors import AnswerRejected, OwnershipLost, RunBusy, Stop, UnknownRun, WrongState
from .summary import ACTIVE, Summary, find_row, program_of, read_log, summarize
from .tasks import awaited_frames, awaits_thread, end_tasks, start_task

__all__ = [
    "ACTIVE",
    "DONE",
    "EXECUTING",
    "PERFORMED",
    "UNFINISHED",
    "AnswerRejected",
    "Claim",
    "OwnershipLost",
    "RunBusy",
    "Stop",
    "Summary",
    "UnknownRun",
    "WrongState",
    "awaited_frames",
    "awaits_thread",
    "claim_after",
    "claim_key",
    "claim_key_of",
    "end_tasks",
    "find_row",
    "program_of",
    "read_log",
    "start_task",
    "summarize",
]
