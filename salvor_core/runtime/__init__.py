"""`Runtime`: the verbs of a run's life, the work loop, and plugin discovery."""

from ..specs import Agent
from .blocking import run_sync
from .catalog import Catalog, UnknownFlow
from .flows import Flow
from .plugins import Plugin, PluginClash, Plugins, import_source
from .replays import Item
from .requests import UNSET
from .runs import Doubt, Run, RunInfo, Wait, run_uuid
from .runtime import Problem, Runtime
from .starts import RunIdTaken

# `Agent.run_sync` lives in a lower layer, so it is handed the way to run.
Agent.runner = staticmethod(run_sync)

__all__ = [
    "UNSET",
    "Catalog",
    "Doubt",
    "Flow",
    "Item",
    "Plugin",
    "PluginClash",
    "Plugins",
    "Problem",
    "Run",
    "RunIdTaken",
    "RunInfo",
    "Runtime",
    "UnknownFlow",
    "Wait",
    "import_source",
    "run_sync",
    "run_uuid",
]
