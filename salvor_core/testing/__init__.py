"""Help for testing agents, flows and stores."""

from typing import TYPE_CHECKING

from .clock import ManualClock
from .scripted import ScriptedModel, calls

if TYPE_CHECKING:
    from .contract import StoreContract
    from .sweep import UNANSWERED, Fault, SweepReport, Trial, crash_sweep, crash_sweep_async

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
    if name in __all__:  # Plugins with a scripted model import this package at every start.
        from . import sweep

        return getattr(sweep, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
