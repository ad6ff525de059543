"""`Runtime`: the verbs of a run's life, the work loop, and plugin discovery.

This package is internal. Import public names from `salvor_core`.
"""

from .code.flow import Flow
from .create import RunDeleted, RunIdTaken
from .offline_replay import Item, Problem
from .plugins.catalog import Catalog
from .plugins.manager import Plugin, PluginClash, Plugins, import_source
from .runtime import Runtime
from .sync import resume_sync, run_sync
from .validation import UNSET
from .views import Doubt, Run, RunInfo, Wait, run_uuid
from .worker.schedules.listing import ScheduleInfo
