"""Whatever a model or its provider does, a verb leads on."""

import asyncio
import json
import zlib

import pytest
from world import kinds

from salvor_core import (
    Agent,
    AgentStopped,
    AnswerRejected,
    Budgets,
    ConfigError,
    InvalidValue,
    ModelError,
    Pricing,
    TextDelta,
    document,
    flow,
    image,
    tool,
)
from salvor_core.specs import ModelLimits
from salvor_core.testing import ScriptedModel, calls

OUTPUT_ONLY = Pricing(0, 100)  # A cent for a hundred tokens.
PICTURE = image(b"\x89PNG\r\n\x1a\n" + b"0" * 50, "image/png")


def needing(tokens, answer="done"):
    def reply(request):
        used = {"output_tokens": min(tokens, request["max_tokens"])}
        if request["max_tokens"] < tokens:
            return {
                "content": ["hal", calls("pay", n=9)],
                "stop_reason": "max_tokens",
                "usage": used,
            }
        return {"content": answer, "usage": used}

    return reply


def limits_sent(model):
    return [request["max_tokens"] for request in model.requests]


def refusing(when, **fields):
    def reply(request):
        if when(request):
            raise ModelError("no", billed=False, **fields)
        return f"{request['model']} {request.get('system')}"

    model = ScriptedModel(reply)
    model.max_retries = 0
    return model


# The reply limit


@pytest.mark.parametrize(
    ("limits", "sent"), [(ModelLimits(), 32_000), (ModelLimits(200_000, 8192), 8192)]
)
async def test_the_default_limit_is_32000_or_the_models_own(runtime, limits, sent):
    model = ScriptedModel(["hi"])
    model.limits = lambda _: asyncio.sleep(0, limits)
    await runtime.start(Agent("m", client=model), "go")
    assert limits_sent(model) == [sent]


@pytest.mark.parametrize(("stated", "sent"), [(9000, [9000]), (None, [16_000, 8000])])
async def test_a_limit_that_the_provider_refuses_is_lowered_for_the_run(
    runtime, world, stated, sent
):
    def reply(request):
        if request["max_tokens"] > 9000:
            raise ModelError("too many", billed=False, kind="reply_limit", limit=stated)
        return "done" if request["messages"][1:] else calls("look", n=1)

    agent = Agent("m", tools=[world.look], client=ScriptedModel(reply))
    assert (await runtime.start(agent, "go")).output == "done"
    assert limits_sent(agent.client) == [32_000, *sent, sent[-1]]


async def test_a_cost_limit_lowers_the_default_and_no_limit_that_was_set(runtime):
    model, budgets = ScriptedModel(needing(100)), Budgets(max_cost_usd=0.1)
    run = await runtime.start(Agent("m", pricing=OUTPUT_ONLY, client=model), "go", budgets=budgets)
    assert (run.output, limits_sent(model)) == ("done", [1000])
    agent = Agent("m", pricing=OUTPUT_ONLY, client=model, max_response_tokens=2000)
    assert (await runtime.start(agent, "go", budgets=budgets)).state == "budget_exceeded"


async def test_a_reply_that_money_cut_off_waits_for_more_money(runtime, world):
    agent = Agent("m", tools=[world.pay], pricing=OUTPUT_ONLY, client=ScriptedModel(needing(1500)))
    run = await runtime.start(agent, "go", budgets=Budgets(max_cost_usd=0.1))
    assert (run.state, run.cost_usd, world.ledger) == ("budget_exceeded", 0.1, [])
    run = await runtime.resume(run.id, {"extend": {"cost_usd": 0.25}})
    assert (run.output, limits_sent(agent.client)[0]) == ("done", 1000)
    assert [item.text async for item in runtime.stream_text(run.id)] == ["done"]


async def test_lanes_wait_for_each_others_reservations_before_a_reply_shrinks(runtime):
    async def slowly(request):
        await asyncio.sleep(0.01)
        return needing(10)(request)

    agent = Agent("m", pricing=OUTPUT_ONLY, client=ScriptedModel(slowly))

    @flow
    async def many(ctx, _):
        return await ctx.map(lambda lane, n: lane.run(agent, n), range(6))

    run = await runtime.start(many, budgets=Budgets(max_cost_usd=5))
    assert (run.output, limits_sent(agent.client)) == (["done"] * 6, [32_000] * 6)


async def test_a_cut_off_reply_parks_on_a_wait_that_takes_a_higher_limit(runtime, reopen, world):
    model = ScriptedModel([calls("pay", n=1), needing(500)])
    agent = Agent("m", name="a", tools=[world.pay], max_response_tokens=100, client=model)
    run = await runtime.start(agent, "go")
    assert (run.state, world.ledger) == ("suspended", [1])
    assert '{"max_response_tokens": 200}' in run.error
    async with reopen(agents=[agent]) as other:
        assert (await other.recover(run.id)).event_count == run.event_count
        with pytest.raises(AnswerRejected):
            await other.resume(run.id, {"max_response_tokens": 100})
        run = await other.resume(run.id, {"max_response_tokens": 200})
        run = await other.resume(run.id, {"max_response_tokens": 600}, wait=run.waits[0].id)
    assert (run.output, world.ledger, limits_sent(model)) == ("done", [1], [100, 100, 200, 600])


async def test_a_plain_resume_doubles_a_limit_that_nobody_chose(runtime):
    agent = Agent("m", client=ScriptedModel(needing(100_000)))
    run = await runtime.start(agent, "go")
    for _ in range(2):
        run = await runtime.resume(run.id)
    assert (run.output, limits_sent(agent.client)) == ("done", [32_000, 64_000, 128_000])


async def test_a_sub_agent_that_is_cut_off_parks_and_a_flow_may_catch_it(runtime):
    helper = Agent("m", name="h", max_response_tokens=10, client=ScriptedModel(needing(20, "sub")))
    agent = Agent(
        "m",
        name="a",
        tools=[helper.as_tool()],
        client=ScriptedModel([calls("h", input="x"), "top"]),
    )
    run = await runtime.start(agent, "go")
    assert (await runtime.resume(run.id, {"max_response_tokens": 20})).output == "top"
    said = [(i.agent, i.text) async for i in runtime.stream_text(run.id, sub_agents=True)]
    assert said == [("h", "hal"), ("h", "sub"), ("a", "top")]

    @flow
    async def careful(ctx, _):
        try:
            return await ctx.run(helper, "x")
        except AgentStopped as stopped:
            return stopped.failure.kind

    assert (await runtime.start(careful)).output == "cut_off"


# Slips


async def test_an_empty_reply_is_asked_for_again_and_three_park(runtime):
    agent = Agent("m", client=ScriptedModel([" \n", [], "", "", "at last"]))
    run = await runtime.start(agent, "go")
    assert (run.state, run.steps) == ("suspended", 3) and "empty" in run.error
    assert (await runtime.resume(run.id)).output == "at last"


# What `resume` takes up


async def test_resume_takes_up_model_prices_settings_and_limit_and_nothing_else(runtime, reopen):
    model = refusing(lambda request: request["model"] == "old", kind="retired")
    run = await runtime.start(Agent("old", "v1", name="a", client=model), "go")
    today = {"pricing": Pricing(1e6, 0), "settings": {"top_k": 1}, "max_response_tokens": 77}
    async with reopen(agents=[Agent("new", "v2", name="a", client=model, **today)]) as other:
        run = await other.resume(run.id)
    assert (run.output, run.cost_usd) == ("new v1", 10)
    assert (model.requests[-1]["settings"], model.requests[-1]["max_tokens"]) == ({"top_k": 1}, 77)
    assert "ModelChanged" in await kinds(runtime, run)
    async with reopen() as other:  # With no code at all.
        assert await other.request(run.id, run.event_count - 3) == model.requests[-1]


async def test_a_sub_agent_takes_up_its_own_successor(runtime, reopen):
    model = refusing(lambda request: "settings" in request)
    script = ScriptedModel([calls("h", input="x"), "top"])

    def boss(**options):
        helper = Agent("m", name="h", client=model, **options)
        return Agent("m", name="a", tools=[helper.as_tool()], client=script)

    run = await runtime.start(boss(settings={"temperature": 0}), "go")
    async with reopen(agents=[boss()]) as other:
        assert (await other.resume(run.id)).output == "top"


async def test_nothing_is_taken_up_from_one_of_two_namesakes_or_in_an_outage(runtime, reopen):
    model = refusing(lambda request: "settings" in request)
    run = await runtime.start(Agent("m", name="a", settings={"x": 1}, client=model), "go")
    twins = [Agent("m", name="a", client=model), Agent("n", name="a", client=model)]
    async with reopen(agents=twins) as other:
        assert (await other.resume(run.id)).state == "suspended"
    model = refusing(lambda request: request["model"] == "m", retryable=True)
    run = await runtime.start(Agent("m", name="b", client=model), "go")
    async with reopen(agents=[Agent("n", name="b", client=model)]) as other:
        assert (await other.resume(run.id)).state == "suspended"


async def test_a_model_with_no_price_is_not_taken_up_under_a_cost_limit(runtime, reopen):
    model = refusing(lambda request: request["model"] == "old")
    agent = Agent("old", name="a", pricing=Pricing(1, 1), client=model)
    run = await runtime.start(agent, "go", budgets=Budgets(max_cost_usd=1))
    async with reopen(agents=[Agent("new", name="a", client=model)]) as other:
        with pytest.raises(ConfigError, match="needs a price"):
            await other.resume(run.id)
    async with reopen(
        agents=[Agent("new", name="a", pricing=Pricing(1, 1), client=model)]
    ) as other:
        assert (await other.resume(run.id)).output == "new None"


@pytest.mark.parametrize("way", ["resume", "follow-up", "asked"])
async def test_a_refused_attachment_is_left_out(runtime, way):
    @tool(effect="read")
    def shot() -> dict:
        return PICTURE

    def reply(request):
        if PICTURE["source"]["data"] in json.dumps(request):
            raise ModelError("bad", billed=False, kind=None if way == "asked" else "attachment")
        return json.dumps(request["messages"][-1]) if request["messages"][1:] else calls("shot")

    agent = Agent("m", tools=[shot], client=ScriptedModel(reply))
    run = await runtime.start(agent, "go")
    assert run.state == "suspended"
    if way == "follow-up":
        await runtime.abandon(run.id)
        run = await runtime.start(agent, "never mind", after=run.id)
    else:
        run = await runtime.resume(run.id)
    if way == "asked":  # As with a wrong key, nothing says that the attachment is to blame.
        run = await runtime.resume(run.id, {"attachments": False})
    assert "image is left out: the provider refused it" in run.output


# Fallback


@pytest.mark.parametrize("fields", [{"retryable": True}, {"kind": "retired"}])
async def test_a_fallback_answers_in_an_outage_at_its_own_prices(runtime, reopen, fields):
    first = refusing(lambda _: True, **fields)
    spare = Agent("spare", pricing=OUTPUT_ONLY, client=ScriptedModel(["ok"]))
    agent = Agent(
        "m", name="a", pricing=Pricing(0, 1), settings={"x": 1}, client=first, fallback=spare
    )
    run = await runtime.start(agent, "go", budgets=Budgets(max_cost_usd=0.1))
    assert (run.output, run.cost_usd, limits_sent(spare.client)) == ("ok", 0.0005, [1000])
    assert "settings" not in spare.client.requests[0]
    said = [i async for i in runtime.stream_text(run.id) if isinstance(i, TextDelta)]
    assert [(item.agent, item.text) for item in said] == [("a", "ok")]
    async with reopen() as other:
        assert len(await other.messages(run.id)) == 2


@pytest.mark.parametrize(
    "fields", [{}, {"kind": "attachment"}, {"kind": "slip", "retryable": True}]
)
async def test_a_fallback_is_never_used_for_a_refusal(runtime, fields):
    model = refusing(lambda request: request["model"] == "m", **fields)
    run = await runtime.start(Agent("m", client=model, fallback="spare"), "go")
    assert (run.state, len(model.requests)) == ("suspended", 1)
    model = ScriptedModel([{"content": "no", "stop_reason": "refusal"}])
    assert (await runtime.start(Agent("m", client=model, fallback="spare"), "go")).state == "failed"


async def test_if_both_are_down_a_worker_comes_back_to_the_first(runtime, clock):
    down = {"m", "spare"}
    model = refusing(lambda request: request["model"] in down, retryable=True)
    run = await runtime.start(Agent("m", client=model, fallback="spare"), "go")
    assert "`m`" in run.error and "`spare`" in run.error
    down.clear()
    clock.advance(60)
    await runtime.work(once=True)
    assert (await runtime.get(run.id)).output == "m None"


async def test_a_fallback_that_could_not_be_called_is_refused_at_the_start(runtime):
    spare = Agent("nowhere")
    with pytest.raises(ConfigError, match="nowhere"):
        await runtime.start(Agent("m", client=ScriptedModel(["hi"]), fallback=spare), "go")


async def test_an_outage_that_lasts_can_be_left_for_another_model(runtime, reopen):
    model = refusing(lambda request: request["model"] == "m", retryable=True)
    run = await runtime.start(Agent("m", name="a", client=model), "go")
    async with reopen(agents=[Agent("n", name="a", client=model)]) as other:
        assert '{"take_up": true}' in (await other.resume(run.id)).error
        assert (await other.resume(run.id, {"take_up": True})).output == "n None"


async def test_a_higher_limit_overrules_a_guess_at_the_models_own(runtime):
    def reply(request):
        if request["max_tokens"] > 12_000:
            raise ModelError("too many", billed=False, kind="reply_limit")
        return needing(10_000)(request)

    run = await runtime.start(Agent("m", client=ScriptedModel(reply)), "go")
    assert (await runtime.resume(run.id, {"max_response_tokens": 10_000})).output == "done"


# What else a model must not be left to get wrong


async def test_the_parent_of_a_sub_agent_that_refuses_is_told_of_its_writes(runtime, world):
    script = ScriptedModel([calls("pay", n=7), {"content": "no", "stop_reason": "refusal"}])
    helper = Agent("m", name="h", tools=[world.pay], client=script)
    agent = Agent(
        "m", tools=[helper.as_tool()], client=ScriptedModel([calls("h", input="x"), "ok"])
    )
    await runtime.start(agent, "go")
    told = agent.client.requests[-1]["messages"][-1]["content"][0]["content"]
    assert "refusal" in told and '`pay` with {"n":7} gave: {"paid":7}' in told


async def test_a_tool_may_gain_a_key_while_its_run_is_open(runtime, world):
    def desk(**options):
        pay = tool(world.pay.__wrapped__, **options)
        turns = [calls("pay", n=n) for n in (1, 2, 2)]
        script = ScriptedModel([*turns, "done"])
        return Agent("m", name="a", tools=[pay], client=script)

    run = await runtime.start(desk(), "go", budgets=Budgets(max_steps=1))
    await runtime.lend(run.id, desk(idempotency_key="n"))
    run = await runtime.resume(run.id, {"extend": {"steps": 9}})
    assert (run.output, world.ledger) == ("done", [1, 2])


async def test_a_key_that_names_no_argument_is_refused_before_the_run(runtime, world):
    pay = tool(world.pay.__wrapped__, idempotency_key="number")
    with pytest.raises(InvalidValue, match="`number` names none of the arguments: n"):
        await runtime.start(Agent("m", tools=[pay], client=ScriptedModel(["hi"])), "go")


@pytest.mark.parametrize("packed", [False, True])
async def test_a_small_pdf_of_many_pages_reserves_for_each(runtime, packed):
    pages = b"<</Type /Pages>>" + b"<</Type /Page>>" * 60
    if packed:
        pages = b"<</Type/ObjStm/N 61>>\nstream\r\n" + zlib.compress(pages) + b"\nendstream"
    agent = Agent("m", pricing=Pricing(1, 0), client=ScriptedModel(["read"]))
    task = ["Read it.", document(b"%PDF-1.5\n" + pages)]
    states = [
        (await runtime.start(agent, task, budgets=Budgets(max_cost_usd=cap))).state
        for cap in (0.59, 0.61)
    ]
    assert states == ["budget_exceeded", "completed"]
