"""Which conversation a run belongs to.

A follow-up's log names only the run before it, and an observer cannot read other logs. So this
process remembers where the chains that it has seen began.
"""

from collections import OrderedDict
from threading import Lock

from salvor_core.toolkit import Head

_REMEMBERED = 10_000

_first_runs: OrderedDict[str, str] = OrderedDict()  # By follow-up, oldest first.
_lock = Lock()  # Each thread may have a runtime.


def conversation_of(head: Head) -> str:
    """The conversation's name, or else the id of the earliest run that is known to be in it."""
    if name := head.payload.get("labels", {}).get("conversation"):
        return name
    after = head.payload.get("after") if head.kind == "RunStarted" else None
    if after is None:
        return head.run_id
    with _lock:
        first = _first_runs.setdefault(head.run_id, _first_runs.get(after, after))
        if len(_first_runs) > _REMEMBERED:
            _first_runs.popitem(last=False)
    return first
