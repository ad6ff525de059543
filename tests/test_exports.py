"""The public names are the promised ones, and starting up loads only what it needs."""

import pkgutil
import subprocess
import sys
from importlib import import_module
from types import ModuleType

import pytest

import salvor_core
import salvor_plugins

PROMISED = {
    "salvor_core": """
        NOT_PERFORMED Agent Budgets Graph Pricing RunCtx Runtime SalvorError ToolCall ToolError
        flow hookimpl tool run_graph drive_loop GraphOutcome EngineError graph_hash plan_fork
        ForkPlan WriteHazard ForkError canonical_json hash_value validate_against_schema
        validate_labels compact_error_message FailureTracker event_kind event_detail
        encode_failure encode_output encode_suspension decode_failure decode_output
        decode_suspension AgentResolver ToolResolver LogStore ModelClient Tool
    """,
    "salvor_core.testing": "ScriptedModel calls ManualClock StoreContract crash_sweep",
}


def packages_in(root):
    return [m.name for m in pkgutil.iter_modules(root.__path__, f"{root.__name__}.") if m.ispkg]


CORE = ["salvor_core", *packages_in(salvor_core)]


@pytest.mark.parametrize("name", PROMISED)
def test_every_promised_name_is_exported(name):
    assert set(PROMISED[name].split()) <= set(import_module(name).__all__)


@pytest.mark.parametrize("name", CORE + packages_in(salvor_plugins))
def test_every_exported_name_can_be_imported_and_no_other_is_made_up(name):
    package = import_module(name)
    assert [each for each in getattr(package, "__all__", ()) if not hasattr(package, each)] == []
    assert not hasattr(package, "no_such_name")


@pytest.mark.parametrize("name", CORE)
def test_a_package_of_the_core_lists_all_its_public_names(name):
    package = import_module(name)
    public = {
        key
        for key, value in vars(package).items()
        if not key.startswith("_") and not isinstance(value, ModuleType)
    }
    used_there = {
        "TYPE_CHECKING",
        "lazy_exports",
        "Agent",
        "ANSWER_TOOL",
        "HOOK_SPECS",
        "structured_part",
    }
    assert public - set(package.__all__) <= used_there


def test_a_run_loads_nothing_of_a_plugin_that_it_does_not_use_but_its_entry_module():
    script = """
import sys
from salvor_core import flow, run_sync

@flow
async def nothing(ctx): ...

run_sync(nothing, store="memory://")
print(*(name for name in sys.modules if name.startswith("salvor_plugins.") and name.count(".") > 1))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, ""), done.stderr
