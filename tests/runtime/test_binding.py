"""Which code a run gets. The ledger says whose account each refund came from."""

import asyncio
import gc
import importlib
import sqlite3
import sys
import weakref
from dataclasses import make_dataclass

import httpx
import pytest
from documents import call, document, gate, node
from pydantic import SecretStr

from salvor_core import Agent, Graph, GraphBuilder, SalvorError, Suspend, flow, resume_sync, tool
from salvor_core import run_sync as start_sync
from salvor_core.testing import ScriptedModel, calls

YES = {"approved": True}
SHAPES = ["agent", "sub-agent", "flow", "graph", "graph of an agent"]


@tool(effect="read")
async def confirm():
    return Suspend("Go on?")


class Tenants:
    """Programs that wait for an answer and then refund. Only `account` tells them apart."""

    def __init__(self):
        self.ledger = []

    def refund(self, account, approval=False):
        ledger = self.ledger

        @tool(approval=approval)
        async def refund(cents: int) -> str:
            ledger.append(account)
            return account

        return refund

    def agent(self, account, approval=False, name="desk", prompt="Refund."):
        model = ScriptedModel([calls("confirm"), calls("refund", cents=5), "Done."])
        tools = [confirm, self.refund(account, approval)]
        return Agent("m", prompt, name=name, tools=tools, client=model)

    def make(self, shape, account, approval=False):
        """The program, and what a worker registers for it."""
        agent, refund = self.agent(account, approval), self.refund(account, approval)
        if shape == "sub-agent":
            model = ScriptedModel([calls("desk", input="go"), "Done."])
            agent = Agent("m", name="boss", tools=[agent.as_tool()], client=model)
        if shape == "flow":

            @flow
            async def main(ctx, input):
                return await ctx.run(agent, input)

            return main, {"flows": [main]}
        if shape == "graph":
            steps = document(gate("a"), call("b", "refund"), edges="a>b")
            return Graph.parse(steps, attached=[refund]), {"tools": [refund]}
        if shape == "graph of an agent":
            builder = GraphBuilder()
            builder.agent(agent)
            return builder.build(), {"agents": [agent]}
        return agent, {"agents": [agent]}


@pytest.fixture
def tenants():
    return Tenants()


async def go_on(runtime, run):
    return await runtime.resume(run.id, {"cents": 5}, wait=run.waits[0].id)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            gc.collect()
            await asyncio.sleep(0.05)


@pytest.mark.parametrize("shape", SHAPES)
async def test_passed_code_serves_its_own_run_and_no_other(reopen, tenants, shape):
    registered, code = tenants.make(shape, "house")
    async with reopen(**code) as web:
        waiting = await web.start(registered, "go")
    async with reopen(**code) as runtime:
        runs = [await runtime.start(tenants.make(shape, name)[0], "go") for name in "ab"]
        gc.collect()
        for run in (*runs, waiting):
            await runtime.resume(run.id, {"cents": 5}, detach=True)
            await runtime.work(once=True)
    assert tenants.ledger == ["a", "b", "house"]


@pytest.mark.parametrize("shape", SHAPES)
async def test_registered_code_never_takes_over_a_run_that_differed(reopen, tenants, shape):
    async with reopen(**tenants.make(shape, "house")[1]) as web:
        own, equal = [await web.start(tenants.make(shape, n)[0], "go") for n in ("s3cret", "house")]
        assert "s3cret" not in str((await web.history(own.id))[0].payload)
    async with reopen(**tenants.make(shape, "house")[1]) as worker:
        for run in (own, equal):
            await worker.resume(run.id, {"cents": 5}, detach=True)
        await worker.work(once=True)
        assert tenants.ledger == ["house"]
        assert "account" in (await worker.get(own.id)).held
    async with reopen(**tenants.make(shape, "s3cret")[1]) as its_own_worker:
        await its_own_worker.work(once=True)
    assert tenants.ledger == ["house", "s3cret"]


@pytest.mark.parametrize("shape", SHAPES)
async def test_code_can_be_lent_again_after_a_restart(reopen, tenants, shape):
    async with reopen() as runtime:
        a, b, c = [
            await runtime.start(tenants.make(shape, name)[0], "go", run_id=name) for name in "abc"
        ]
    async with reopen() as runtime:
        await runtime.start(tenants.make(shape, "a")[0], "go", run_id="a")
        await runtime.start(tenants.make(shape, "late")[0], "go", run_id="a")
        await runtime.lend("b", tenants.make(shape, "b")[0])
        await go_on(runtime, a)
        await go_on(runtime, b)
        with pytest.raises(SalvorError, match=r"There is no|client of its own"):
            await go_on(runtime, c)
    assert tenants.ledger == ["a", "b"]


async def test_a_run_is_not_lent_a_program_of_another_name(runtime, tenants):
    await runtime.start(tenants.agent("a", name="trainee"), "go", run_id="r")
    with pytest.raises(SalvorError, match=r"`trainee`.*manager"):
        await runtime.lend("r", tenants.agent("b", name="manager"))
    with pytest.raises(SalvorError, match="another program"):
        await runtime.start(tenants.agent("b", name="manager"), "go", run_id="r")


def test_resume_sync_uses_the_program_that_it_is_given(tmp_path, tenants):
    options = {"store": tmp_path / "runs.db", "agents": [tenants.agent("house")]}
    run = start_sync(tenants.agent("a"), "go", **options)
    assert resume_sync(tenants.agent("a"), run.id, True, **options).output == "Done."
    assert tenants.ledger == ["a"]


async def test_agents_with_one_hash_are_found_by_name(reopen, tenants):
    def both():
        return [tenants.agent(name, name=name) for name in ("trainee", "manager")]

    async with reopen(agents=both()) as runtime:
        runs = [await runtime.start(name, "go") for name in ("trainee", "manager")]
        with pytest.raises(SalvorError, match=r"trainee.*manager"):
            await runtime.start(both()[0].hash, "go")
    async with reopen(agents=both()[1:], client=both()[1].client) as runtime:
        with pytest.raises(SalvorError, match="trainee"):
            await go_on(runtime, runs[0])
    async with reopen(agents=both()) as runtime:
        for run in runs:
            await go_on(runtime, run)
    assert tenants.ledger == ["trainee", "manager"]


@pytest.mark.parametrize("name", ["desk", None])
@pytest.mark.parametrize("prompts", [("Refund.", "Refund."), ("One.", "Two.")])
async def test_two_candidates_for_a_run_are_refused(runtime, reopen, tenants, name, prompts):
    run = await runtime.start(tenants.agent("a", name=name), "go")
    rivals = [tenants.agent(n, name=name, prompt=p) for n, p in zip("ab", prompts, strict=True)]
    async with reopen(agents=rivals) as worker:
        with pytest.raises(SalvorError, match=r"twice by Runtime\.open") as refused:
            await go_on(worker, run)
    assert all(repr(agent) in str(refused.value) for agent in rivals)
    assert ("refund.account" in str(refused.value)) == (prompts[0] == prompts[1])
    assert tenants.ledger == []


async def test_a_name_that_is_both_a_flow_and_an_agent_is_refused(reopen, tenants):
    main, agent = tenants.make("flow", "a")[0], tenants.agent("b", name="main")
    async with reopen(flows=[main], agents=[agent]) as runtime:
        with pytest.raises(SalvorError, match=r"<Flow main> and <Agent main"):
            await runtime.start("main", "go")


async def test_a_moved_flow_goes_on_but_a_namesake_does_not(reopen, tmp_path, monkeypatch):
    source = "from salvor_core import flow\n@flow\nasync def process(ctx):\n    return {!r}\n"
    modules = {"flows_billing": "invoice", "flows_cleanup": "delete", "flows_moved": "invoice"}
    for name, output in modules.items():
        (tmp_path / f"{name}.py").write_text(source.format(output))
    monkeypatch.syspath_prepend(tmp_path)
    billing, cleanup, moved = (importlib.import_module(name).process for name in modules)
    async with reopen() as web:
        run = await web.start(billing, detach=True)
    async with reopen(flows=[cleanup]) as worker:
        with pytest.raises(SalvorError, match=r"flows_billing.*flows_cleanup"):
            await worker.recover(run.id)
    async with reopen(flows=[moved]) as worker:
        assert (await worker.recover(run.id)).output == "invoice"


@pytest.mark.parametrize("nested", [False, True])
async def test_each_node_runs_its_own_of_two_agents_with_one_hash(reopen, tenants, nested):
    nodes = node("agent", "a", agent="staging"), node("agent", "b", agent="production")
    graph = Graph.parse(document(*nodes, edges="a>b"))

    @flow
    async def main(ctx, input):
        return await ctx.run(graph, input)

    def restart():
        agents = [tenants.agent(n, n == "production", n) for n in ("staging", "production")]
        return reopen(agents=agents, flows=[main])

    async with restart() as runtime:
        run = await runtime.start(main if nested else graph, "go")
    for paid in ([], ["staging"], ["staging"]):
        assert tenants.ledger == paid
        async with restart() as runtime:
            run = await runtime.resume(run.id, YES, wait=run.waits[0].id)
    assert (run.output, tenants.ledger) == ("Done.", ["staging", "production"])


async def test_the_builder_tells_twins_apart_and_no_other_agents(runtime, tenants):
    staging, production = (tenants.agent(n, name=n) for n in ("staging", "production"))
    builder = GraphBuilder()
    first, inner = builder.agent(staging), builder.subgraph()
    assert builder.build().agent_hashes == (staging.hash,)
    inner.agent(production)
    builder.map("each", inner, over=builder.input, after=first)
    run = await runtime.start(builder.build(), ["go"])
    run = await go_on(runtime, await go_on(runtime, run))
    assert (run.output, tenants.ledger) == (["Done."], ["staging", "production"])


async def test_a_graph_whose_twins_have_one_name_is_refused_unrecorded(runtime, tenants):
    builder = GraphBuilder()
    builder.chain(tenants.agent("a"), tenants.agent("b"))
    with pytest.raises(SalvorError, match="name of its own"):
        await runtime.start(builder.build(), "go")
    assert await runtime.list() == []


def over_100(cents):
    return cents > 100


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("then", "now", "asks"),
    [
        (True, False, True),
        (True, over_100, True),
        (over_100, False, True),
        (False, True, True),
        (over_100, over_100, False),
    ],
)
async def test_a_tool_that_needed_approval_still_does(reopen, tenants, shape, then, now, asks):
    async with reopen() as runtime:
        run = await runtime.start(tenants.make(shape, "a", then)[0], "go")
    async with reopen(**tenants.make(shape, "a", now)[1]) as runtime:
        run = await go_on(runtime, run)
        if asks:
            assert ([wait.kind for wait in run.waits], tenants.ledger) == (["approval"], [])
            run = await runtime.resume(run.id, YES, wait=run.waits[0].id)
    assert (run.state, tenants.ledger) == ("completed", ["a"])


async def test_a_sub_agent_that_starts_after_a_deploy_still_needs_approval(reopen, tenants):
    def boss(approval):
        model = ScriptedModel([calls("confirm"), calls("desk", input="go"), "Done."])
        tools = [confirm, tenants.agent("a", approval).as_tool()]
        return Agent("m", name="boss", tools=tools, client=model)

    async with reopen() as runtime:
        run = await runtime.start(boss(True), "go")
    for kind in ("tool", "approval"):
        async with reopen(agents=[boss(False)]) as runtime:
            run = await go_on(runtime, run)
        assert ([wait.kind for wait in run.waits], tenants.ledger) == ([kind], [])


async def test_a_graph_inside_a_flow_keeps_its_approvals(reopen, tenants):
    def around(approval):
        graph = tenants.make("graph", "a", approval)[0]

        @flow
        async def main(ctx):
            return await ctx.run(graph)

        return main

    async with reopen() as runtime:
        run = await runtime.start(around(True))
    async with reopen(flows=[around(False)]) as runtime:
        run = await go_on(runtime, run)
    assert ([wait.kind for wait in run.waits], tenants.ledger) == (["approval"], [])


@pytest.mark.parametrize("end", ["complete", "abandon", "elsewhere"])
async def test_passed_code_is_let_go_and_its_client_closed(runtime, reopen, tenants, end):
    closed = []

    class Client(ScriptedModel):
        async def close(self):
            closed.append(self.account)

    agent = tenants.agent("a")
    agent.client = Client([calls("confirm"), "Done."])
    agent.client.account = "a"
    held = [weakref.ref(each) for each in (agent, agent.client, agent.tools["refund"])]
    run = await runtime.start(agent, "go")
    del agent
    gc.collect()
    assert all(each() for each in held) and not closed
    if end == "complete":
        await go_on(runtime, run)
        assert len(await runtime.messages(run.id)) == 4
    elif end == "abandon":
        await runtime.abandon(run.id)
    else:
        async with reopen() as other:
            await other.abandon(run.id)
    await until(lambda: closed and not any(each() for each in held))
    assert closed == ["a"]


async def test_a_client_that_the_application_keeps_stays_open(reopen):
    closed = []

    class Client(ScriptedModel):
        async def close(self):
            closed.append(self)

    client = Client(["Hi."])
    async with reopen() as runtime:
        for _ in range(2):
            await runtime.start(Agent("m", client=client), "Hello")
            gc.collect()
        assert closed == []
    assert closed == [client]


async def test_an_ended_run_keeps_its_types_and_the_code_that_its_caller_holds(runtime, tenants):
    refund, model = tenants.refund("a"), ScriptedModel([calls("refund", cents=5), "[1, 2]"])
    options = {"tools": [refund], "client": model, "output_type": tuple[int, int]}
    run_id = (await runtime.start(Agent("m", **options), "go")).id
    gc.collect()
    at = next(e.seq for e in await runtime.history(run_id) if e.kind == "ToolCallRequested")
    assert (await runtime.fork(run_id, at, acknowledge_writes="all", new_id="f")).output == (1, 2)
    assert tenants.ledger == ["a", "a"]
    client = weakref.ref(model)
    del refund, model, options
    await until(lambda: client() is None)
    assert (await runtime.get(run_id)).output == (1, 2)
    assert (await runtime.request(run_id, 2))["messages"][0]["content"] == "go"
    with pytest.raises(SalvorError, match=r"runtime\.lend"):
        await runtime.fork(run_id, at, acknowledge_writes="all", alongside=["f"])


async def test_a_child_gets_its_input_as_it_was_recorded(runtime):
    input = {"b": 1, "a": 2}

    @flow
    async def child(ctx, input):
        await ctx.ask("Go on?")
        return list(input)

    @flow
    async def main(ctx):
        return await ctx.run(child, input)

    run = await runtime.start(main)
    input = {"a": 2, "b": 1}
    assert (await runtime.resume(run.id, True)).output == ["b", "a"]


@pytest.mark.parametrize("shape", SHAPES)
async def test_a_workers_namesake_does_not_drive_another_tenants_run(reopen, tenants, shape):
    async with reopen() as web:
        other, own = [
            await web.start(tenants.make(shape, name)[0], "go", detach=True)
            for name in ("globex", "acme")
        ]
    async with reopen(**tenants.make(shape, "acme")[1]) as worker:
        await worker.work(once=True)
        await go_on(worker, await worker.get(own.id))
        held = await worker.get(other.id)
    assert ("account" in held.held, held.event_count, tenants.ledger) == (True, 1, ["acme"])


def desk_holding(secret, limit=100):
    @tool(approval=lambda cents: cents > limit)
    def refund(cents: int) -> str:
        return type(secret).__name__

    model = ScriptedModel([calls("refund", cents=5), "Done."])
    return Agent("m", name="desk", tools=[refund], client=model)


def with_own_model(key):
    from salvor_plugins.anthropic.client import AnthropicClient

    return Agent("m", name="desk", client=AnthropicClient(api_key=key))


HOLDERS = {
    "headers": lambda key: desk_holding(httpx.Client(headers={"Authorization": key})),
    "auth": lambda key: desk_holding(httpx.AsyncClient(auth=("user", key))),
    "list": lambda key: desk_holding([{"key": key}]),
    "secret": lambda key: desk_holding(SecretStr(key)),
    "slots": lambda key: desk_holding(make_dataclass("Keys", ["key"], slots=True)(key)),
    "number": lambda key: desk_holding(make_dataclass("Bank", ["account"], frozen=True)(len(key))),
    "approval rule": lambda key: desk_holding(None, limit=len(key)),
    "model key": with_own_model,
}


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("registered_there", [False, True])
@pytest.mark.parametrize("desk", HOLDERS.values(), ids=HOLDERS)
async def test_tenants_are_told_apart_wherever_the_key_is(reopen, desk, registered_there):
    async with reopen(agents=[desk("acme")] * registered_there) as web:
        other, _ = [await web.start(desk(key), "go", detach=True) for key in ("globex", "acme")]
        assert "globex" not in str((await web.history(other.id))[0].payload)
    async with reopen(agents=[desk("acme")]) as worker:
        [problem] = await worker.check()
    assert problem.run_id == other.id and "They differ in" in problem.message


async def test_code_that_cannot_be_compared_is_held_and_start_says_so(reopen, caplog):
    database = sqlite3.connect(":memory:")
    async with reopen() as web:
        run = await web.start(desk_holding(database), "go", detach=True)
    assert "refund.secret (Connection)" in run.held and run.held in caplog.text
    async with reopen(agents=[desk_holding(database)]) as worker:
        await worker.work(once=True)
        assert "cannot be compared" in (await worker.get(run.id)).held
        await worker.lend(run.id, desk_holding(database))
        assert (await worker.recover(run.id)).output == "Done."
    database.close()


@pytest.mark.parametrize("prompt", ["Refund.", "Newer."])
async def test_a_modules_agent_goes_on_through_a_deploy_that_changes_its_key(
    reopen, tmp_path, monkeypatch, prompt
):
    def deploy(key, prompt):
        (tmp_path / key).mkdir()
        (tmp_path / key / "shop_agents.py").write_text(
            f"from salvor_core import Agent\nfrom {__name__} import desk_holding\n"
            "def make(key):\n"
            "    desk = desk_holding([key, iter(())])\n"
            f"    return Agent('m', {prompt!r}, name='desk', tools=desk.tools.values(),"
            " client=desk.client)\n"
            f"agent, other = make({key!r}), make('other')\n"
        )
        monkeypatch.syspath_prepend(tmp_path / key)
        sys.modules.pop("shop_agents", None)
        return importlib.import_module("shop_agents")

    old = deploy("old", "Refund.")
    async with reopen() as web:
        run, other = [await web.start(a, "go", detach=True) for a in (old.agent, old.other)]
        assert run.held is None
    new = deploy("new", prompt)
    async with reopen(agents=[new.agent]) as worker:
        await worker.work(once=True)
        assert (await worker.get(run.id)).output == "Done."
        assert "differ" in (await worker.get(other.id)).held
    async with reopen() as web:
        assert (await web.start(new.agent, "More.", after=run.id, detach=True)).after == run.id


async def test_a_repeated_start_does_not_lend_a_run_another_tenants_code(reopen, tenants):
    async with reopen() as runtime:
        await runtime.start(tenants.agent("a"), "go", run_id="r")
    async with reopen() as runtime:
        run = await runtime.start(tenants.agent("b"), "go", run_id="r")
        with pytest.raises(SalvorError, match=r"runtime\.lend"):
            await go_on(runtime, run)
    assert tenants.ledger == []


@pytest.mark.parametrize("registered", [None, "acme", "globex"])
async def test_a_conversation_takes_a_namesake_only_once_it_is_lent(reopen, registered):
    agents = {key: desk_holding(key) for key in ("acme", "globex")}
    known = [agents[registered]] if registered else []
    async with reopen(agents=known) as runtime:
        first = await runtime.start(agents["acme"], "go")
    async with reopen(agents=known) as runtime:
        with pytest.raises(SalvorError, match=r"refund\.secret.*runtime\.lend"):
            await runtime.start(agents["globex"], "More.", after=first.id, detach=True)
        second = await runtime.start(desk_holding("acme"), "More.", after=first.id, detach=True)
        await runtime.abandon(second.id)
        await runtime.lend(second.id, agents["globex"])
        await runtime.start(agents["globex"], "More.", after=second.id, detach=True)
