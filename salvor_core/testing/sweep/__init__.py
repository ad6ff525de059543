"""`crash_sweep`: crash a run at every point, recover it, and report what went differently.

A *point* is the moment before or after one commit or one call. An *incarnation* is one process's
work on the run: it ends at a chosen point, or when the run can go no further. A *trial* is a run
from nothing, with an incarnation for each crash and a last one that recovers.
"""

from .report import Fault, SweepReport, Trial
from .subject import UNANSWERED
from .trials import SweepOptions, crash_sweep, crash_sweep_async

__all__ = [
    "UNANSWERED",
    "Fault",
    "SweepOptions",
    "SweepReport",
    "Trial",
    "crash_sweep",
    "crash_sweep_async",
]
