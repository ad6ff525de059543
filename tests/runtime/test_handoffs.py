"""Handoffs, instructions and a history from elsewhere."""

import pytest
from pydantic import BaseModel
from strict_model import broken_rule

from salvor_core import Agent, Budgets, InvalidValue, Runtime, SalvorError, flow, tool
from salvor_core.testing import ScriptedModel, calls


def desk(request):
    """An agent that obeys the last thing that the user said, unless it has just done so."""
    said = request["messages"][-1]["content"]
    if isinstance(said, str) and said.startswith("to "):
        return calls(f"transfer_to_{said[3:]}")
    return calls("pay", n=1) if said == "pay" else f"{request['system']} here"


def team(pay=None, model=None, version="", **options):
    model = model or ScriptedModel(desk)
    tools = [pay] if pay else []
    billing = Agent(
        "m", f"billing{version}", name="billing", tools=tools, handoffs=["triage"], client=model
    )
    return Agent("m", "triage", name="triage", handoffs=[billing], client=model, **options)


async def test_a_handoff_lasts_for_later_messages_and_a_name_leads_back(reopen, world):
    answers = []
    for text in ("hi", "to billing", "pay", "to triage", "hi"):
        async with reopen() as runtime:
            run = await runtime.send(team(world.pay), "c", text)
            speakers = {item.agent async for item in runtime.stream_text(run.id)}
        answers.append((run.output.split()[0], *speakers))
    assert answers == [
        (name, name) for name in ("triage", "billing", "billing", "triage", "triage")
    ]
    assert world.ledger == [1]


async def test_the_agent_that_took_over_keeps_its_prompt_and_approvals_over_a_deploy(reopen):
    ledger = []

    def pay(n: int):
        ledger.append(n)

    async with reopen(agents=[team(tool(pay, approval=True))]) as runtime:
        await runtime.send("triage", "c", "to billing")
        run = await runtime.send("triage", "c", "pay")
    assert (run.waits[0].kind, ledger) == ("approval", [])
    async with reopen(agents=[team(tool(pay), version="2")]) as runtime:
        assert await runtime.check() == []
        run = await runtime.resume(run.id, {"approved": True})
        assert (run.output, ledger) == ("billing here", [1])
        assert (await runtime.send("triage", "c", "hi")).output == "billing2 here"
    alone = Agent("m", "alone", name="triage", client=ScriptedModel(desk))
    async with reopen(agents=[alone]) as runtime:
        assert (await runtime.send("triage", "c", "hi")).output == "alone here"


async def test_a_circle_of_handoffs_spends_the_first_agents_budget(runtime):
    def pass_on(request):
        return calls("transfer_to_" + ("billing" if request["system"] == "triage" else "triage"))

    agent = team(model=ScriptedModel(pass_on), budgets=Budgets(max_steps=5))
    run = await runtime.start(agent, "go")
    assert (run.state, run.steps) == ("budget_exceeded", 5)


async def test_the_other_calls_of_the_turn_run_and_only_one_handoff(runtime, world):
    turn = calls("transfer_to_b") + calls("pay", n=1) + calls("transfer_to_c")
    model = ScriptedModel([turn, lambda request: request["system"]])
    others = [Agent("m", name, name=name, client=model) for name in "bc"]
    run = await runtime.start(Agent("m", tools=[world.pay], handoffs=others, client=model), "go")
    assert (run.output, world.ledger) == ("b", [1])
    results = model.requests[-1]["messages"][-1]["content"]
    assert [bool(result.get("is_error")) for result in results] == [False, False, True]


async def test_the_answer_has_the_first_agents_type_also_inside_a_flow(runtime):
    class Verdict(BaseModel):
        ok: bool

    model = ScriptedModel([calls("transfer_to_billing"), calls("salvor_answer", ok=True)])
    agent = team(model=model, output_type=Verdict)

    @flow
    async def judge(ctx, _):
        return (await ctx.run(agent, "go")).ok

    assert (await runtime.start(judge)).output is True


async def test_a_name_is_looked_up_and_a_typo_is_refused_before_the_run(reopen):
    model = ScriptedModel(desk)
    async with reopen(agents=[Agent("m", "billing", name="billing", client=model)]) as runtime:
        run = await runtime.start(Agent("m", handoffs=["billing"], client=model), "to billing")
        assert run.output == "billing here"
        with pytest.raises(SalvorError, match="biling"):
            await runtime.start(Agent("m", handoffs=["biling"], client=model), "hi")
        assert len(await runtime.list()) == 1
    with pytest.raises(InvalidValue, match="has a name"):
        Agent("m", handoffs=[Agent("m")])


async def test_instructions_follow_the_prompt_and_are_read_once_for_a_run(reopen):
    asked = []

    async def for_customer(call):
        asked.append(call.run_id)
        return f"{call.labels['who']} has plan {call.deps}."

    @tool(approval=True)
    def pay(n: int): ...

    agent = Agent(
        "m", "Help.", name="a", tools=[pay], instructions=for_customer, client=ScriptedModel(desk)
    )
    async with reopen(agents=[agent], deps="gold") as runtime:
        run = await runtime.send("a", "c", "pay", labels={"who": "Ada"})
    async with reopen(agents=[agent], deps="free") as runtime:
        run = await runtime.resume(run.id, {"approved": True})
        assert (run.output, asked) == ("Help.\n\nAda has plan gold. here", [run.id])
        assert "plan free" in (await runtime.send("a", "c", "hi")).output


async def test_a_run_does_not_go_on_without_its_instructions(reopen):
    model = ScriptedModel(["hi"])
    async with reopen(
        agents=[Agent("m", name="a", instructions=lambda _: "x")], client=model
    ) as first:
        run = await first.start("a", "go", detach=True)
    async with reopen(client=model) as other:
        with pytest.raises(SalvorError, match="instructions function"):
            await other.recover(run.id)


@pytest.mark.parametrize("instructions", ["Be kind.", lambda: "Be kind."])
def test_instructions_of_another_shape_are_refused(instructions):
    with pytest.raises(InvalidValue, match="takes a ToolCall"):
        Agent("m", instructions=instructions)


def test_only_handoffs_change_the_hash():
    same = Agent("m", instructions=lambda _: "", fallback="n", history=None)
    assert same.hash == Agent("m").hash != Agent("m", handoffs=["b"]).hash


async def test_a_history_from_elsewhere_is_read_in_either_shape(runtime, reopen):
    call = {"id": "t", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    chat = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "t", "content": "2"},
        {"role": "assistant", "content": "Two."},
    ]
    agent = Agent("m", client=ScriptedModel(lambda _: "ok"))
    run = await runtime.start(agent, "Go on.", messages=chat, run_id="r")
    sent = agent.client.requests[0]["messages"]
    assert [message["content"] for message in sent] == [
        "Hi",
        [{"type": "tool_use", "id": "t", "name": "f", "input": {"a": 1}}],
        [{"type": "tool_result", "tool_use_id": "t", "content": "2"}],
        [{"type": "text", "text": "Two."}],
        "Go on.",
    ]
    await runtime.start(agent, "Go on.", messages=sent[:-1])
    assert agent.client.requests[1]["messages"] == sent
    async with reopen() as other:
        assert (await other.messages((await other.start(agent, "More", after=run.id)).id))[
            :5
        ] == sent
    with pytest.raises(SalvorError, match="other messages"):
        await runtime.start(agent, "Go on.", messages=chat[:1], run_id="r")


@pytest.mark.parametrize(
    ("messages", "says"),
    [
        ("Hi", "are a list"),
        (["Hi"], "message 0 needs a `role`"),
        ([{"role": "system", "content": "x"}], "system prompt"),
        ([{"role": "user", "text": "x"}], "needs `content`"),
        ([{"role": "user", "content": [{"type": "text"}]}], "cannot be read"),
        ([{"role": "tool", "tool_call_id": "t", "content": "x"}], 'no call for "t"'),
        ([{"role": "assistant", "content": [calls("f")[0] | {"id": "t"}]}], 'no result for "t"'),
    ],
)
async def test_a_history_that_a_provider_would_refuse_makes_no_run(runtime, messages, says):
    with pytest.raises(InvalidValue, match=says):
        await runtime.start(Agent("m", client=ScriptedModel(["hi"])), "go", messages=messages)
    assert await runtime.list() == []


async def test_an_agent_that_is_handed_to_again_has_no_fresh_budget(runtime):
    model = ScriptedModel(lambda r: calls(r["tools"][0]["name"]))
    second = Agent("m", name="b", handoffs=["a"], budgets=Budgets(max_steps=2), client=model)
    run = await runtime.start(Agent("m", name="a", handoffs=[second], client=model), "go")
    assert (run.state, run.steps) == ("budget_exceeded", 5)


async def test_an_export_takes_the_agent_that_took_over_along(runtime, tmp_path):
    await runtime.send(team(), "c", "to billing")
    await runtime.export_runs(tmp_path / "runs", labels={"conversation": "c"})
    async with Runtime.open("memory://") as other:
        await other.import_runs(tmp_path / "runs")
        assert (await other.send(team(), "c", "hi")).output == "billing here"


async def test_check_finds_a_run_whose_speaker_a_deploy_has_removed(runtime, reopen):
    @tool(approval=True)
    def pay(n: int): ...

    async with reopen(agents=[team(pay)]) as first:
        await first.send("triage", "c", "to billing")
        run = await first.send("triage", "c", "pay")
    async with reopen(agents=[Agent("m", name="triage", client=ScriptedModel(desk))]) as other:
        [problem] = await other.check()
    assert (problem.run_id, "billing" in problem.message) == (run.id, True)


async def test_a_greeting_and_call_ids_that_repeat_are_put_right(runtime):
    call = {"id": "call_0", "function": {"name": "f", "arguments": ""}}
    turn = [
        {"role": "assistant", "content": "Hello", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_0", "content": "ok"},
    ]
    agent = Agent("m", client=ScriptedModel(lambda _: "ok"))
    await runtime.start(agent, "Go on.", messages=turn * 3)
    sent = agent.client.requests[0]["messages"]
    assert broken_rule(sent) is None
    assert len({message["content"][-1]["id"] for message in sent[1::2]}) == 3
