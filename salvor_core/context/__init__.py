"""`RunCtx`: recorded calls, lanes, waits and spending.

This package is internal. Import public names from `salvor_core`.
"""

from .answers import QUESTIONS, answer_schema, check_answer, edits_in
from .budgets import budgets_of, describe_budget
from .calls.model import find_limits, outage_pause
from .calls.prices import prices_with
from .calls.reconcile import Inquiry
from .children import Child
from .ctx import RunCtx, typed_problem
from .direct_calls import call_directly, refuse_in_flow
from .errors import (
    BudgetExhausted,
    CallFailed,
    ChildFailed,
    ContextError,
    Expired,
    ModelFailed,
    ToolFailed,
)
from .execution import Execution, cursor_over
from .funds import Funds, standing_still, used_by
from .lane_group import MAX_ITEMS
from .repeats import UnconfirmedWrites, call_identity, defaults_of
from .reply_limit import DEFAULT_REPLY_TOKENS
from .request import BYTES_PER_TOKEN, ModelRequest, size_of
from .results import Reply, Result
from .scheduling.place import Place, rest
from .scheduling.scheduler import COSTLY_CALLS, EFFECTS_ONLY, EVERY_CALL, CallKind, Phase
from .services import ChildProgram, ReplayObserver, Services, random_bits
from .snapshots import Loop
from .waits import seconds_in
