import asyncio

import pytest
from world import Crash

from salvor_core import Agent, AttemptRestarted, Event, ModelError, TextDelta, WrongState, tool
from salvor_core.testing import ScriptedModel, calls

THOUGHT = {"type": "thinking", "thinking": "hm", "signature": "s"}


def echo(request):
    return [THOUGHT, f"reply {len(request['messages'])}"]


async def test_a_chat_stores_each_message_once_and_is_rebuilt_elsewhere(runtime, reopen):
    agent, run = Agent("m", client=ScriptedModel(echo)), None
    for n in range(30):
        run = await runtime.start(agent, f"message {n}", after=run and run.id)
    history = ""
    for listed in await runtime.list():
        history += "".join(event.to_json() for event in await runtime.history(listed.id))
    assert (run.output, history.count('"message 3"')) == ("reply 59", 1)
    async with reopen() as other:  # It has none of the code.
        assert await other.messages(run.id) == await runtime.messages(run.id)
        assert len(await other.messages(run.id)) == 60
        assert (await other.start(agent, "more", after=run.id)).output == "reply 61"


async def test_two_follow_ups_to_one_run_do_not_both_proceed(runtime, reopen):
    agent = Agent("m", client=ScriptedModel(echo))
    first = await runtime.start(agent, "hi", labels={"user": "1"})
    async with reopen() as other:
        starts = [each.start(agent, "next", after=first.id) for each in (runtime, other)]
        outcomes = await asyncio.gather(*starts, return_exceptions=True)
    assert sorted(type(outcome).__name__ for outcome in outcomes) == ["Run", "WrongState"]
    assert (len(agent.client.requests), len(await runtime.list(labels={"user": "1"}))) == (2, 2)


async def test_signed_reasoning_is_dropped_only_when_the_prompt_has_changed(runtime, reopen):
    model, run = ScriptedModel(echo), None
    for prompt in ("old", "old", "new", "new"):
        run = await runtime.start(Agent("m", prompt, client=model), "hi", after=run and run.id)
    kept = [[THOUGHT in m["content"] for m in r["messages"][1::2]] for r in model.requests]
    assert kept == [[], [True], [False, False], [False, False, True]]
    async with reopen() as other:
        assert (await other.messages(run.id))[:-1] == model.requests[-1]["messages"]


async def test_after_a_stop_in_mid_turn_each_call_has_one_truthful_result(runtime, world):
    @tool
    async def lost():
        raise Crash

    turn = calls("pay", n=1) + calls("lost") + calls("pay", n=3)
    agent = Agent("m", tools=[world.pay, lost], client=ScriptedModel([turn, "sorry"]))
    with pytest.raises(Crash):
        await runtime.start(agent, "go", run_id="r")
    with pytest.raises(WrongState, match="abandon it"):
        await runtime.start(agent, "what happened?", after="r")
    await runtime.abandon("r")
    run = await runtime.start(agent, "what happened?", after="r")
    assert (run.waits[0].kind, len(agent.client.requests)) == ("claim", 1)
    await runtime.resolve("r", output="it went out")
    await runtime.work(once=True)
    _, asked, told = agent.client.requests[-1]["messages"]
    *results, text = told["content"]
    assert [r["tool_use_id"] for r in results] == [call["id"] for call in asked["content"]]
    assert results[0]["content"] == '{"paid":1}'
    assert results[1]["content"] == "it went out" and "not run" in results[2]["content"]
    assert (text["text"], world.ledger) == ("what happened?", [1])
    assert (await runtime.recover(run.id)).output == "sorry"


async def test_images_pass_as_blocks_in_input_and_in_results(runtime):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
    shot = tool(effect="read", name="shot")(
        lambda: {"content": [{"type": "image", "mimeType": "image/png", "data": "AA"}]}
    )
    agent = Agent("m", tools=[shot], client=ScriptedModel([calls("shot"), "a cat"]))
    asked, _, result, _ = await runtime.messages((await runtime.start(agent, ["What?", image])).id)
    assert asked["content"] == [{"type": "text", "text": "What?"}, image]
    assert result["content"][0]["content"] == [image]


class Stuttering(ScriptedModel):
    cut = False

    async def complete(self, request, on_text):
        if not self.cut:
            self.cut = True
            on_text("wro")
            raise ModelError("cut", retryable=True)
        return await super().complete(request, on_text)


async def test_a_stream_interleaves_text_and_marks_a_restart(runtime, reopen):
    agent = Agent("m", client=Stuttering(["right answer"]))
    run = await runtime.start(agent, "hi", detach=True)

    async def collect(source, **options):
        return [item async for item in source.stream(run.id, **options)]

    async with reopen() as other:
        here, elsewhere = asyncio.create_task(collect(runtime)), asyncio.create_task(collect(other))
        await asyncio.sleep(0.01)
        await runtime.work(once=True)
        here, elsewhere = await here, await elsewhere
    shown = [getattr(item, "kind", None) or getattr(item, "text", "restart") for item in here]
    assert shown[2:] == [
        *("ModelCallRequested", "wro", "restart", "ModelCallFailed", "ModelCallRequested"),
        *("righ", "t an", "swer", "ModelCallCompleted", "RunCompleted"),
    ]
    assert {type(item) for item in here} == {Event, TextDelta, AttemptRestarted}
    history = await runtime.history(run.id)
    assert [item for item in elsewhere if isinstance(item, Event)] == history
    assert "".join(item.text for item in elsewhere if isinstance(item, TextDelta)).endswith(
        "answer"
    )
    assert await collect(runtime, from_seq=5) == history[5:]


async def test_a_slow_reader_holds_nothing_up_and_loses_no_text(runtime):
    class Chatty(ScriptedModel):
        async def complete(self, request, on_text):
            for _ in range(50_000):
                on_text("x")
            return await super().complete(request, lambda _: None)

    run = await runtime.start(Agent("m", client=Chatty(["x" * 50_000])), "hi", detach=True)
    stream = runtime.stream(run.id)
    await anext(stream)
    await runtime.work(once=True)
    deltas = [item.text async for item in stream if isinstance(item, TextDelta)]
    assert len("".join(deltas)) == 50_000 and len(deltas) <= 10_001
