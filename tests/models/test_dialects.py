"""What is particular to each API, and to the servers that imitate it."""

import pytest
from models.standin import Raw, sse, whole
from models.vendors import KEY, Chat, Messages, Responses, chunk

PNG = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "QQ=="}}
PDF = {
    "type": "document",
    "source": {"type": "base64", "media_type": "application/pdf", "data": "Qg=="},
}
NOTE = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Note"}}
LOOKED = [
    {"role": "user", "content": [{"type": "text", "text": "Look."}, NOTE]},
    {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": id, "name": "look", "input": {}} for id in "ab"],
    },
    {
        "role": "user",
        "content": [
            {"type": "tool_result", "tool_use_id": "a", "content": [PNG, PDF]},
            {"type": "tool_result", "tool_use_id": "b", "content": "gone", "is_error": True},
        ],
    },
]


async def reply_to(model, *events, **fields):
    model.server.queued.append(Raw(sse(events)))
    return await model.ask(**fields)


async def resent(model, response):
    history = [{"role": "assistant", "content": response["content"]}]
    model.server.vendor.check = lambda headers, body: None
    await model.ask([{"role": "user", "content": "Hi"}, *history])
    return model.server.requests[-1]


def message_events(block, *deltas, ending=None):
    return [
        {"type": "message_start", "message": {"usage": {"input_tokens": 3, "output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "an_event_from_the_future"},
        {"type": "message_delta", "delta": ending or {"stop_reason": "end_turn"}},
        {"type": "message_stop"},
    ]


async def test_messages_takes_attachments_as_they_are(link):
    model = link(Messages())
    await model.ask(LOOKED)
    assert model.server.requests[0]["messages"] == LOOKED


async def test_messages_caches_the_conversation_and_a_long_prompt_unless_told_not_to(link):
    model, plain = link(Messages()), link(Messages(), prompt_caching=False)
    hour = {"type": "ephemeral", "ttl": "1h"}
    await model.ask(system="Short.")
    await model.ask(system="Long. " * 500, settings={"cache_control": hour})
    await plain.ask(system="Long. " * 500)
    short, long = model.server.requests
    assert (short["cache_control"], short["system"]) == ({"type": "ephemeral"}, "Short.")
    assert long["cache_control"] == long["system"][0]["cache_control"] == hour
    assert "cache_control" not in str(plain.server.requests)


async def test_messages_adds_the_providers_own_tools_to_the_agents(link):
    model = link(Messages())
    ours = {"name": "look", "description": "", "input_schema": {"type": "object"}}
    search = {"type": "web_search_20260209", "name": "web_search"}
    await model.ask(tools=[ours], settings={"tools": [search]})
    assert model.server.requests[0]["tools"] == [ours, search]


async def test_messages_sends_each_kind_of_key_in_its_own_header(link, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", KEY)
    oauth = link(Messages(), api_key_kind="oauth", headers={"Anthropic-Beta": "x"})
    plain, token = link(Messages()), link(Messages(), api_key=None)
    for model in (oauth, plain, token):
        await model.ask()
    assert oauth.server.headers[0]["anthropic-beta"] == "oauth-2025-04-20,x"
    assert ["x-api-key" in model.server.headers[0] for model in (oauth, plain, token)] == [0, 1, 0]


async def test_messages_keeps_citations_and_the_details_of_a_stop(link):
    ending = {"stop_reason": "refusal", "stop_details": {"category": "cyber"}}
    deltas = [{"type": "citations_delta", "citation": {"n": n}} for n in (1, 2)]
    block = {"type": "text", "text": "a", "citations": None}
    response = await reply_to(link(Messages()), *message_events(block, *deltas, ending=ending))
    assert response["content"] == [block | {"citations": [{"n": 1}, {"n": 2}]}]
    assert response.items() >= ending.items()


async def test_messages_accepts_a_call_that_starts_without_input(link):
    block = {"type": "tool_use", "id": "t", "name": "look"}
    response = await reply_to(link(Messages()), *message_events(block))
    assert response["content"] == [block | {"input": {}}]


async def test_messages_is_sent_no_empty_text_and_no_foreign_id(link):
    call = {"type": "tool_use", "id": "functions.look:0", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "ok"}
    blank = {"type": "text", "text": ""}
    turns = [("user", "Hi"), ("assistant", [blank, call]), ("user", [result])]
    turns += [("assistant", [blank]), ("user", "Well?")]
    model = link(Messages())
    await model.ask([{"role": role, "content": content} for role, content in turns])
    assert len(model.server.requests[0]["messages"]) == 5


async def test_chat_puts_attachments_after_all_the_results(link):
    model = link(Chat())
    await model.ask(LOOKED, system="Be brief.")
    system, user, _, first, second, attached = model.server.requests[0]["messages"]
    assert (system["role"], user["content"]) == ("system", "Look.\nNote")
    assert (first["role"], second["content"]) == ("tool", "Error:\ngone")
    assert attached["content"][1:] == [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,QQ=="}},
        {
            "type": "file",
            "file": {"filename": "document.pdf", "file_data": "data:application/pdf;base64,Qg=="},
        },
    ]


@pytest.mark.parametrize(
    ("name", "field"), [("openai-chat:m", "max_completion_tokens"), ("ollama:m", "max_tokens")]
)
async def test_chat_limits_the_reply_with_the_field_that_the_server_obeys(link, name, field):
    model = link(Chat(), name)
    await model.ask()
    assert [key for key in model.server.requests[0] if key.startswith("max_")] == [field]


def part(name=None, arguments=None, **fields):
    return chunk({"tool_calls": [{"function": {"name": name, "arguments": arguments}, **fields}]})


@pytest.mark.parametrize(
    "parts",
    [
        pytest.param(
            [
                part("f", '{"n"', index=0, id="a"),
                part("g", '{"n":', index=1, id="b"),
                part(None, ":1}", index=0),
                part(None, "2}", index=1, id=""),
            ],
            id="interleaved",
        ),
        pytest.param(
            [part("f", '{"n"', id="a"), part(None, ":1}"), part("g", '{"n":2}', id="b")],
            id="no index",
        ),
        pytest.param(
            [part("f", '{"n"', id="a"), part("f", ":1}", id="a"), part("g", '{"n":2}', id="b")],
            id="no index, and the name in every piece",
        ),
        pytest.param([part("f", '{"n":1}', id=""), part("g", '{"n":2}')], id="no index or id"),
        pytest.param(
            [part("f", '{"n":1}', id="a"), part("g", '{"n":2}', id="a")], id="no index, one id"
        ),
        pytest.param(
            [part("f", '{"n":1}', index=0, id="a"), part("g", {"n": 2}, index=0, id="b")],
            id="one index",
        ),
        pytest.param(
            [part("f", '{"n":1}', index=0, id="a"), part("g", '{"n":2}', index=1, id="a")],
            id="one id",
        ),
    ],
)
async def test_chat_tells_calls_apart_however_they_are_labelled(link, parts):
    response = await reply_to(link(Chat()), *parts, chunk({}, "stop"), "[DONE]")
    first, second = response["content"]
    assert [(c["name"], c["input"]) for c in (first, second)] == [("f", {"n": 1}), ("g", {"n": 2})]
    assert first["id"] and second["id"] and first["id"] != second["id"]
    assert response["stop_reason"] == "tool_use"


async def test_chat_replaces_an_id_that_an_earlier_turn_used(link):
    events = part("f", "{}", index=0, id="a"), chunk({}, "tool_calls")
    response = await reply_to(link(Chat()), *events, messages=LOOKED)
    assert response["content"][0]["id"] not in ("a", "b")


@pytest.mark.parametrize(
    ("event", "finish", "stop"),
    [
        (part("f", '{"cut', index=0, id="a"), "length", "max_tokens"),
        (part("f", "{}", index=0, id="a"), "content_filter", "refusal"),
        (chunk({"refusal": "No."}), "stop", "refusal"),
        (chunk({"content": "a"}), "tool_calls", "end_turn"),
        (chunk({"content": "a"}), "model_length", "model_context_window_exceeded"),
        (chunk({}), "from_the_future", "from_the_future"),
    ],
)
async def test_chat_finish_reasons_become_stop_reasons(link, event, finish, stop):
    assert (await reply_to(link(Chat()), event, chunk({}, finish)))["stop_reason"] == stop


async def test_chat_echoes_reasoning_only_to_the_provider_that_gave_it(link):
    text = {"type": "reasoning.text", "index": 0}
    sealed = {"type": "reasoning.encrypted", "data": "x", "index": 0}
    pieces = [text | {"text": "a", "signature": ""}, text | {"text": "b"}]
    pieces += [text | {"signature": "s"}, sealed]
    model, other = link(Chat()), link(Chat(), "gemini:m")
    events = [chunk({"reasoning": "r", "reasoning_details": [piece]}) for piece in pieces]
    response = await reply_to(model, *events, chunk({"content": "Hi"}, "stop"))
    said = {"role": "assistant", "content": "Hi"}
    assert (await resent(other, response))["messages"][1] == said
    assert (await resent(model, response))["messages"][1] == said | {
        "reasoning": "rrrr",
        "reasoning_details": [text | {"text": "ab", "signature": "s"}, sealed],
    }


@pytest.mark.parametrize("usage", [None, {"prompt_tokens": 0, "completion_tokens": 0}])
async def test_usage_that_is_not_reported_is_estimated_on_the_high_side(link, usage):
    event = chunk({"content": "word " * 200}, "stop") | {"usage": usage}
    got = (await reply_to(link(Chat()), event, messages="word " * 1000))["usage"]
    assert got["estimated"]
    assert 1000 < got["input_tokens"] < 2500 and 200 < got["output_tokens"] <= 500


async def test_chat_counts_thinking_that_is_only_in_the_total(link):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 115}
    response = await reply_to(link(Chat()), chunk({"content": "a"}, "stop") | {"usage": usage})
    assert response["usage"]["output_tokens"] == 105


async def test_responses_puts_attachments_in_the_result(link):
    model = link(Responses())
    await model.ask(LOOKED, system="Be brief.")
    sent = model.server.requests[0]
    first, second = sent["input"][-2:]
    assert (sent["instructions"], second["output"]) == ("Be brief.", "Error:\ngone")
    assert first["output"] == [
        {"type": "input_image", "image_url": "data:image/png;base64,QQ==", "detail": "auto"},
        {
            "type": "input_file",
            "filename": "document.pdf",
            "file_data": "data:application/pdf;base64,Qg==",
        },
    ]


async def test_responses_sends_no_ids_once_the_reasoning_is_dropped(link):
    model = link(Responses())
    response = await model.ask()
    await model.ask([{"role": "assistant", "content": response["content"][1:]}])
    assert model.server.requests[-1]["input"] == [
        {"type": "message", "role": "assistant", "content": "Hello.", "phase": "final_answer"}
    ]


async def test_responses_gets_back_every_item_and_part(link):
    model = link(Responses())
    reasoning, message = model.server.vendor.items(0)
    message["content"].append({"type": "refusal", "refusal": "No more."})
    items = [reasoning, {"type": "web_search_call", "id": "ws_1"}, message]
    response = await reply_to(model, {"type": "response.completed", "response": {"output": items}})
    assert response["stop_reason"] == "refusal"
    assert (await resent(model, response))["input"][1:] == items


@pytest.mark.parametrize(
    ("reason", "stop"), [("max_output_tokens", "max_tokens"), ("steered", "steered")]
)
async def test_an_incomplete_response_is_not_a_finished_one(link, reason, stop):
    model = link(Responses())
    final = {"status": "incomplete", "incomplete_details": {"reason": reason}}
    final["output"] = model.server.vendor.items(0)[:1]
    response = await reply_to(model, {"type": "response.incomplete", "response": final})
    assert response["stop_reason"] == stop
    assert len((await resent(model, response))["input"]) == 1  # Reasoning alone is refused.


@pytest.mark.parametrize(
    ("vendor", "body"),
    [
        (Messages, {"content": [{"type": "text", "text": "Hello."}], "stop_reason": "end_turn"}),
        (Chat, {"choices": [{"message": {"content": "Hello."}, "finish_reason": "stop"}]}),
        (Responses, {"status": "completed", "output": Responses().items(0)}),
    ],
)
async def test_a_server_that_does_not_stream_is_understood(link, vendor, body):
    model = link(vendor())
    model.server.queued.append(whole(body))
    response = await model.ask()
    assert model.text == [response["content"][-1]["text"]] == ["Hello."]
    assert response["stop_reason"] == "end_turn"
