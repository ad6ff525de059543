import tracemalloc
from datetime import UTC, datetime, timedelta

import anyio
import pytest

from salvor_core.log import format_time
from salvor_core.specs import ModelError
from salvor_core.testing import ManualClock, ScriptedModel, calls
from salvor_core.values import InvalidValue


def request(*roles):
    return {"model": "m", "messages": [{"role": role, "content": "…"} for role in roles]}


async def ask(model, turn=0, on_text=lambda text: None):
    return await model.complete(request("user", *["assistant", "user"] * turn), on_text)


async def test_the_turn_depends_on_the_request_alone():
    model = ScriptedModel(["zero", "one", "two"])
    assert [(await ask(model, n))["content"][0]["text"] for n in (1, 0, 1)] == [
        "one",
        "zero",
        "one",
    ]
    paused_twice = await model.complete(request("user", "assistant", "assistant"), len)
    assert paused_twice == await ask(ScriptedModel(["zero", "one", "two"]), 2)


async def test_text_is_streamed_in_pieces():
    pieces = []
    response = await ask(ScriptedModel(["Hello there"]), on_text=pieces.append)
    assert len(pieces) > 1 and "".join(pieces) == "Hello there"
    assert (response["stop_reason"], response["model"]) == ("end_turn", "m")


@pytest.mark.parametrize(
    "turn",
    [calls("find", name="A") + calls("double", 4), [calls("find", name="A"), calls("double", 4)]],
)
async def test_a_turn_may_make_several_calls(turn):
    model = ScriptedModel([turn, turn])
    assert (await ask(model))["stop_reason"] == "tool_use"
    assert (await ask(model, 1))["content"] == [
        {"type": "tool_use", "id": "toolu_1_0", "name": "find", "input": {"name": "A"}},
        {"type": "tool_use", "id": "toolu_1_1", "name": "double", "input": 4},
    ]


async def test_a_partial_response_is_completed():
    turn = {"content": "cut", "stop_reason": "max_tokens", "usage": {"output_tokens": 9}}
    response = await ask(ScriptedModel([turn], usage={"input_tokens": 7}))
    assert response["content"] == [{"type": "text", "text": "cut"}]
    assert response["stop_reason"] == "max_tokens"
    assert response["usage"] == {"input_tokens": 7, "output_tokens": 9}


async def test_functions_of_the_request_may_answer():
    async def echo(request):
        return request["model"]

    for turns in (echo, [echo], lambda request: request["model"]):
        assert (await ask(ScriptedModel(turns)))["content"][0]["text"] == "m"


async def test_an_exception_in_the_script_is_raised():
    for turn in (TimeoutError, TimeoutError("slow"), lambda request: TimeoutError()):
        with pytest.raises(TimeoutError):
            await ask(ScriptedModel([turn]))


async def test_a_script_that_runs_out_is_a_final_unbilled_error():
    with pytest.raises(ModelError, match=r"has 1 turn.*turn 2") as caught:
        await ask(ScriptedModel(["only"]), 1)
    assert (caught.value.retryable, caught.value.billed) == (False, False)


@pytest.mark.parametrize("turns", ["text", [None], [{"answer": 4}]])
async def test_a_script_that_is_not_one_is_refused(turns):
    with pytest.raises(InvalidValue):
        await ask(ScriptedModel(turns))


async def test_requests_read_back_as_they_were_sent_even_where_a_conversation_branches():
    model, (first, *rest) = (
        ScriptedModel(["a", "b"]),
        request("user", "assistant", "user")["messages"],
    )
    other = [{"role": "assistant", "content": "else"}, {"role": "user", "content": "where"}]
    sent = [{"messages": [first, *more]} for more in ([], rest, rest, other, [])]
    for one in sent:
        await model.complete(one, len)
    assert model.requests == sent
    assert model.requests[-2:] == sent[-2:]


async def test_recorded_requests_take_linear_memory():
    model, messages = ScriptedModel(lambda request: "ok"), request("user")["messages"]
    tracemalloc.start()
    try:
        for _ in range(2000):
            await model.complete({"messages": list(messages)}, len)
            messages += request("assistant", "user")["messages"]
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 4_000_000  # A list for each request would be 32 MB.
    assert len(model.requests[1000]["messages"]) == 2001


async def test_a_manual_clock_moves_only_when_told_and_never_waits():
    clock = ManualClock()
    assert format_time(clock.now()) == "2030-01-01T00:00:00Z"
    clock.set(datetime(2031, 5, 1, tzinfo=UTC))
    clock.advance(timedelta(days=1))
    clock.advance(0.5)
    ran = anyio.Event()

    async def other():
        ran.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(other)
        await clock.sleep(3600)
        assert ran.is_set()
    assert format_time(clock.now()) == "2031-05-02T01:00:00.5Z"
