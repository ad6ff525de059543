"""The exports agree with the API page, plugins use no others, and a start loads little."""

import ast
import inspect
import pkgutil
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest

import salvor_core
import salvor_plugins
from salvor_core import Run, RunCtx, Runtime, SalvorError, flow

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/reference/api.md").read_text(encoding="utf-8")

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
    "salvor_core.graph": "InvalidGraph",
}


def modules_in(root):
    found = pkgutil.iter_modules(root.__path__, f"{root.__name__}.")
    return [module.name for module in found if not module.name.endswith("__main__")]


CORE = ["salvor_core", *modules_in(salvor_core)]
# These internal packages export whatever they import.
UNLISTED = ["salvor_core.context", "salvor_core.journal", "salvor_core.runtime"]
PLUGINS = modules_in(salvor_plugins)
PUBLIC = [
    "salvor_core",
    *(f"salvor_core.{name}" for name in ("specs", "toolkit", "testing", "cli")),
]


def exports(module):
    return set(getattr(import_module(module), "__all__", ()))


def rows_of(owner):
    """The names in the first column of the tables that follow "From `owner`" and the like."""
    found, current = {}, None
    for line in PAGE.splitlines():
        if introduction := re.match(r"(?:From|Members of|Of) `([\w.]+)`", line):
            current = introduction[1]
        elif current == owner and line.startswith("| `"):
            for name, parameters in re.findall(r"`([\w.]+)(.*?)`", line.split("|")[1]):
                found[name] = re.findall(r"\w+", parameters)
    return found


def error_tree():
    """Each error's depth in the tree, and its full name."""
    items = re.findall(r"^( *)- `([\w.]+)`:", PAGE, re.M)
    return [(len(i) // 4, name if "." in name else f"salvor_core.{name}") for i, name in items]


def documented():
    """The full name of all that the page lists, with the parameters that it shows."""
    names = {name: [] for _, name in error_tree()}
    for module in [*PUBLIC, "salvor_plugins"]:
        names |= {f"{module}.{name}": shown for name, shown in rows_of(module).items()}
    also = re.search(r"`salvor_core.specs` also exports (.*?)\n\n", PAGE, re.S)[1]
    return names | {f"salvor_core.specs.{n}": [] for n in re.findall(r"`(\w+)`", also)}


def resolve(name):
    module, _, attribute = name.rpartition(".")
    return getattr(import_module(module), attribute)


def shows_real_parameters(thing, shown):
    return not shown or [p for p in inspect.signature(thing).parameters if p in shown] == shown


def test_the_api_page_lists_exactly_what_is_exported():
    exported = {f"{module}.{name}" for module in PUBLIC + PLUGINS for name in exports(module)}
    assert set(documented()) == exported
    assert [n for n, ps in documented().items() if not shows_real_parameters(resolve(n), ps)] == []


async def test_the_api_page_lists_exactly_the_members_of_the_main_classes():
    contexts = []

    @flow
    async def nothing(ctx):
        contexts.append(ctx)

    async with Runtime.open("memory://") as runtime:
        objects = {Runtime: runtime, Run: await runtime.start(nothing), RunCtx: contexts[0]}
    for kind, instance in objects.items():
        rows = rows_of(kind.__name__)
        assert set(rows) == {name for name in dir(instance) if not name.startswith("_")}
        for name, shown in rows.items():
            assert shows_real_parameters(getattr(kind, name, None), shown), name
    assert {"find_tool"} <= set(rows_of("runtime.catalog")) <= set(dir(runtime.catalog))


def test_the_error_tree_shows_each_error_under_its_nearest_public_base():
    errors = [(depth, resolve(name)) for depth, name in error_tree()]
    public = {error for _, error in errors}
    exported = map(resolve, documented())
    assert public == {e for e in exported if isinstance(e, type) and issubclass(e, SalvorError)}
    path = []
    for depth, error in errors:
        path[depth:] = [error]
        assert [base for base in reversed(error.__mro__) if base in public] == path


@pytest.mark.parametrize("name", sorted(set(CORE) - set(PUBLIC)))
def test_every_other_package_says_that_it_is_internal(name):
    assert "internal" in import_module(name).__doc__


def test_plugins_import_only_public_names():
    """import-linter checks the modules that they import from. This checks the names."""
    files = [*ROOT.glob("salvor_plugins/**/*.py"), *ROOT.glob("plugins-example/*/salvor_*/*.py")]
    imported = {
        f"{node.module}.{alias.name}"
        for file in files
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("salvor_core")
        for alias in node.names
    }
    assert imported and imported - {*documented(), *PUBLIC} == set()


@pytest.mark.parametrize("name", PROMISED)
def test_every_promised_name_is_exported(name):
    assert set(PROMISED[name].split()) <= set(import_module(name).__all__)


@pytest.mark.parametrize("name", CORE + PLUGINS)
def test_every_exported_name_can_be_imported_and_no_other_is_made_up(name):
    package = import_module(name)
    assert [each for each in getattr(package, "__all__", ()) if not hasattr(package, each)] == []
    assert not hasattr(package, "no_such_name")


@pytest.mark.parametrize("name", [name for name in CORE if name not in UNLISTED])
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
print(*sys.modules.keys() & {"salvor_core.authoring.builder", "salvor_core.testing"})
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, ""), done.stderr
