"""What holds for every API."""

import asyncio
import threading
from itertools import permutations

import pytest
from models.standin import Raw, StandIn, sse
from models.vendors import KEY, VENDORS, Chat

from salvor_core.specs import ModelError
from salvor_plugins.providers import client_for

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"name": "weather", "description": "The weather.", "input_schema": SCHEMA}]
ASK = {"role": "user", "content": "Weather?"}
TWO_CALLS = [("weather", '{"z": 1, "city": "Tromsø"}'), ("weather", "")]


def calls(response):
    return [block for block in response["content"] if block["type"] == "tool_use"]


def answered(response):
    results = [
        {"type": "tool_result", "tool_use_id": call["id"], "content": "rain"}
        for call in calls(response)
    ]
    return [
        {"role": "assistant", "content": response["content"]},
        {"role": "user", "content": results or "Go on."},
    ]


async def test_text_streams_and_usage_leaves_out_the_cache(link, vendor):
    model = link(vendor("Grüße\u2028🙂 from\r\nafar"))
    response = await model.ask()
    assert "".join(model.text) == response["content"][-1]["text"] == "Grüße\u2028🙂 from\r\nafar"
    assert response["stop_reason"] == "end_turn"
    usage = response["usage"]
    assert (usage["input_tokens"], usage["output_tokens"]) == (20, 7)
    assert usage["cache_read_input_tokens"] == 100
    assert "estimated" not in usage


async def test_text_is_passed_on_before_the_stream_ends(link, vendor):
    model = link(vendor())
    await model.ask()
    events = list(model.server.vendor.events(model.server.requests[0]))
    model.server.queued.append(Raw(sse(events[:-1]), ending="hang"))
    arrived = asyncio.Event()
    request = {"model": model.model, "max_tokens": 500, "messages": [ASK]}
    call = asyncio.create_task(model.client.complete(request, lambda text: arrived.set()))
    await arrived.wait()
    assert not call.done()
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert (await model.ask())["stop_reason"] == "end_turn"


async def test_reasoning_and_signatures_go_back_as_they_came(link, vendor):
    model = link(vendor([TWO_CALLS[0]], [TWO_CALLS[0]] * 2, "Rain."))
    history = [ASK]
    for _ in range(3):
        response = await model.ask(history, tools=TOOLS, system="Be brief.")
        history += answered(response)
    assert response["content"][-1]["text"] == "Rain."
    assert calls(history[1])[0]["input"] == {"city": "Tromsø", "z": 1}


async def test_the_stand_in_notices_tampered_reasoning(link, vendor):
    model = link(vendor(TWO_CALLS))
    response = await model.ask([ASK], tools=TOOLS)
    del response["content"][0]
    if vendor.__name__ == "Responses":
        response["content"].insert(0, (await model.ask([ASK], tools=TOOLS))["content"][0])
        response["content"][0]["native"]["data"]["encrypted_content"] = "forged"
    with pytest.raises(ModelError, match="HTTP 400"):
        await model.ask([ASK, *answered(response)], tools=TOOLS)


@pytest.mark.parametrize("arguments", ['{"city": "Par', "[1]", '{"a": NaN}x', "null"])
async def test_broken_arguments_are_marked_and_resent_as_an_empty_object(link, vendor, arguments):
    model = link(vendor([("weather", arguments), ("weather", "")], "Sorry."))
    response = await model.ask([ASK], tools=TOOLS)
    broken, empty = calls(response)
    assert response["stop_reason"] == "tool_use"
    assert broken["input"] == empty["input"] == {}
    assert broken["invalid_arguments"]
    assert "invalid_arguments" not in empty
    await model.ask([ASK, *answered(response)], tools=TOOLS)
    assert "invalid_arguments" not in str(model.server.requests[-1])


@pytest.mark.parametrize("keep_reasoning", [True, False])
@pytest.mark.parametrize(("first", "second"), list(permutations(VENDORS, 2)))
async def test_a_conversation_can_change_provider(link, first, second, keep_reasoning):
    response = await link(first(TWO_CALLS)).ask([ASK], tools=TOOLS)
    if not keep_reasoning:
        del response["content"][0]
    response["content"] = [b for b in response["content"] if b["type"] != "hologram"]
    other = link(second("unused", "Rain."))
    final = await other.ask([ASK, *answered(response)], tools=TOOLS)
    assert final["content"][-1]["text"] == "Rain."
    assert "Hm" not in str(other.server.requests)


async def test_a_tool_name_that_providers_refuse_travels_under_another(link, vendor):
    names = ["files.read", "files_read", "x" * 200]
    tools = [TOOLS[0] | {"name": name} for name in names]
    model = link(vendor())
    await model.ask([ASK], tools=tools[:2])
    sent = [tool.get("function", tool)["name"] for tool in model.server.requests[0]["tools"]]
    assert len(set(sent)) == 2
    model.server.vendor.turns = ([(name, "{}") for name in sent], "Done.")
    response = await model.ask([ASK], tools=tools[:2])
    assert [call["name"] for call in calls(response)] == names[:2]
    await model.ask([ASK, *answered(response)], tools=tools[:2])
    await model.ask([ASK], tools=tools)


async def test_settings_pass_through_but_cannot_undo_the_token_limit(link, vendor):
    model = link(vendor())
    await model.ask(settings={"temperature": 0})
    assert model.server.requests[0]["temperature"] == 0
    with pytest.raises(ModelError, match="max_response_tokens") as raised:
        await model.ask(settings={"max_tokens": 10**6})
    assert not raised.value.billed and len(model.server.requests) == 1


async def test_a_model_without_sight_gets_a_note_for_each_attachment(link, vendor):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "QQ"}}
    model = link(vendor(TWO_CALLS[:1], "Done."), attachments=False)
    history = [ASK, *answered(await model.ask([ASK], tools=TOOLS))]
    history[-1]["content"][0]["content"] = [image]
    await model.ask(history, tools=TOOLS)
    sent = str(model.server.requests[-1])
    assert "image left out" in sent and "image/png" not in sent


async def test_150_calls_stream_at_once_and_their_connections_are_used_again(link):
    model = link(Chat())
    everyone = threading.Barrier(150, timeout=120)
    model.server.before_answer = lambda body: everyone.wait()
    await asyncio.gather(*(model.ask() for _ in range(150)))
    assert "".join(model.text).count("H") == model.server.connections == 150
    model.server.before_answer = lambda body: None
    for _ in range(10):
        await model.ask()
    assert model.server.connections < 160


def test_a_client_works_again_after_closing_and_on_another_event_loop(vendor):
    with StandIn(vendor()) as server:
        client = client_for(vendor.model, base_url=server.url, api_key=KEY)

        async def ask(close):
            request = {"model": vendor.model, "max_tokens": 500, "messages": [ASK]}
            response = await client.complete(request, lambda text: None)
            if close:
                await client.close()
            return response["stop_reason"]

        assert [asyncio.run(ask(close)) for close in (False, True, True)] == ["end_turn"] * 3
