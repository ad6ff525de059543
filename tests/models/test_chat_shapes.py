"""Every shape in which compatible servers give one and the same reply."""

import json

import pytest
from models.standin import Raw, sse, whole
from models.vendors import Chat, Responses, chunk

from salvor_core.specs import ModelError

STOP = chunk({}, "stop")
USAGE = {"prompt_tokens": 900, "completion_tokens": 7, "total_tokens": 907}
TOOLS = [{"name": name, "input_schema": {"type": "object"}} for name in ("f", "g", "get_time")]


def says(*pieces):
    return [chunk({"content": piece}) for piece in pieces]


def part(name=None, arguments=None, **fields):
    return chunk({"tool_calls": [{"function": {"name": name, "arguments": arguments}, **fields}]})


async def reply_to(model, answer):
    model.server.queued.append(answer if isinstance(answer, Raw) else Raw(sse([*answer, "[DONE]"])))
    return await model.ask(tools=TOOLS)


async def sent_back(model, response):
    model.server.vendor.check = lambda headers, body: None
    await model.ask([{"role": "user", "content": "Hi"}, response_message(response)])
    return model.server.requests[-1]


def response_message(response):
    return {"role": "assistant", "content": response["content"]}


THOUGHT = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
MESSAGE = {"choices": [{"message": {"content": "Four."}, "finish_reason": "stop"}]}
FOUR = {
    "parts": [
        *says([THOUGHT], [{"type": "text", "text": "Fo"}, {"type": "reference"}], "ur."),
        STOP,
    ],
    "tags": [*says("\n<th", "ink>Hm.</th", "ink>\n", "\nFo", "ur."), STOP],
    "no finish reason": [*says("Four."), {"choices": [], "usage": USAGE}],
    "an empty finish reason": [chunk({"content": "Fo"}, ""), chunk({"content": "ur."}, "STOP")],
    "keep-alives": [{"choices": [], "id": ""}, "null", {}, *says("Four."), STOP, chunk(None)],
    "a message for a delta": [MESSAGE],
    "a message after the deltas": [*says("Fo", "ur."), MESSAGE],
    "a stream labelled JSON": Raw(
        sse([*says("Four."), STOP]), headers={"content-type": "application/json"}
    ),
    "JSON labelled a stream": Raw(b"\n\n" + json.dumps(MESSAGE).encode()),
    "a whole reply in parts": whole(
        {"choices": [{"message": {"content": [THOUGHT, {"type": "text", "text": "Four."}]}}]}
    ),
    "an empty call": [*says("Four."), part(index=0), STOP],
}


@pytest.mark.parametrize("shape", FOUR)
async def test_text_is_read_and_streamed_without_its_reasoning(link, shape):
    model = link(Chat())
    response = await reply_to(model, FOUR[shape])
    assert [b for b in response["content"] if b["type"] != "reasoning"] == [
        {"type": "text", "text": "Four."}
    ]
    assert ("".join(model.text), response["stop_reason"]) == ("Four.", "end_turn")


@pytest.mark.parametrize("text", ["<", " ", "<thinker> is a tag", "Say <think>so</think>."])
async def test_text_that_only_looks_like_reasoning_is_kept(link, text):
    model = link(Chat())
    response = await reply_to(model, [*says(*text), STOP])
    assert "".join(model.text) == response["content"][0]["text"] == text


@pytest.mark.parametrize(
    ("pieces", "unsigned", "content"),
    [
        (["<think>Hm.</think>\n", "Four."], True, "<think>Hm.</think>\nFour."),
        ([[THOUGHT], "Four."], True, [THOUGHT, {"type": "text", "text": "Four."}]),
        ([[THOUGHT | {"signature": "s"}], "Four."], None, None),
    ],
)
async def test_reasoning_in_the_content_goes_back_there(link, pieces, unsigned, content):
    model = link(Chat())
    response = await reply_to(model, [*says(*pieces), STOP])
    assert response["content"][0].get("unsigned") == unsigned
    expected = content or [*pieces[0], {"type": "text", "text": "Four."}]
    assert (await sent_back(model, response))["messages"][1]["content"] == expected


ONE, TWO = '{"n":1}', '{"n":2}'
F1, F2 = ("f", {"n": 1}), ("f", {"n": 2})
CALLS = {
    "one index and no id": ([part("f", ONE, index=0), part("f", TWO, index=0)], [F1, F2]),
    "one index and one id": ([part("f", a, index=0, id="a") for a in (ONE, TWO)], [F1, F2]),
    "one index, no arguments": ([part(n, "", index=0) for n in "fg"], [("f", {}), ("g", {})]),
    "the same call under two ids": ([part("f", ONE, index=0, id=i) for i in "ab"], [F1, F1]),
    "one index, interleaved by id": (
        [part("f", '{"n":', index=0, id=i) for i in "ab"]
        + [part(None, "1}", index=0, id="a"), part(None, "2}", index=0, id="b")],
        [F1, F2],
    ),
    "said twice": ([part("f", ONE, index=0, id="a")] * 2, [F1]),
    "said again whole": ([part("f", a, index=0, id="a") for a in ('{"n"', ":1}", ONE)], [F1]),
    "everything so far": ([part("f", a, index=0, id="a") for a in ("{", '{"n":', ONE)], [F1]),
    "a placeholder first": ([part("f", a, index=0, id="a") for a in ("{}", '{"n"', ":1}")], [F1]),
    "an id for each piece": (
        [part("f", '{"n"', index=0, id="a"), part("f", ":1}", index=0, id="b")],
        [F1],
    ),
    "nested, with the name repeated": (
        [part("f", a, index=0, id="a") for a in ('{"n":', ONE, "}")],
        [("f", {"n": {"n": 1}})],
    ),
    "a name in pieces": (
        [part("get_", index=0, id=7), part("time", "{}", index=0)],
        [("get_time", {})],
    ),
    "the name last": ([part(None, ONE, index=3, id="a"), part("f", index=3)], [F1]),
    "encoded twice": ([part("f", json.dumps(ONE), index=0)], [F1]),
    "the first form": (
        [chunk({"function_call": f}) for f in ({"name": "f"}, {"arguments": ONE})],
        [F1],
    ),
}


@pytest.mark.parametrize("shape", CALLS)
async def test_each_call_is_found_once(link, shape):
    events, calls = CALLS[shape]
    response = await reply_to(link(Chat()), [*events, STOP])
    assert [(block["name"], block["input"]) for block in response["content"]] == calls
    assert "invalid_arguments" not in str(response)
    assert len({block["id"] for block in response["content"]}) == len(calls)


async def test_a_call_with_no_name_is_a_slip(link):
    with pytest.raises(ModelError) as raised:
        await reply_to(link(Chat()), [part(None, ONE, index=0), STOP])
    assert (raised.value.kind, raised.value.retryable) == ("slip", True)


@pytest.mark.parametrize(
    ("ending", "stop"),
    [
        ([chunk({}, "length"), STOP], "max_tokens"),
        ([chunk({}, "MAX_TOKENS")], "max_tokens"),
        ([{"usage": USAGE | {"completion_tokens": 500}}], "max_tokens"),
        ([chunk({}, "content_filter: PROHIBITED_CONTENT")], "refusal"),
        ([chunk({}, "end_turn")], "end_turn"),
    ],
)
async def test_an_ending_is_read_in_any_spelling(link, ending, stop):
    assert (await reply_to(link(Chat()), [*says("a"), *ending]))["stop_reason"] == stop


@pytest.mark.parametrize(
    "answer",
    [
        [chunk({"content": "a"}) | {"usage": USAGE}, *says("b")],
        [*says("a"), {"object": "error", "message": "out of memory", "code": 500}, STOP],
        Raw(sse(says("a")) + b'error: {"code":500,"message":"out of memory"}\n\n' + sse([STOP])),
    ],
)
async def test_a_reply_that_broke_off_is_not_taken_for_a_whole_one(link, answer):
    with pytest.raises(ModelError, match=r"ended before|out of memory"):
        await reply_to(link(Chat()), answer)


def cached(**details):
    return [STOP | {"usage": USAGE | {"prompt_tokens_details": details}}]


@pytest.mark.parametrize(
    ("ending", "counts"),
    [
        ([STOP | {"x_groq": {"usage": USAGE}}], (900, 0, 0)),
        ([{"choices": [{"finish_reason": "stop", "usage": USAGE}]}], (900, 0, 0)),
        ([STOP | {"usage": USAGE}, {"usage": dict.fromkeys(USAGE, 0)}], (900, 0, 0)),
        ([STOP | {"usage": {"input_tokens": 900.0, "output_tokens": 7.0}}], (900, 0, 0)),
        ([STOP | {"usage": USAGE | {"prompt_cache_hit_tokens": 800}}], (100, 800, 0)),
        (cached(cached_tokens=800, cache_write_tokens=50), (50, 800, 50)),
        (cached(cached_tokens=890, cache_write_tokens=890), (10, 0, 890)),
    ],
)
async def test_each_token_is_counted_once(link, ending, counts):
    usage = (await reply_to(link(Chat()), [*says("a"), *ending]))["usage"]
    names = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    assert (*map(usage.get, names), usage["output_tokens"]) == (*counts, 7)
    assert "estimated" not in usage


async def test_commentary_is_not_the_answer_and_goes_back_with_its_phase(link):
    model = link(Responses([("f", "{}")], "42"))
    items = [*model.server.vendor.items(0)[:2], model.server.vendor.items(1)[1]]
    events = []
    for index, item in enumerate(items):
        at = {"output_index": index}
        events.append({"type": "response.output_item.added", "item": item} | at)
        for said in item.get("content", ()):
            events.append({"type": "response.output_text.delta", "delta": said["text"]} | at)
    events.append({"type": "response.completed", "response": {"output": items}})
    response = await reply_to(model, events)
    assert [b["text"] for b in response["content"] if b["type"] == "text"] == ["42"]
    assert "".join(model.text) == "42"
    sent = await sent_back(model, response)
    assert (sent["input"][1:], sent["include"]) == (items, ["reasoning.encrypted_content"])
