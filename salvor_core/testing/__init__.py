"""Help for testing agents, flows and stores."""

from typing import TYPE_CHECKING

from ..specs import lazy_exports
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

__getattr__ = lazy_exports(
    __name__,
    StoreContract="contract",  # It imports pytest, which an application need not have.
    # Plugins with a scripted model import this package at every start.
    UNANSWERED="sweep",
    Fault="sweep",
    SweepReport="sweep",
    Trial="sweep",
    crash_sweep="sweep",
    crash_sweep_async="sweep",
)
