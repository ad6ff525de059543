import asyncio

import pytest
from pydantic import BaseModel, field_validator
from world import Crash, kinds, until

from salvor_core import (
    Agent,
    Budgets,
    ConfigError,
    FailureTracker,
    InvalidValue,
    ModelError,
    ModelFailed,
    Pricing,
    ToolError,
    compact_error_message,
    flow,
    hash_value,
    tool,
)
from salvor_core.testing import ScriptedModel, calls


def agent_with(turns, usage=None, **options):
    return Agent("m", client=ScriptedModel(turns, usage=usage), **options)


def last_results(agent):
    return agent.client.requests[-1]["messages"][-1]["content"]


async def test_the_loop_records_the_hash_of_each_request_and_can_rebuild_it(runtime, world):
    turns = [calls("pay", n=1), calls("look", n=2), "done"]
    agent = agent_with(turns, system_prompt="Be brief.", tools=[world.pay, world.look])
    run = await runtime.start(agent, {"b": 1, "a": 2})
    intents = [e for e in await runtime.history(run.id) if e.kind == "ModelCallRequested"]
    requests = list(agent.client.requests)
    assert [e.payload["request_hash"] for e in intents] == list(map(hash_value, requests))
    assert [await runtime.request(run.id, e.seq) for e in intents] == requests
    assert requests[0]["messages"] == [{"role": "user", "content": '{"b":1,"a":2}'}]
    assert (run.output, run.steps, run.usage["input_tokens"]) == ("done", 3, 30)


async def test_reads_of_one_turn_run_together_and_writes_keep_their_place(runtime):
    log = []

    @tool(effect="read")
    async def read(n: int):
        log.append(f"+{n}")
        await until(lambda: n == 3 or "+2" in log)
        log.append("-")

    @tool
    async def write():
        log.append("write")

    turn = [calls("read", n=1), calls("read", n=2), calls("write"), calls("read", n=3)]
    await runtime.start(agent_with([turn, "done"], tools=[read, write]), "go")
    assert log == ["+1", "+2", "-", "-", "write", "+3", "-"]


async def test_mistakes_and_failures_go_back_to_the_model(runtime, world):
    @tool
    async def refuse():
        raise ToolError("x" * 600)

    broken = {"type": "tool_use", "name": "pay", "input": {}, "invalid_arguments": "cut short"}
    turn = [calls("nope"), calls("pay", n="many"), broken, calls("refuse"), calls("refuse")]
    agent = agent_with([turn, "done"], tools=[world.pay, refuse])
    assert (await runtime.start(agent, "go")).output == "done"
    texts = [block["content"] for block in last_results(agent) if block["is_error"]]
    parts = ["unknown tool `nope`", "$.n", "cut short", "chars elided", "2 consecutive times"]
    assert [part in text for part, text in zip(parts, texts, strict=True)] == [True] * 5
    assert world.ledger == []


def test_error_compaction_and_the_tracker_follow_the_reference():
    assert compact_error_message("é" * 512) == "é" * 512
    long = "a" * 320 + "b" * 65 + "c" * 128
    assert compact_error_message(long) == "a" * 320 + " [... 65 chars elided ...] " + "c" * 128
    tracker = FailureTracker()
    assert [tracker.failure("t", m)[:14] for m in "aab"] == ["a", "tool `t` has f", "b"]
    tracker.success()
    assert tracker.failure("t", "b") == "b"


async def test_a_huge_result_is_stored_whole_and_the_model_gets_an_excerpt(runtime, world):
    @tool
    async def dump():
        world.ledger.append(1)
        return "x" * 20_000_000

    agent = agent_with([calls("dump"), "done"], tools=[dump])
    run = await runtime.start(agent, "go")
    excerpt = last_results(agent)[0]["content"]
    stored = next(e for e in await runtime.history(run.id) if e.kind == "ToolCallCompleted")
    assert len(excerpt) < 100_000 and "of 20000000 characters are omitted" in excerpt
    assert (len(stored.payload["output"]), world.ledger) == (20_000_000, [1])


async def test_history_is_stored_once(runtime):
    import base64
    import os

    def noise(size):
        return base64.b64encode(os.urandom(size))[:size].decode()

    fetch = tool(effect="read", name="fetch")(lambda: noise(5000))
    agent = agent_with([calls("fetch")] * 100 + ["done"], tools=[fetch], budgets=Budgets(101))
    run = await runtime.start(agent, noise(800_000))
    assert sum(len(record) for _, record in await runtime.store.read(run.id)) < 1_400_000
    last = [e.seq for e in await runtime.history(run.id) if e.kind == "ModelCallRequested"][-1]
    assert len((await runtime.request(run.id, last))["messages"]) == 201


class Verdict(BaseModel):
    score: int

    @field_validator("score")
    @classmethod
    def in_range(cls, score):
        assert score <= 10, "ten at most"
        return score


async def test_structured_output_is_offered_checked_and_typed(runtime, world):
    turns = [
        "Let me think.",
        calls("salvor_answer", score=5) + calls("look", n=1),
        calls("salvor_answer", score=11),
        '```json\n{"score": 7}\n```',
    ]
    agent = agent_with(turns, output_type=Verdict, tools=[world.look])
    run = await runtime.start(agent, "rate")
    request = agent.client.requests[-1]
    said = [str(message["content"]) for message in request["messages"][2::2]]
    assert run.output == Verdict(score=7)
    assert "tool_choice" not in request and request["tools"][-1]["name"] == "salvor_answer"
    assert "called no tool" in said[0] and "alone" in said[1] and "ten at most" in said[2]
    assert (await runtime.recover(run.id)).output == run.output


async def test_values_that_are_not_objects_travel_inside_one(runtime):
    @tool(effect="read")
    async def double(item: int, /):
        return item * 2

    turns = [calls("double", value=4), calls("salvor_answer", value=[8])]
    agent = agent_with(turns, tools=[double], output_type=list[int])
    assert (await runtime.start(agent, "go")).output == [8]
    assert last_results(agent)[0]["content"] == "8"
    assert {t["input_schema"]["type"] for t in agent.client.requests[0]["tools"]} == {"object"}


@pytest.mark.parametrize("stop", ["refusal", "new"])
async def test_a_reply_that_stopped_short_fails_the_run_and_runs_no_call(runtime, world, stop):
    agent = agent_with([{"content": calls("pay", n=1), "stop_reason": stop}], tools=[world.pay])
    run = await runtime.start(agent, "go")
    assert (run.state, stop in run.error, world.ledger) == ("failed", True, [])


async def test_a_paused_turn_is_sent_back_and_a_void_one_is_dropped(runtime):
    stops = iter(["schema_enforcement_failed", "pause_turn", "end_turn"])
    agent = agent_with(lambda _: {"content": (stop := next(stops)), "stop_reason": stop})
    assert (await runtime.start(agent, "go")).output == "end_turn"
    assert [len(request["messages"]) for request in agent.client.requests] == [1, 1, 2]


async def test_an_outage_parks_the_run_and_a_worker_comes_back_to_it(runtime, clock, world):
    down = True

    def answer(_):
        if down:
            raise ModelError("overloaded", retryable=True, billed=False)
        return "done"

    agent = agent_with([calls("pay", n=1), answer], tools=[world.pay])
    run = await runtime.start(agent, "go")
    assert (run.waits[0].kind, "overloaded" in run.error) == ("failure", True)
    assert (await kinds(runtime, run)).count("ModelCallFailed") == 3
    assert (await runtime.recover(run.id)).state == "suspended"
    down = False
    clock.advance(3600)
    await runtime.work(once=True)
    assert ((await runtime.get(run.id)).output, world.ledger) == ("done", [1])


async def test_a_flow_can_stream_a_model_call_and_catch_its_failure(runtime):
    heard = []

    @flow
    async def main(ctx):
        request = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "hi"}]}
        with pytest.raises(ModelFailed, match="boom"):
            await ctx.model_call(ScriptedModel([RuntimeError("boom")]), request)
        reply = await ctx.model_call_streaming(ScriptedModel(["hello"]), request, heard.append)
        await ctx.ask("Go on?")
        return reply.text

    run = await runtime.resume((await runtime.start(main)).id, None)
    assert (run.output, "".join(heard)) == ("hello", "hello")


@pytest.mark.parametrize(
    ("budgets", "kind", "extension"),
    [
        (Budgets(max_steps=2), "steps", {"steps": 1}),
        (Budgets(max_tokens=200), "tokens", {"tokens": 1000}),
        (Budgets(max_wall_time_seconds=100), "wall_time", {"wall_time_seconds": 30}),
    ],
)
async def test_a_budget_parks_and_takes_extensions(runtime, clock, budgets, kind, extension):
    slow = tool(effect="read", name="slow")(lambda: clock.advance(60))
    usage = {"cache_read_input_tokens": 100}
    agent = agent_with([calls("slow")] * 2 + ["done"], usage, tools=[slow], budgets=budgets)
    run = await runtime.start(agent, "go")
    assert (run.state, run.status["budget"]["kind"], run.steps) == ("budget_exceeded", kind, 2)
    clock.advance(86400)  # Parked time does not count.
    with pytest.raises(Exception, match="does not fit"):
        await runtime.resume(run.id, {"extend": {"step": 1}})
    assert (await runtime.resume(run.id, {})).state == "budget_exceeded"
    assert (await runtime.resume(run.id, {"extend": extension})).output == "done"


async def test_an_agent_with_no_limits_parks_after_100_steps(runtime, world):
    agent = agent_with(lambda _: calls("look", n=1), tools=[world.look])
    assert (await runtime.start(agent, "go")).steps == 100
    assert (await runtime.start(agent, "go", budgets=Budgets(max_steps=120))).steps == 120


async def test_a_cost_cap_holds_across_lanes_and_a_crash(runtime):
    billed = []

    async def answer(_):
        billed.append(0.10)
        number = len(billed)
        await asyncio.sleep(0.01)
        if number == 3:
            raise Crash
        return "ok"

    usage = {"input_tokens": 0, "output_tokens": 1000}
    agent = agent_with(answer, usage, pricing=Pricing(0, 100), max_response_tokens=1000)

    @flow
    async def main(ctx):
        return await ctx.map(lambda c, n: c.run(agent, n), range(20), concurrency=20)

    with pytest.raises(Crash):
        await runtime.start(main, run_id="r", budgets=Budgets(max_cost_usd=0.50))
    run = await runtime.recover("r")
    assert (run.state, len(run.waits), len(billed)) == ("budget_exceeded", 1, 5)
    assert (run.cost_usd, len(await runtime.items("r"))) == (pytest.approx(0.50), 4)
    assert (await runtime.recover("r")).event_count == run.event_count
    run = await runtime.resume("r", {"extend": {"cost_usd": 1.6}})
    assert (run.output, len(billed)) == (["ok"] * 20, 21)


async def test_a_call_that_was_turned_away_is_free_and_a_cut_one_is_not(runtime):
    errors = [ModelError("cut", retryable=True), ModelError("429", retryable=True, billed=False)]
    agent = agent_with(
        lambda _: errors.pop() if errors else "ok",
        {"output_tokens": 100},
        pricing=Pricing(0, 100),
        max_response_tokens=1000,
        budgets=Budgets(max_cost_usd=1),
    )
    assert (await runtime.start(agent, "go")).cost_usd == pytest.approx(0.11)


async def test_a_cost_cap_refuses_a_model_with_no_price_before_the_run_starts(runtime):
    with pytest.raises(ConfigError, match="needs a price"):
        await runtime.start(agent_with(["ok"]), "go", budgets=Budgets(max_cost_usd=1))
    assert await runtime.list() == []


async def test_an_items_own_budget_can_fail_it(runtime, world):
    def answer(request):
        return "ok" if request["messages"][0]["content"] == "easy" else calls("look", n=1)

    agent = agent_with(answer, tools=[world.look])

    @flow
    async def main(ctx):
        results = await ctx.map(
            lambda c, task: c.run(agent, task),
            ["easy", "hard"],
            budgets=Budgets(max_steps=3),
            on_budget="fail",
            on_error="collect",
        )
        return [r.failure.kind if r.failure else r.output for r in results]

    run = await runtime.start(main)
    assert run.output == (await runtime.recover(run.id)).output == ["ok", "budget"]


async def test_a_sub_agents_wait_surfaces_on_the_parent_under_its_budget(runtime, world):
    pay = tool(approval=True, name="pay")(lambda: world.ledger.append(1))
    clerk = agent_with([calls("pay"), "paid"], name="clerk", tools=[pay])
    boss = agent_with([calls("clerk", input="refund A1"), "all done"], tools=[clerk.as_tool()])
    run = await runtime.start(boss, "go", budgets=Budgets(max_steps=3))
    run = await runtime.resume(run.id, {"approved": True})
    assert (run.state, clerk.client.requests[0]["messages"][0]["content"]) == (
        "budget_exceeded",
        "refund A1",
    )
    run = await runtime.resume(run.id, {"extend": {"steps": 1}})
    assert (run.output, last_results(boss)[0]["content"], world.ledger) == ("all done", "paid", [1])
    assert len(await runtime.list()) == 1


def test_run_sync_works_in_a_script_and_beside_a_running_loop(tmp_path):
    agent = agent_with(["<b>hi</b>"])

    async def notebook():
        return agent.run_sync("Hi", store=tmp_path / "runs.db")

    for run in (agent.run_sync("Hi", store="memory://"), asyncio.run(notebook())):
        assert str(run) == f"Run {run.id}: completed\n<b>hi</b>"
        assert "&lt;b&gt;" in run._repr_html_()


async def test_one_client_replaces_every_agents_model(reopen):
    async with reopen(client=ScriptedModel(["swapped"])) as runtime:
        for agent in (Agent("claude-sonnet-5-6", pricing=Pricing(1, 1)), agent_with(["own"])):
            assert (await runtime.start(agent, "hi")).output == "swapped"


async def test_an_outage_can_be_resumed_by_its_wait_id_a_minute_later(runtime, clock):
    down = True

    def answer(_):
        if down:
            raise ModelError("overloaded", retryable=True, billed=False)
        return "done"

    run = await runtime.start(Agent("m", client=ScriptedModel(answer)), "go")
    down = False
    clock.advance(60)
    (wait,) = (await runtime.get(run.id)).waits
    assert (await runtime.resume(run.id, wait=wait.id)).output == "done"


async def test_a_run_resting_on_its_budget_says_so(runtime):
    agent = Agent("m", client=ScriptedModel(["ok"]))

    async def item(ctx, n):
        await ctx.sleep(3600)
        return await ctx.run(agent, "go")

    @flow
    async def main(ctx):
        return await ctx.map(item, range(10), concurrency=2)

    run = await runtime.start(main, budgets=Budgets(max_steps=2))
    runtime.clock.advance(3601)
    run = await runtime.recover(run.id)
    assert ([w.kind for w in run.waits], run.driven) == (["budget"], False)
    assert run.state == "budget_exceeded"


async def test_a_token_budget_is_not_overshot_once_per_lane(runtime):
    async def answer(_):
        await asyncio.sleep(0.01)
        return "ok"

    client = ScriptedModel(answer, usage={"input_tokens": 10, "output_tokens": 990})
    agent = Agent("m", client=client, max_response_tokens=1000)

    @flow
    async def main(ctx):
        return await ctx.map(lambda c, n: c.run(agent, n), range(50), concurrency=50)

    run = await runtime.start(main, budgets=Budgets(max_tokens=2000))
    assert sum(run.usage.values()) <= 3000


def test_budgets_of_another_type_are_refused_at_once():
    with pytest.raises(InvalidValue, match=r"Budgets\(max_steps=20\)"):
        Agent("m", budgets={"max_steps": 1})
