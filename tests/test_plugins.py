import asyncio
import sys
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

import click
import pytest

from salvor_core import (
    Agent,
    ConfigError,
    Graph,
    Pricing,
    Runtime,
    SalvorError,
    hookimpl,
    tool,
)
from salvor_core.cli.group import salvor
from salvor_core.runtime import PluginClash
from salvor_core.specs import HOOK_SPECS
from salvor_core.testing import ScriptedModel
from salvor_plugins.sqlite import SqliteStore

PRELUDE = "from salvor_core import *\nfrom salvor_core.testing import ScriptedModel\n"


def offering(name, answer="installed"):
    return f"""
@tool(effect="read", name={name!r})
def offered(): return {answer!r}
@hookimpl
def salvor_tools(): return [offered]
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a distribution on the path as pip would, with an entry point."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("SALVOR_PLUGINS", raising=False)
    modules = []

    def install(package, source, version="1.0"):
        modules.append(module := package.replace("-", "_"))
        (tmp_path / f"{module}.py").write_text(PRELUDE + source)
        (info := tmp_path / f"{module}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
        (info / "entry_points.txt").write_text(f"[salvor]\n{module}_entry = {module}\n")

    yield install
    for module in modules:
        sys.modules.pop(module, None)


def one_node(kind, **payload):
    node = {"kind": kind, "payload": {"id": "only", **payload}}
    return Graph.parse({"schema_version": 1, "nodes": [node], "edges": []})


async def call(runtime, name):
    return (await runtime.start(one_node("tool", tool=name))).output


def with_hooks(store="memory://", config=None, **hooks):
    plugin = type("Hooks", (), {name: staticmethod(hookimpl(f)) for name, f in hooks.items()})
    return Runtime.open(store, extra_plugins=[plugin], config=config)


def constant(name, value):
    return tool(effect="read", name=name)(lambda: value)


def test_every_hook_has_a_test_named_for_it():
    hooks = [name for specs in HOOK_SPECS for name in vars(specs) if name.startswith("salvor_")]
    assert [h for h in hooks if not any(n.startswith(f"test_{h}_") for n in globals())] == []


async def test_salvor_tools_is_found_through_an_entry_point(install):
    install("acme-web", offering("search"), "1.2")
    async with Runtime.open("memory://") as runtime:
        assert await call(runtime, "search") == "installed"
        assert ("acme-web 1.2", "search") in [(str(p), t.name) for p, t in runtime.catalog.tools()]


async def test_salvor_resolve_tool_serves_names_that_cannot_be_listed():
    def resolve(name):
        return constant(name, name.upper()) if name.startswith("api_") else None

    async with with_hooks(salvor_resolve_tool=resolve) as runtime:
        assert await call(runtime, "api_users") == "API_USERS"
        with pytest.raises(SalvorError, match="other_users"):
            await call(runtime, "other_users")


async def test_salvor_agents_can_use_another_plugin_s_tool(install):
    install("acme-web", offering("search"))
    install(
        "acme-desk",
        "@hookimpl\ndef salvor_agents(find_tool):\n"
        "    tools, client = [find_tool('search')], ScriptedModel(['Hello.'])\n"
        "    return [Agent('scripted', name='acme', tools=tools, client=client)]",
    )
    async with Runtime.open("memory://") as runtime:
        agent = runtime.catalog.find_agent("acme")
        assert list(agent.tools) == ["search"]
        assert (
            await runtime.start(one_node("agent", agent_hash=agent.hash), "Hi")
        ).output == "Hello."
        with pytest.raises(SalvorError, match="acme"):
            await runtime.start(one_node("agent", agent_hash="sha256:" + "0" * 64), "Hi")


async def test_salvor_resolve_agent_is_held_to_the_hash_that_it_was_asked_for():
    agent = Agent("scripted", client=ScriptedModel(["Hello."]))
    async with with_hooks(salvor_resolve_agent=lambda agent_hash: agent) as runtime:
        assert (
            await runtime.start(one_node("agent", agent_hash=agent.hash), "Hi")
        ).output == "Hello."
        with pytest.raises(SalvorError, match=agent.hash):
            await runtime.start(one_node("agent", agent_hash="sha256:" + "0" * 64), "Hi")


async def test_salvor_open_store_answers_for_its_scheme(tmp_path):
    def open_store(url):
        return SqliteStore(tmp_path / url[8:]) if url.startswith("shelf://") else None

    async with with_hooks("shelf://top", salvor_open_store=open_store) as runtime:
        runtime.catalog.add(constant("one", 1))
        await call(runtime, "one")
    async with Runtime.open(tmp_path / "top") as runtime:
        assert len(await runtime.list()) == 1


async def test_salvor_flows_lets_another_runtime_resume_by_name(install, tmp_path):
    install(
        "acme-flows",
        "@flow\nasync def confirm(ctx): return await ctx.ask('Sure?')\n"
        "@hookimpl\ndef salvor_flows(): return [confirm]",
    )
    async with Runtime.open(tmp_path / "runs.db") as runtime:
        run = await runtime.start("confirm")
    async with Runtime.open(tmp_path / "runs.db") as runtime:
        assert (await runtime.resume(run.id, "yes")).output == "yes"


async def test_salvor_model_client_serves_its_model_strings():
    def client(model):
        return ScriptedModel([f"I am {model}."]) if model.startswith("acme:") else None

    async with with_hooks(salvor_model_client=client) as runtime:
        assert (await runtime.start(Agent("acme:big"), "Hi")).output == "I am acme:big."


async def test_salvor_prices_sets_the_recorded_cost():
    def prices(model):
        return Pricing(1_000_000, 0) if model == "acme:big" else None

    agent = Agent("acme:big", client=ScriptedModel(["Hello."], usage={"input_tokens": 3}))
    async with with_hooks(salvor_prices=prices) as runtime:
        assert (await runtime.start(agent, "Hi")).cost_usd == 3


def test_salvor_load_agent_adds_a_format_beside_the_built_in_ones(tmp_path):
    def load(path):
        return Agent("scripted", path.read_text()) if path.suffix == ".prompt" else None

    (tmp_path / "a.prompt").write_text("Be brief.")
    (tmp_path / "a.toml").write_text('model = "scripted"\nsystem_prompt = "Be brief."')
    catalog = with_hooks(salvor_load_agent=load).catalog
    assert len({catalog.load_agent(tmp_path / name).hash for name in ("a.prompt", "a.toml")}) == 1


def invoke(capsys, *arguments):
    """What the command line prints with this module's own hooks loaded."""
    salvor.main([*arguments, "--plugin", __file__], standalone_mode=False)
    return capsys.readouterr().out


@hookimpl
def salvor_describe_agent(path):
    return {"model": f"model of {path.stem}"} if path.suffix == ".prompt" else None


@hookimpl
def salvor_open_fixture(directory):
    agent = Agent("scripted", client=ScriptedModel([lambda r: r["messages"][0]["content"]]))
    return nullcontext((agent, directory.stem)) if directory.suffix == ".echo" else None


@hookimpl
def salvor_commands():
    return [click.Command("greet", callback=lambda: print("Hello."), context_settings=ANY_FLAGS)]


ANY_FLAGS = {"ignore_unknown_options": True, "allow_extra_args": True}


def test_salvor_describe_agent_serves_agent_validate(capsys):
    assert "model of desk" in invoke(capsys, "agent", "validate", "desk.prompt", "--no-connect")


def test_salvor_open_fixture_serves_run(capsys):
    printed = invoke(capsys, "run", "--fixture", "ping.echo", "--store", "memory://")
    assert printed.endswith('"ping"\n')


def test_salvor_commands_adds_a_verb(capsys):
    assert invoke(capsys, "greet") == "Hello.\n"


async def test_salvor_observer_sees_each_event_once_and_cannot_harm_the_run():
    seen = []

    def observe(events):
        seen.extend(events)
        raise RuntimeError("a careless observer")

    async with with_hooks(salvor_observer=lambda: observe) as runtime:
        run = await runtime.start(one_node("gate", approval_schema={}))
        assert (await runtime.resume(run.id, "fine")).output == "fine"
        assert seen == await runtime.history(run.id)


async def test_salvor_dispatcher_feeds_a_worker():
    fed = asyncio.Event()

    class Dispatcher:
        poll_seconds = 3600

        def check(self, loop):
            pass

        async def feed(self, loop):
            fed.set()
            await asyncio.Future()

    stores = []
    async with with_hooks(
        salvor_dispatcher=lambda store: stores.append(store) or Dispatcher()
    ) as runtime:
        worker = asyncio.create_task(runtime.work())
        await fed.wait()
        worker.cancel()
        await asyncio.wait([worker])
        assert stores == [runtime.store]


async def test_salvor_lifespan_surrounds_the_runs_and_gets_the_config():
    trace = []

    @asynccontextmanager
    async def lifespan(config):
        trace.append(f"open {config['acme']['pool']}")
        yield
        trace.append("close")

    def tools(config):
        return [tool(name="use")(lambda: trace.append(f"use {config['acme']['pool']}"))]

    config = {"acme": {"pool": "main"}}
    async with with_hooks(config=config, salvor_lifespan=lifespan, salvor_tools=tools) as runtime:
        await call(runtime, "use")
    assert trace == ["open main", "use main", "close"]


async def test_a_missing_setting_is_reported_before_a_run_starts(install):
    install("acme-web", offering("search"))
    needy = "@hookimpl\ndef salvor_lifespan(config): raise ConfigError('Set acme.key.')"
    install("acme-pay", offering("charge") + needy)
    async with Runtime.open("memory://") as runtime:
        with pytest.raises(ConfigError, match=r"acme-pay 1\.0.*Set acme\.key"):
            await call(runtime, "charge")
        assert await runtime.list() == []
        assert await call(runtime, "search") == "installed"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_driver", "No module named 'no_such_driver'"),
        ("raise SystemExit(3)", "SystemExit"),
        ("@hookimpl\ndef salvor_tools(): raise OSError('no disk')", "OSError: no disk"),
        ("@hookimpl\ndef salvor_tools(): return [len]", "is not a Tool; decorate it with @tool"),
        ("def salvor_tools(): return []", "salvor_tools is not marked"),
        ("@hookimpl\nasync def salvor_tools(): return []", "salvor_tools is async"),
        ("@hookimpl(specname='salvor_tools')\nasync def mine(): ...", "salvor_tools is async"),
        ("@hookimpl(specname='salvor_tolls')\ndef mine(): return []", "salvor_tolls"),
        ("@hookimpl(wrapper=True)\ndef salvor_open_store(): return (yield)", "has wrapper=True"),
        ("@hookimpl(hookwrapper=True)\ndef salvor_tools(): yield", "has hookwrapper=True"),
        ("tools = []", "it has no @hookimpl function"),
        ("@hookimpl\ndef salvor_resolve_tool(name): raise OSError('no disk')", "OSError: no disk"),
        ("@hookimpl\ndef salvor_tolls(): return []", "salvor_tolls"),
        ("@hookimpl\ndef salvor_tools(settings): return []", "settings"),
    ],
)
async def test_a_broken_plugin_breaks_only_what_needs_it(install, source, cause):
    install("acme-broken", source)
    install("acme-web", offering("search"))
    async with Runtime.open("memory://") as runtime:
        assert await call(runtime, "search") == "installed"
        with pytest.raises(SalvorError) as refusal:
            await call(runtime, "charge")
        assert "acme-broken 1.0" in str(refusal.value) and cause in str(refusal.value)
        assert [p.package for p in runtime.catalog.plugins.all if p.error] == ["acme-broken"]


async def test_tryfirst_and_trylast_order_the_calls_and_load_order_does_the_rest():
    entered = []

    def plugin(name, **order):
        class Noting:
            @hookimpl(**order)
            def salvor_lifespan(self):
                entered.append(name)

        return Noting()

    orders = {"first": {"tryfirst": True}, "plain": {}, "last": {"trylast": True}}
    loaded = [plugin(f"{k} {n}", **orders[k]) for n in (1, 2) for k in ("plain", "last", "first")]
    async with Runtime.open("memory://", extra_plugins=loaded):
        assert entered == ["first 1", "first 2", "plain 1", "plain 2", "last 1", "last 2"]


async def test_tryfirst_settles_no_clash(install):
    install("acme-web", offering("search").replace("@hookimpl", "@hookimpl(tryfirst=True)"))
    install("acme-docs", offering("search"))
    async with Runtime.open("memory://") as runtime:
        with pytest.raises(PluginClash):
            await call(runtime, "search")


async def test_specname_lets_a_plugin_implement_a_hook_twice(install):
    more = offering("charge", "too").replace("offered", "other").replace("def salvor_", "def more_")
    more = more.replace("@hookimpl", "@hookimpl(specname='salvor_tools')")
    install("acme-web", offering("search") + more)
    async with Runtime.open("memory://") as runtime:
        assert [await call(runtime, name) for name in ("search", "charge")] == ["installed", "too"]


async def test_an_optional_hook_that_is_not_known_troubles_no_plugin(install):
    install("acme-a", offering("search") + "@hookimpl(optionalhook=True)\ndef warm_up(): 1 / 0")
    install("acme-b", offering("charge") + "def warm_up(): ...")
    async with Runtime.open("memory://") as runtime:
        assert [await call(runtime, name) for name in ("search", "charge")] == ["installed"] * 2
        assert runtime.catalog.plugins.failure_note() == ""


async def test_a_clash_names_both_packages_and_only_when_the_name_is_needed(install):
    install("acme-web", offering("search"), "1.2")
    install("acme-docs", offering("search"), "0.4")
    install("acme-pay", offering("charge"))
    async with Runtime.open("memory://") as runtime:
        assert await call(runtime, "charge") == "installed"
        with pytest.raises(PluginClash, match=r"both acme-docs 0\.4 and acme-web 1\.2"):
            await call(runtime, "search")
    async with Runtime.open("memory://", tools=[constant("search", "given")]) as runtime:
        assert await call(runtime, "search") == "given"


async def test_two_offers_of_a_scheme_clash(install):
    install(
        "acme-store",
        "from salvor_plugins.memory import MemoryStore\n"
        "@hookimpl\ndef salvor_open_store(url): return MemoryStore()",
    )
    with pytest.raises(PluginClash, match=r"acme-store 1\.0 and salvor-core"):
        await Runtime.open("memory://").__aenter__()


@pytest.mark.parametrize("name", ["acme-docs", "Acme_Docs", "acme_docs_entry"])
@pytest.mark.parametrize("by_variable", [False, True])
async def test_the_allow_list_keeps_other_plugins_from_loading(
    install, monkeypatch, name, by_variable
):
    install("acme-web", offering("search", "web"))
    install("acme-docs", offering("search", "docs"))
    monkeypatch.setenv("SALVOR_PLUGINS", f"other, {name}" if by_variable else "acme-web")
    async with Runtime.open("memory://", plugins=None if by_variable else [name]) as runtime:
        assert await call(runtime, "search") == "docs"
    assert "acme_web" not in sys.modules


def test_a_plugin_that_is_asked_for_by_name_must_load():
    with pytest.raises(ConfigError, match=r"absent\.py could not be loaded"):
        Runtime.open("memory://", extra_plugins=[Path("absent.py")])


class Raises:
    @hookimpl
    def salvor_interceptors(self):
        raise KeyError("policy")


class ListsNoFunction:
    @hookimpl
    def salvor_interceptors(self):
        return ["a name"]


class ForgetsToReturn:
    @hookimpl
    def salvor_interceptors(self):
        pass


class IsRefused:
    @hookimpl
    def salvor_interceptors(self, policy):
        return []


@pytest.mark.parametrize("plugin", [Raises, ListsNoFunction, ForgetsToReturn, IsRefused])
async def test_salvor_interceptors_that_cannot_be_set_up_keep_the_runtime_shut(plugin):
    with pytest.raises(ConfigError, match="interceptors"):
        await Runtime.open("memory://", extra_plugins=[plugin()]).__aenter__()


async def test_an_installed_guard_with_a_misspelt_hook_keeps_the_runtime_shut(install):
    install("acme-guards", "@hookimpl\ndef salvor_interceptor(): return []")
    with pytest.raises(ConfigError, match="acme-guards"):
        await Runtime.open("memory://").__aenter__()
