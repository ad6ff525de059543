"""What a wake-up reads does not grow with a run's age, and nothing else about the run changes."""

import asyncio
import gc
import itertools
import sqlite3
import tracemalloc
from contextlib import asynccontextmanager

import pytest
from documents import call, document, each, fold, gate, node
from strict_model import StrictModel, last_result
from world import until

from salvor_core import Agent, Budgets, Graph, Pricing, Runtime, TamperEvident, flow, tool
from salvor_core.journal import checkpointer, loading
from salvor_core.specs import FETCH_TOOL
from salvor_core.testing import ScriptedModel, calls
from salvor_plugins.memory import MemoryStore

YES = {"approved": True}


class Metered(MemoryStore):
    """Counts the records that are read."""

    records = 0

    async def read(self, *args, **options):
        found = await super().read(*args, **options)
        self.records += len(found)
        return found


class Fleet:
    """Runtimes that share a store and nothing else."""

    def __init__(self, **options):
        self.first, self.options = MemoryStore(), options

    @asynccontextmanager
    async def process(self):
        store = Metered()
        store._tables, store._closed = self.first._tables, self.first._closed
        async with Runtime.open(store, plugins=[], **self.options) as runtime:
            yield runtime, store


def stepper(ledger):
    @tool
    async def step(n: int):
        ledger.append(n)
        return {"n": n + 1}

    return step


@tool(effect="read")
async def spread(n: int):
    return [{"n": i} for i in range(n)]


def a_fold(n):
    return fold("count", document(call("one", "step")), f"n >= {n}", 10**6)


def shapes(n):
    """Programs that make `n` steps and then wait, each with its input."""

    @flow(name="main")
    async def continuing(ctx, done):
        for i in range(done, done + 10):
            await ctx.tool_call("step", {"n": i})
        if done + 10 < n:
            await ctx.continue_as_new(done + 10)
        await ctx.ask("?")

    chain = [call(f"n{i}", "step") for i in range(n)]
    links = " ".join(f"n{i}>n{i + 1}" for i in range(n - 1))
    nested = document(a_fold(n), gate("g"), edges="count>g")

    @flow(name="main")
    async def around(ctx, _):
        await ctx.run(Graph.parse(nested), {"n": 0})

    graphs = {
        "fold": (nested, {"n": 0}),
        "chain": (document(*chain, gate("g"), edges=f"{links} n{n - 1}>g"), {"n": 0}),
        "fold in a map": (document(each("m", nested, concurrency=2)), [{"n": 0}]),
        "map": (
            document(
                each("m", document(call("one", "step")), concurrency=4), gate("g"), edges="m>g"
            ),
            [{"n": i} for i in range(n)],
        ),
    }
    parsed = {name: (Graph.parse(graph), input) for name, (graph, input) in graphs.items()}
    return parsed | {"flow": (continuing, 0), "graph in a flow": (around, None)}


async def stored(store, run):
    return [record for _, record in await store.read(run.id)]


@pytest.mark.parametrize("shape", shapes(1))
async def test_a_new_process_reads_little_to_answer_get_and_list(shape, caplog):
    caplog.set_level("DEBUG", "salvor")
    (program, input), ledger = shapes(1000)[shape], []
    fleet = Fleet(tools=[stepper(ledger)], flows=[] if isinstance(program, Graph) else [program])
    async with fleet.process() as (runtime, _):
        run = await runtime.start(program, input)
    async with fleet.process() as (runtime, store):
        assert (await runtime.get(run.id)).waits == await runtime.waits() == run.waits
        tail = [event.seq async for event in runtime.stream(run.id, from_seq=run.event_count - 2)]
        assert tail == [run.event_count - 2, run.event_count - 1]
        assert not await runtime.check()
        assert store.records < 20
        assert not await runtime.check(full=True)
    async with fleet.process() as (runtime, store):
        assert (await runtime.resume(run.id, YES)).state == "completed"
        assert store.records < 20
        assert await runtime.verify()
    assert sorted(ledger) == list(range(1000))
    assert not [each for each in caplog.messages if "no snapshot" in each]


@pytest.mark.parametrize("shape", shapes(1))
async def test_checkpoints_add_at_most_a_quarter(shape, monkeypatch):
    async def size():
        program, input = shapes(3000)[shape]
        async with Fleet(tools=[stepper([])]).process() as (runtime, store):
            return sum(map(len, await stored(store, await runtime.start(program, input))))

    with_them = await size()
    monkeypatch.setattr(checkpointer, "SHARE", 10**9)
    assert with_them < 1.25 * await size()


async def test_a_process_reads_only_what_another_has_added():
    @flow
    async def main(ctx):
        for _ in range(300):
            await ctx.signal("go")

    fleet = Fleet(flows=[main])
    async with fleet.process() as (one, store), fleet.process() as (other, _):
        run = await one.start(main)
        for _ in range(100):
            await one.signal(run.id, "go")
        store.records = 0
        for runtime in itertools.islice(itertools.cycle([other, one]), 200):
            run = await runtime.signal(run.id, "go")
        assert run.state == "completed" and store.records <= 200


async def test_an_agent_and_its_follow_up_go_on_from_a_checkpoint(world):
    payments = [calls("pay", n=n) for n in range(600)]
    model = StrictModel(in_turn(*payments, calls("confirm"), "done", "welcome"))
    agent = Agent("m", tools=[world.pay, confirm], budgets=Budgets(max_steps=2000), client=model)
    fleet = Fleet(agents=[agent])
    async with fleet.process() as (runtime, _):
        run = await runtime.start(agent, "Pay all of them.")
    async with fleet.process() as (runtime, store):
        assert (await runtime.resume(run.id, YES)).output == "done" and store.records < 200
    async with fleet.process() as (runtime, store):
        after = await runtime.start(agent, "Thanks.", after=run.id)
        assert after.output == "welcome" and store.records < 200
        assert len(await runtime.messages(after.id)) == 1206
        last = [e for e in await runtime.history(after.id) if e.kind == "ModelCallRequested"][-1]
        assert (await runtime.request(after.id, last.seq))["messages"] == model.taken[-1][
            "messages"
        ]
    assert world.ledger == list(range(600))


async def test_a_long_conversation_is_not_read_from_its_first_message():
    model = StrictModel(lambda request: "An answer of a few words.", window=2500)
    agent = Agent("m", client=model)
    fleet = Fleet(agents=[agent])
    async with fleet.process() as (runtime, _):
        for n in range(800):
            await runtime.send(agent, "c", f"Message {n}.")
    async with fleet.process() as (runtime, store):
        assert (await runtime.send(agent, "c", "And one more.")).state == "completed"
        assert store.records < 300
        assert "Message 799." in str(model.taken[-1]["messages"])
        assert len(await runtime.conversation("c")) == 1602


async def test_a_budget_counts_what_a_checkpoint_stands_for():
    model = ScriptedModel(lambda request: "again")
    agent = Agent("m", name="writer", client=model)

    @flow
    async def main(ctx):
        body = document({"kind": "agent", "payload": {"id": "a", "agent": "writer"}})
        with ctx.limit(Budgets(max_steps=150)):
            await ctx.run(Graph.parse(document(fold("f", body, "false", 1000))), "Write.")

    fleet = Fleet(agents=[agent], flows=[main])
    async with fleet.process() as (runtime, _):
        run = await runtime.start(main, budgets=Budgets(max_steps=200))
    for made in (150, 180, 200):
        assert (run.state, len(model.requests)) == ("budget_exceeded", made)
        async with fleet.process() as (runtime, store):
            run = await runtime.resume(run.id, {"extend": {"steps": 30}}, wait=run.waits[0].id)
            assert store.records < 100


@tool(approval=True)
async def confirm():
    return "fine"


@tool(effect="read")
async def page(words: int):
    return "word " * words


def in_turn(*turns):
    left = iter(turns)
    return lambda request: next(left)


async def test_a_write_that_is_repeated_after_a_snapshot_gets_its_whole_result():
    @tool
    async def pay():
        return "The bank has queued the payment. " * 9 + "CONFIRMATION-1"

    short, long = [calls("page", words=5)] * 20, [calls("page", words=400)] * 30
    turns = [calls("pay"), *short, calls("confirm"), *long, calls("pay"), "done"]
    model = StrictModel(in_turn(*turns), window=8000)
    agent = Agent("m", tools=[pay, page, confirm], client=model)
    async with Fleet(agents=[agent]).process() as (runtime, _):
        run = await runtime.resume((await runtime.start(agent, "Go.")).id, YES)
        assert "CONFIRMATION-1" in last_result(model.taken[-1])
        assert (await runtime.messages(run.id))[-1]["role"] == "assistant"


async def test_a_follow_up_that_repeats_a_write_from_a_snapshot_gets_its_whole_result(eager):
    @tool
    async def pay():
        return "The bank has queued the payment. " * 9 + "CONFIRMATION-1"

    turns = [calls("pay"), "paid", *[calls("page", words=400)] * 30, calls("pay"), "done"]
    model = StrictModel(in_turn(*turns), window=8000)
    fleet = Fleet(agents=[agent := Agent("m", tools=[pay, page], client=model)])
    for message in ("Pay.", "Read."):
        async with fleet.process() as (runtime, _):
            run = await runtime.send(agent, "c", message)
    assert run.output == "done" and "CONFIRMATION-1" in last_result(model.taken[-1])


async def test_an_agent_that_has_looked_back_does_not_slow_every_later_wake_up(caplog):
    caplog.set_level("DEBUG", "salvor")
    turns = [*[calls("page", words=400)] * 40, calls(FETCH_TOOL, message=2), "done"]
    agent = Agent("m", tools=[page], client=StrictModel(in_turn(*turns)))

    @flow
    async def main(ctx):
        await ctx.run(agent, "Go.")
        return [await ctx.signal("go") for _ in range(3)]

    async with Fleet().process() as (runtime, _):
        run = await runtime.start(main)
        for n in range(3):
            run = await runtime.signal(run.id, "go", n)
    assert run.output == [0, 1, 2] and "no snapshot" not in caplog.text


@pytest.mark.parametrize(
    ("before", "after", "made"),
    [(70, 70, 70), (70, 90, 90), (90, 70, 70), (None, 80, 80), (None, 500, 100), (500, None, 100)],
)
async def test_a_deploy_may_change_a_limit_around_a_snapshot(before, after, made):
    def answer(request):
        return calls("confirm") if len(model.requests) in (50, 60) else calls("page", words=1)

    model, limit = ScriptedModel(answer), [before]
    agent = Agent("m", tools=[page, confirm], budgets=Budgets(max_steps=100), client=model)

    @flow
    async def main(ctx):
        for needed in (False, True):  # The first block records nothing.
            with ctx.limit(limit[0] and Budgets(max_steps=limit[0])):
                if needed:
                    await ctx.run(agent, "Go.")

    async with Fleet().process() as (runtime, _):
        run = await runtime.start(main)
        run = await runtime.resume(run.id, YES, wait=run.waits[0].id)
        limit[0] = after
        run = await runtime.resume(run.id, YES, wait=run.waits[0].id)
    assert (run.state, len(model.requests)) == ("budget_exceeded", made)


async def test_room_that_a_reply_needed_is_remembered():
    def answer(request):
        if (number := len(model.requests)) == 1:
            usage = {"input_tokens": 10, "output_tokens": request["max_tokens"]}
            return {"content": "cut", "stop_reason": "max_tokens", "usage": usage}
        return {20: calls("confirm"), 21: "done"}.get(number, calls("page", words=1))

    model, budgets = ScriptedModel(answer), Budgets(max_cost_usd=0.2)
    tools, pricing = [page, confirm], Pricing(0.001, 10)
    agent = Agent("m", tools=tools, client=model, pricing=pricing, budgets=budgets)
    async with Fleet(agents=[agent]).process() as (runtime, _):
        run = await runtime.start(agent, "Go.")
        for given in ({"extend": {"cost_usd": 0.5}}, YES):
            run = await runtime.resume(run.id, given, wait=run.waits[0].id)
    assert run.output == "done" and model.requests[-1]["max_tokens"] > 49_000


async def test_the_cache_is_bounded_by_memory_and_not_by_stored_bytes(monkeypatch):
    monkeypatch.setattr(loading, "MOST_WEIGHT", 8 * 2**20)

    @flow
    async def main(ctx):
        for _ in range(35):
            await ctx.tool_call(spread, {"n": 100})
        await ctx.ask("?")

    async with Fleet().process() as (runtime, _):
        tracemalloc.start()
        try:
            for _ in range(40):
                await runtime.start(main)
            gc.collect()
            assert 4 * 2**20 < tracemalloc.get_traced_memory()[0] < 12 * 2**20
        finally:
            tracemalloc.stop()


def reviews(*first):
    nodes = [*first, gate("g"), call("then", "step", input={"n": "item.n"})]
    names = [each["payload"]["id"] for each in nodes]
    body = document(*nodes, edges=" ".join(map(">".join, itertools.pairwise(names))))
    return Graph.parse(document(each("m", body, concurrency=8)))


async def test_a_branch_that_was_not_replayed_takes_its_answer_while_others_are_at_work():
    ledger, slow = [], asyncio.Event()

    @tool
    async def step(n: int):
        ledger.append(n)
        if n == 0:
            await slow.wait()

    fleet = Fleet(tools=[step, spread])
    graph = reviews(call("look", "spread", input={"n": "item.n"}))
    async with fleet.process() as (runtime, _), fleet.process() as (other, _):
        run = await runtime.start(graph, [{"n": n} for n in range(40)])
        first, *rest = sorted(run.waits, key=lambda wait: len(wait.value))
        driving = asyncio.create_task(runtime.resume(run.id, YES, wait=first.id))
        await until(lambda: ledger)
        for wait in rest:
            await other.resume(run.id, YES, wait=wait.id, detach=True)
        await until(lambda: len(ledger) == 40)
        assert not await other.check(full=True)
        slow.set()
        assert ((await driving).state, sorted(ledger)) == ("completed", list(range(40)))


async def test_what_waiting_branches_have_spent_counts_once():
    model = ScriptedModel(lambda request: "a draft")
    fleet = Fleet(agents=[Agent("m", name="writer", client=model)])
    write = [node("agent", name, agent="writer") for name in "ab"]
    body = document(write[0], gate("g"), write[1], edges="a>g g>b")
    async with fleet.process() as (runtime, _), fleet.process() as (other, _):
        graph = Graph.parse(document(each("m", body, concurrency=8)))
        run = await runtime.start(graph, ["Write."] * 40, budgets=Budgets(max_steps=55))
        for number, wait in enumerate(run.waits[:16]):
            assert run.state == "suspended"
            run = await (runtime if number % 5 else other).resume(run.id, YES, wait=wait.id)
        assert (run.state, len(model.requests)) == ("budget_exceeded", 55)


@pytest.mark.parametrize("passed_over", [False, True])
async def test_items_beside_waiting_branches_start_once_there_is_budget(request, passed_over):
    if passed_over:
        request.getfixturevalue("eager")
    ledger = []

    async def used_up():
        return any(event.kind == "BudgetExceeded" for event in await runtime.history("r"))

    @tool
    async def step(n: int):
        ledger.append(n)
        await until(used_up)

    writer = Agent("m", name="writer", client=ScriptedModel(lambda request: "a draft"))
    review = document(call("note", "step", input={"n": "item.n"}), gate("g"), edges="note>g")
    write = [node("agent", name, agent="writer") for name in "ab"]
    body = document(each("inner", review, concurrency=2), *write, edges="inner>a a>b")
    graph = Graph.parse(document(each("outer", body, concurrency=2)))
    async with Fleet(tools=[step], agents=[writer]).process() as (runtime, _):
        items = [[{"n": n} for n in range(5)], []]
        await runtime.start(graph, items, run_id="r", budgets=Budgets(max_steps=1))
        [wait] = [wait for wait in (await runtime.recover("r")).waits if wait.kind == "budget"]
        assert ledger == [0, 1]
        await runtime.resume("r", {"extend": {"steps": 1}}, wait=wait.id)
        assert ledger == [0, 1, 2, 3, 4]


async def test_a_changed_checkpoint_is_noticed(tmp_path):
    url, (graph, input) = f"sqlite:///{tmp_path / 's.db'}", shapes(200)["fold"]
    async with Runtime.open(url, tools=[stepper([])]) as runtime:
        run = await runtime.start(graph, input)
    with sqlite3.connect(tmp_path / "s.db") as db:
        key, body = db.execute("SELECT * FROM records ORDER BY id DESC").fetchone()
        assert body[32] == 2  # It holds a checkpoint, which comes last.
        db.execute("UPDATE records SET body = ? WHERE id = ?", (body[:-1] + b"!", key))
    db.close()
    async with Runtime.open(url, tools=[stepper([])]) as runtime:
        with pytest.raises(TamperEvident):
            await runtime.resume(run.id, YES)
        assert not await runtime.verify()


async def test_a_long_read_and_replay_let_other_work_go_on(world):
    """It counts the turns that another task gets. The benchmarks time them."""

    @flow
    async def main(ctx):
        for n in range(10_000):
            await ctx.tool_call(world.pay, {"n": n})
        await ctx.ask("?")

    fleet = Fleet(flows=[main])
    async with fleet.process() as (runtime, _):
        run = await runtime.start(main)
    async with fleet.process() as (runtime, _):
        for work in (runtime.history(run.id), runtime.resume(run.id, 1)):
            task, turns = asyncio.create_task(work), 0
            while not task.done():
                await asyncio.sleep(0)
                turns += 1
            assert task.result() and turns > 40
