"""Conversations by name: every message is answered once, in order."""

import asyncio

import pytest
from strict_model import blocks, broken_rule
from world import Crash, until

from salvor_core import Agent, InvalidValue, SalvorError, TextDelta, WrongState, tool
from salvor_core.specs import ModelClient
from salvor_core.testing import ScriptedModel, calls


class Desk(ModelClient):
    """Echoes the last text, calls the tool that it names, or starts to answer "slow" and waits."""

    def __init__(self):
        self.requests, self.go_on = [], asyncio.Event()

    async def complete(self, request, on_text):
        assert not (rule := broken_rule(request["messages"])), rule
        self.requests.append(request)
        text = blocks(request["messages"][-1])[-1].get("text", "result")
        if text == "slow":
            on_text("re: sl")
            await self.go_on.wait()
        is_tool = any(offer["name"] == text for offer in request.get("tools", ()))
        return await ScriptedModel(lambda _: calls(text) if is_tool else f"re: {text}").complete(
            request, lambda _: None
        )


@pytest.fixture
def ledger():
    return []


@pytest.fixture
def agent(ledger):
    desk = Desk()

    @tool(approval=True)
    async def refund():
        ledger.append("refund")

    @tool
    async def transfer():
        ledger.append("began")
        await desk.go_on.wait()
        ledger.append("ended")
        return "receipt 7"

    @tool
    async def lost():
        raise Crash

    return Agent("m", name="desk", tools=[refund, transfer, lost], client=desk)


def texts(messages):
    return [block["text"] for each in messages for block in blocks(each) if "text" in block]


async def begin(runtime, agent, text):
    """Send in the background, and return once the model has been asked."""
    asked = len(agent.client.requests)
    task = asyncio.create_task(runtime.send(agent, "c", text))
    await until(lambda: len(agent.client.requests) > asked)
    return task


async def test_a_name_finds_its_conversation_in_any_process(runtime, reopen, agent):
    assert await runtime.conversation("c") == []
    await runtime.send(agent, "c", "one", labels={"who": "ada"})
    await runtime.send(agent, "other", "elsewhere")
    async with reopen(agents=[agent]) as other:
        run = await other.send("desk", "c", "two")
    assert (run.output, run.conversation, run.labels["who"]) == ("re: two", "c", "ada")
    assert texts(await runtime.conversation("c")) == ["one", "re: one", "two", "re: two"]
    assert len(await runtime.list(labels={"conversation": "c"})) == 2


async def test_messages_sent_at_once_from_two_processes_are_each_answered_once(
    runtime, reopen, agent
):
    async with reopen() as other:
        sends = [(runtime, other)[n % 2].send(agent, "c", f"m{n}") for n in range(10)]
        runs = await asyncio.gather(*sends)
    assert [run.output for run in runs] == [f"re: m{n}" for n in range(10)]
    said = texts(await runtime.conversation("c"))
    assert said[1::2] == [f"re: {text}" for text in said[::2]]
    assert (len(set(said)), len(agent.client.requests)) == (20, 10)


async def test_a_message_id_makes_a_double_click_safe(runtime, reopen, agent):
    async with reopen() as other:
        clicks = [each.send(agent, "c", "hi", message_id="1") for each in (runtime, other) * 2]
        runs = await asyncio.gather(*clicks)
    await runtime.send(agent, "c", "later")
    runs.append(await runtime.send(agent, "c", "hi", message_id="1", if_busy="reject"))
    assert ({run.output for run in runs}, len({run.id for run in runs})) == ({"re: hi"}, 1)
    with pytest.raises(SalvorError, match="another message with the id"):
        await runtime.send(agent, "c", "bye", message_id="1")
    assert (await runtime.send(agent, "d", "bye", message_id="1")).output == "re: bye"
    assert len(agent.client.requests) == 3


@pytest.mark.parametrize(
    "labels", [{"tenant": "b", "user": "1"}, {"user": "1"}, {"conversation": "d"}]
)
async def test_labels_that_differ_are_refused_even_for_a_message_that_was_sent(
    runtime, agent, labels
):
    await runtime.send(agent, "c", "hi", labels={"tenant": "a", "user": "1"}, message_id="1")
    with pytest.raises(InvalidValue, match="label"):
        await runtime.send(agent, "c", "hi", labels=labels, message_id="1")


async def test_a_message_waits_for_the_reply_that_is_under_way(runtime, reopen, agent):
    first = await begin(runtime, agent, "slow")
    async with reopen() as other:
        with pytest.raises(WrongState, match="is busy"):
            await other.send(agent, "c", "no", if_busy="reject")
        second = asyncio.create_task(other.send(agent, "c", "next"))
        await until(lambda: has_runs(runtime, 2))
        agent.client.go_on.set()
        assert [(await each).output for each in (first, second)] == ["re: slow", "re: next"]
    assert texts(await runtime.conversation("c")) == ["slow", "re: slow", "next", "re: next"]


async def has_runs(runtime, count):
    return len(await runtime.list()) == count


async def test_a_message_never_answers_a_wait_and_is_answered_after_it(
    runtime, reopen, agent, ledger
):
    first = await runtime.send(agent, "c", "refund")
    queued = [await runtime.send(agent, "c", text) for text in ("yes", "hello?")]
    for run in queued:
        wait = run.waits[0]
        assert (run.state, wait.kind, wait.run_id, ledger) == (
            "suspended",
            "approval",
            first.id,
            [],
        )
    async with reopen(agents=[agent]) as other:
        await other.resume(wait.run_id, {"approved": True}, wait=wait.id)
    outputs = [(await runtime.get(run.id)).output for run in queued]
    assert (outputs, ledger) == (["re: yes", "re: hello?"], ["refund"])


async def test_a_worker_answers_detached_messages_in_order(reopen, agent):
    async with reopen(agents=[agent]) as runtime:
        for text in "abc":
            await runtime.send("desk", "c", text, detach=True)
        await runtime.work(once=True)
        assert texts(await runtime.conversation("c"))[1::2] == ["re: a", "re: b", "re: c"]


async def test_the_next_sender_answers_what_a_dead_process_left(reopen, agent):
    async with reopen() as runtime:
        await runtime.send(agent, "c", "left", detach=True)
    async with reopen() as runtime:
        await runtime.send(agent, "c", "next")
        assert texts(await runtime.conversation("c")) == ["left", "re: left", "next", "re: next"]


async def test_interrupting_keeps_the_text_so_far_and_every_queued_message(runtime, reopen, agent):
    first = await begin(runtime, agent, "slow")
    await runtime.send(agent, "c", "queued", detach=True)
    async with reopen() as other:
        run = await other.send(agent, "c", "stop", if_busy="interrupt")
    assert ((await first).state, run.output) == ("abandoned", "re: stop")
    slow, partial, note, *rest = texts(agent.client.requests[-1]["messages"])
    assert (slow, partial, "stopped" in note, rest) == ("slow", "re: sl", True, ["queued", "stop"])
    shown = [item async for item in runtime.stream_text(first.result().id)]
    assert [(type(item), item.text) for item in shown] == [(TextDelta, "re: sl")]


async def test_stopping_keeps_the_text_so_far(runtime, agent):
    first = await begin(runtime, agent, "slow")
    await runtime.abandon((await runtime.list())[0].id)
    assert (await first).state == "abandoned"
    assert texts(await runtime.conversation("c")) == ["slow", "re: sl"]


async def test_interrupting_withdraws_an_approval(runtime, agent, ledger):
    first = await runtime.send(agent, "c", "refund")
    await runtime.send(agent, "c", "never mind", if_busy="interrupt")
    with pytest.raises(WrongState):
        await runtime.resume(first.id, {"approved": True})
    told = agent.client.requests[-1]["messages"][-1]["content"][0]["content"]
    assert (told, ledger, await runtime.waits()) == ("This call was not run.", [], [])


async def test_interrupting_lets_a_write_finish_and_tells_the_model(runtime, reopen, agent, ledger):
    first = await begin(runtime, agent, "transfer")
    await until(lambda: ledger)
    async with reopen() as other:
        second = asyncio.create_task(other.send(agent, "c", "stop", if_busy="interrupt"))
        await until(lambda: is_abandoned(runtime))
        agent.client.go_on.set()
        assert ((await second).output, (await first).state) == ("re: stop", "abandoned")
    told = agent.client.requests[-1]["messages"][-1]["content"][0]["content"]
    assert (told, ledger) == ("receipt 7", ["began", "ended"])


async def is_abandoned(runtime):
    return (await runtime.list())[0].state == "abandoned"


async def test_interrupting_waits_for_a_write_in_doubt(runtime, agent):
    with pytest.raises(Crash):
        await runtime.send(agent, "c", "lost")
    run = await runtime.send(agent, "c", "well?", if_busy="interrupt")
    assert (run.state, len(agent.client.requests)) == ("suspended", 1)
    await runtime.resolve(run.after, "it went out")
    assert (await runtime.recover(run.id)).output == "re: well?"
    assert agent.client.requests[-1]["messages"][-1]["content"][0]["content"] == "it went out"


async def test_it_follows_a_follow_up_a_replacing_fork_and_a_move(runtime, agent, tmp_path):
    from salvor_core import Runtime

    first = await runtime.send(agent, "c", "one")
    await runtime.start(agent, "two", after=first.id)
    parked = await runtime.send(agent, "c", "refund")
    fork = await runtime.fork(parked.id, 2, replace=True)
    assert (await runtime.send(agent, "c", "three", if_busy="interrupt")).after == fork.id
    await runtime.export_runs(tmp_path / "runs", move=True)
    async with Runtime.open("memory://") as other:
        await other.import_runs(tmp_path / "runs")
        await other.send(agent, "c", "four")
        assert texts(await other.conversation("c"))[:3] == ["one", "re: one", "two"]


async def test_a_name_is_free_again_once_its_runs_are_deleted(runtime, agent):
    for text in ("one", "two"):
        await runtime.send(agent, "c", text, labels={"who": "ada"})
    await runtime.prune(older_than=0, labels={"conversation": "c"})
    await runtime.send(agent, "c", "anew", labels={"who": "bo"})
    assert texts(await runtime.conversation("c")) == ["anew", "re: anew"]


@pytest.mark.parametrize(
    "bad", [{"conversation": ""}, {"conversation": 4}, {"message": " "}, {"if_busy": "wait"}]
)
async def test_bad_arguments_make_no_run(runtime, agent, bad):
    with pytest.raises(InvalidValue):
        await runtime.send(agent, **{"conversation": "c", "message": "hi", **bad})
    assert await runtime.list() == []


async def test_only_the_first_message_brings_a_history(runtime, agent):
    earlier = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    for _ in range(2):
        await runtime.send(agent, "c", "hi", messages=earlier, message_id="1")
    with pytest.raises(WrongState, match="has begun already"):
        await runtime.send(agent, "c", "again", messages=earlier)
    assert texts(await runtime.conversation("c")) == ["a", "b", "hi", "re: hi"]


async def test_a_stop_just_as_a_structured_answer_arrives_leaves_no_call_unanswered(runtime):
    async def answer(request):
        assert not broken_rule(request["messages"])
        if not request["messages"][1:]:  # As `abandon` does from another process.
            await runtime.store.post((await runtime.list())[0].id, b'{"verb":"abandon","at":0}')
        return calls("salvor_answer", ok=True)

    agent = Agent("m", output_schema={"type": "object"}, client=ScriptedModel(answer))
    assert (await runtime.send(agent, "c", "one")).state == "abandoned"
    assert (await runtime.send(agent, "c", "two")).output == {"ok": True}


async def test_a_call_that_awaits_approval_is_shown_as_unfinished(runtime, agent):
    await runtime.send(agent, "c", "refund")
    [result] = (await runtime.conversation("c"))[-1]["content"]
    assert result["content"] == "This call has not finished yet."
