"""Help for testing agents, flows and stores."""

from typing import TYPE_CHECKING

from .clock import ManualClock
from .scripted import ScriptedModel, calls
from .sweep import UNANSWERED, Fault, SweepReport, Trial, crash_sweep, crash_sweep_async

if TYPE_CHECKING:
    from .contract import StoreContract

__all__ = [
    "UNANSWERED",
    "Fault",
    "ManualClock",
    "ScriptedModel",
    "StoreContract",
    "SweepReport",
    "Trial",
    "calls",
    "crash_sweep",
    "crash_sweep_async",
]


def __getattr__(name: str) -> object:
    if name == "StoreContract":  # It imports pytest, which an application need not have.
        from .contract import StoreContract

        return StoreContract
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
