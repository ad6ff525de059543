"""How a run's log says that a fork has replaced it: by the reason for which it was abandoned."""

import re
from collections.abc import Sequence

from ..log import AnyEvent

_REASON = re.compile("replaced by run ([0-9a-f-]{36})")


def replacement_reason(fork_id: str) -> str:
    return f"replaced by run {fork_id}"


def replacement_of(events: Sequence[AnyEvent]) -> str | None:
    """The id of the fork that has replaced this run."""
    reasons = (e.payload.get("reason", "") for e in reversed(events) if e.kind == "RunAbandoned")
    match = _REASON.fullmatch(next(reasons, ""))
    return match[1] if match else None
