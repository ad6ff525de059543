"""`RunCtx`: recorded calls, lanes, waits, spending and commits.

This package is internal. Import public names from `salvor_core`.
"""

from .asking import typed_problem
from .budgets import describe_budget
from .calls.request import ModelRequest
from .ctx import RunCtx, run_session
from .direct_calls import call_directly, refuse_in_flow
from .errors import (
    BudgetExhausted,
    CallFailed,
    ContextError,
    Expired,
    ModelFailed,
    ToolFailed,
)
from .lane_group import MAX_ITEMS
from .results import Reply, Result

__all__ = [
    "MAX_ITEMS",
    "BudgetExhausted",
    "CallFailed",
    "ContextError",
    "Expired",
    "ModelFailed",
    "ModelRequest",
    "Reply",
    "Result",
    "RunCtx",
    "ToolFailed",
    "call_directly",
    "describe_budget",
    "refuse_in_flow",
    "run_session",
    "typed_problem",
]
