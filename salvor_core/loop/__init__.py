"""The agent loop, written on the public `RunCtx` alone.

This package is internal. Import public names from `salvor_core`.
"""

from .dialogue import Dialogue, drive_loop
from .failures import FailureTracker, compact_error_message
from .turn import AgentStopped, unfinished

__all__ = [
    "AgentStopped",
    "Dialogue",
    "FailureTracker",
    "compact_error_message",
    "drive_loop",
    "unfinished",
]
