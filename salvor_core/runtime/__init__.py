"""`Runtime`: the verbs of a run's life, the work loop, and plugin discovery.

This package is internal. Import public names from `salvor_core`.
"""

from typing import TYPE_CHECKING

from ..specs import lazy_exports
from .code.flow import Flow
from .create import RunDeleted, RunIdTaken
from .offline_replay import Item, Problem
from .plugins.catalog import Catalog, UnknownFlow
from .plugins.manager import Plugin, PluginClash, Plugins, import_source
from .runtime import Runtime
from .sync import resume_sync, run_sync
from .validation import UNSET
from .views import Doubt, Run, RunInfo, Wait, run_uuid

if TYPE_CHECKING:
    from .maintenance.results import BadExport, Damage, ImportConflict, Moved, Pruned, Verified
else:
    _RESULTS = ("BadExport", "Damage", "ImportConflict", "Moved", "Pruned", "Verified")
    __getattr__ = lazy_exports(__name__, **dict.fromkeys(_RESULTS, "maintenance.results"))

__all__ = [
    "UNSET",
    "BadExport",
    "Catalog",
    "Damage",
    "Doubt",
    "Flow",
    "ImportConflict",
    "Item",
    "Moved",
    "Plugin",
    "PluginClash",
    "Plugins",
    "Problem",
    "Pruned",
    "Run",
    "RunDeleted",
    "RunIdTaken",
    "RunInfo",
    "Runtime",
    "UnknownFlow",
    "Verified",
    "Wait",
    "import_source",
    "resume_sync",
    "run_sync",
    "run_uuid",
]
