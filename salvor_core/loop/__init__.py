"""The agent loop, written on the public `RunCtx` alone.

This package is internal. Import public names from `salvor_core`.
"""

from .dialogue import Dialogue, drive_loop, holds_history
from .failures import AgentStopped, FailureTracker, compact_error_message
from .history import History
from .imported import accept_messages
from .turn import unfinished

__all__ = [
    "AgentStopped",
    "Dialogue",
    "FailureTracker",
    "History",
    "accept_messages",
    "compact_error_message",
    "drive_loop",
    "holds_history",
    "unfinished",
]
