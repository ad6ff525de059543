"""A model that gives no answer, and what a model is told about a tool's failure.

These texts feed request hashes, so they never change.
"""

from ..context import CallFailed
from ..values import Json

_LONGEST, _HEAD, _TAIL = 512, 320, 128


class AgentStopped(CallFailed):
    """The model stopped without an answer: it refused, or its reply was cut off or empty."""

    code = "agent_stopped"
    writes = ""  # Those that it had made, for an agent that gave it the task.

    @property
    def final(self) -> bool:
        """Whether that is the model's last word. Otherwise the run parks, for another try."""
        return self.failure.kind == "stopped"


def compact_error_message(message: str) -> str:
    """The message, with its middle left out if it is longer than 512 characters."""
    if len(message) <= _LONGEST:
        return message
    elided = len(message) - _HEAD - _TAIL
    return f"{message[:_HEAD]} [... {elided} chars elided ...] {message[-_TAIL:]}"


class FailureTracker:
    """Says that an error has repeated, in place of filling the context with copies of it."""

    def __init__(self) -> None:
        self._last: tuple[str, str] | None = None
        self._count = 0

    def failure(self, tool: str, message: str) -> str:
        """The text to give the model for this failure."""
        if self._last != (tool, message):
            self._last, self._count = (tool, message), 1
            return compact_error_message(message)
        self._count += 1
        return (
            f"tool `{tool}` has failed {self._count} consecutive times with the same error;"
            " the full error is recorded in the run log"
        )

    def to_json(self) -> Json:
        return [self._last and list(self._last), self._count]

    def restore(self, saved: Json) -> None:
        self._last, self._count = saved[0] and (saved[0][0], saved[0][1]), saved[1]

    def success(self) -> None:
        self._last = None
