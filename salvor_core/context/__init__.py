"""`RunCtx`: recorded calls, lanes, waits, spending and commits."""

from .accounts import describe_budget
from .asking import typed_problem
from .ctx import RunCtx, run_session
from .direct_calls import call_directly, refuse_in_flow
from .errors import (
    AnswerRejected,
    BudgetExhausted,
    CallFailed,
    ContextError,
    Expired,
    ModelFailed,
    OwnershipLost,
    RunBusy,
    Stop,
    ToolFailed,
    UnknownRun,
    WrongState,
)
from .fan import MAX_ITEMS
from .request import ModelRequest
from .results import Reply, Result

__all__ = [
    "MAX_ITEMS",
    "AnswerRejected",
    "BudgetExhausted",
    "CallFailed",
    "ContextError",
    "Expired",
    "ModelFailed",
    "ModelRequest",
    "OwnershipLost",
    "Reply",
    "Result",
    "RunBusy",
    "RunCtx",
    "Stop",
    "ToolFailed",
    "UnknownRun",
    "WrongState",
    "call_directly",
    "describe_budget",
    "refuse_in_flow",
    "run_session",
    "typed_problem",
]
