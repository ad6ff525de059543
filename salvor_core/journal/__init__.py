"""One owned log: commits, commands from outside, and claims. It knows nothing of lanes.

This package is internal. Import public names from `salvor_core`.
"""

from .claims import (
    Claim,
    away_key,
    claim_key,
    claim_key_of,
    conversation_key,
    deletion_key,
    follow_up_key,
    unborn_key,
)
from .commands import (
    NO_OUTPUT,
    Abandon,
    Answer,
    BudgetGrant,
    BudgetReport,
    ChildEnded,
    Command,
    LookAgain,
    Resolve,
    Signal,
    Wake,
)
from .committer import GroupCommitter
from .custody import become_copy, become_ours, move_away, not_ours, require_ours, stand_still
from .deadlines import deadline_of
from .errors import (
    AnswerRejected,
    OwnershipLost,
    RunBusy,
    Stop,
    UnknownRun,
    WholeLogNeeded,
    WrongState,
)
from .journal import DROPPED, Journal
from .loading import (
    Backlog,
    Loaded,
    LogCache,
    Records,
    load,
    load_from,
    load_whole,
    read_log,
    unseal_in_turns,
)
from .release import MISSING_DEPENDENCY_CODES, Ending, Outcome, Release, release_for
from .running import is_another_live_process, still_running, this_process, track, untrack
from .summary import ACTIVE, Summary, find_row, head_of, is_stranded, program_of
from .tasks import awaited_frames, awaits_thread, end_tasks, start_task
