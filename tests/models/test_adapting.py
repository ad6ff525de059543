"""Schemas and histories are sent in a form that each provider takes."""

import base64
import re

import pytest
from jsonschema import Draft202012Validator
from models.standin import failure
from models.vendors import Chat, Messages, Responses

from salvor_core.specs import ModelError

TEXT, NUMBER = {"type": "string"}, {"type": "number"}
ASK = {"role": "user", "content": "Hi"}
CALL = {"type": "tool_use", "id": "toolu_" + "x" * 50, "name": "f", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": CALL["id"], "content": "ok"}
CALLED = [
    ASK,
    {"role": "assistant", "content": [CALL]},
    {"role": "user", "content": [RESULT, {"type": "text", "text": "And?"}]},
]


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


async def as_sent(model, schema):
    await model.ask(tools=[{"name": "f", "input_schema": schema}])
    (tool,) = model.server.requests[-1]["tools"]
    return tool.get("input_schema") or tool.get("function", tool)["parameters"]


@pytest.mark.parametrize("combinator", ["anyOf", "oneOf"])
async def test_branches_at_the_root_become_one_object_that_takes_each(link, vendor, combinator):
    by_id = record("kind", "id", kind={"const": "id"}, id=NUMBER)
    by_url = record("kind", "url", kind={"const": "url"}, url=TEXT)
    schema = {"type": "object", combinator: [by_id, {"$ref": "#/$defs/u"}], "$defs": {"u": by_url}}
    sent = await as_sent(link(vendor()), schema | {"allOf": [record("why", why=TEXT)]})
    assert not sent.keys() & {"anyOf", "oneOf", "allOf"}
    takes = Draft202012Validator(sent).is_valid
    assert takes({"kind": "id", "id": 1, "why": ""}) and takes(
        {"kind": "url", "url": "", "why": ""}
    )
    assert not takes({"kind": "id", "id": "1", "why": ""}) and not takes({"kind": "id", "id": 1})
    assert '"required":["kind","url"]' in sent["description"]


@pytest.mark.parametrize("vendor", [Chat, Responses])
async def test_every_array_has_items(link, vendor):
    pair = {"type": "array", "prefixItems": [TEXT, NUMBER], "maxItems": 2}
    schema = record(items={"anyOf": [pair, {"type": ["array", "null"]}]})
    first, second = (await as_sent(link(vendor()), schema))["properties"]["items"]["anyOf"]
    assert (first, second["items"]) == (pair | {"items": {"anyOf": [TEXT, NUMBER]}}, {})


async def test_gemini_gets_its_subset_and_is_told_the_rest(link):
    schema = record(
        const={"const": "a", "title": "A"},
        level={"enum": [1, 2]},
        note={"anyOf": [TEXT, {"type": "null"}], "default": None},
        either={"type": ["string", "number"]},
        size=NUMBER | {"exclusiveMinimum": 0, "description": "Size."},
        tree={"$ref": "#/$defs/tree"},
    ) | {"$defs": {"tree": record(left={"$ref": "#/$defs/tree"})}, "additionalProperties": False}
    assert await as_sent(link(Chat(), "gemini:m"), schema) == record(
        const=TEXT | {"enum": ["a"]},
        level={"type": "integer", "description": '{"enum":[1,2]}'},
        note=TEXT | {"nullable": True},
        either={"anyOf": [TEXT, NUMBER]},
        size=NUMBER | {"description": 'Size. {"exclusiveMinimum":0}'},
        tree=record(left={"type": "object"}),
    )


async def test_a_schema_that_doubles_at_every_level_is_sent_all_the_same(link, vendor):
    levels = {str(n): record(**{x: {"$ref": f"#/$defs/{n + 1}"} for x in "ab"}) for n in range(60)}
    schema = record(a={"$ref": "#/$defs/0"}) | {"$defs": levels | {"60": TEXT}}
    assert await as_sent(link(vendor()), schema) == schema


async def test_blank_text_is_not_sent_to_messages(link):
    blank = {"type": "text", "text": " \n"}
    failed = RESULT | {"content": [blank], "is_error": True}
    history = [{"role": "user", "content": " "}, {"role": "assistant", "content": [blank, CALL]}]
    model = link(Messages())
    await model.ask([*history, {"role": "user", "content": [failed]}], system="\n")
    sent = model.server.requests[0]
    assert "system" not in sent
    assert [message["content"] for message in sent["messages"]] == [
        "(empty)",
        [CALL],
        [failed | {"content": "(empty)"}],
    ]


@pytest.mark.parametrize(
    ("data", "kind"), [(b"\xff\xd8\xff\xe0", "image/jpeg"), (b"RIFF1234WEBP", "image/webp")]
)
async def test_an_image_is_sent_as_what_its_bytes_are(link, vendor, data, kind):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    result = RESULT | {"content": [{"type": "image", "source": source}]}
    model = link(vendor())
    await model.ask([*CALLED[:2], {"role": "user", "content": [result]}])
    assert kind in str(model.server.requests) and "image/png" not in str(model.server.requests)


@pytest.mark.parametrize("name", ["mistral:m", "vllm:org/Devstral-Small"])
async def test_mistral_gets_turns_that_alternate_and_its_own_kind_of_id(link, name):
    model = link(Chat(), name)
    await model.ask([{"role": "assistant", "content": "Hello."}, ASK, *CALLED])
    messages = model.server.requests[0]["messages"]
    assert " ".join(m["role"][0] for m in messages) == "u a u a t a u"
    assert re.fullmatch("[a-zA-Z0-9]{9}", messages[4]["tool_call_id"])


async def test_a_call_from_elsewhere_gets_what_each_server_wants_of_its_own(link):
    sent = {}
    for prefix in ("deepseek", "gemini", "openai-chat"):
        model = link(Chat(), f"{prefix}:m")
        await model.ask(CALLED)
        sent[prefix] = model.server.requests[0]["messages"][1]
    assert sent["deepseek"]["reasoning_content"] == ""
    assert "skip_thought_signature_validator" in str(sent["gemini"]["tool_calls"][0])
    assert len(sent["openai-chat"]["tool_calls"][0]["id"]) == 40


@pytest.mark.parametrize(
    ("vendor", "complaint", "mended"),
    [
        (Chat, "stream_options: Extra inputs", lambda body: "stream_options" not in body),
        (Chat, "Use 'max_completion_tokens' instead.", lambda body: "max_tokens" not in body),
        (Chat, "Unexpected role 'user' after role 'tool'", lambda body: len(body["messages"]) == 5),
        (
            Chat,
            "The `reasoning_content` in the thinking mode must be passed back",
            lambda body: "reasoning_content" in body["messages"][1],
        ),
        (Responses, "Encrypted content is not supported", lambda body: "include" not in body),
    ],
)
async def test_a_refusal_of_our_own_choice_is_mended_once(link, vendor, complaint, mended):
    model = link(vendor())
    model.server.queued.append(failure(400, complaint))
    await model.ask(CALLED)
    await model.ask(CALLED)
    assert list(map(mended, model.server.requests)) == [False, True, True]


async def test_a_mend_that_does_not_help_is_not_kept(link):
    model = link(Chat())
    model.server.queued += [failure(400, "stream_options")] * 2
    with pytest.raises(ModelError, match="HTTP 400"):
        await model.ask()
    await model.ask()
    assert ["stream_options" in body for body in model.server.requests] == [True, False, True]


@pytest.mark.parametrize(
    ("vendor", "complaint"),
    [
        (Messages, "Invalid `signature`. The block is bound to a different conversation."),
        (Responses, "The encrypted content for item rs_0 could not be decrypted"),
    ],
)
async def test_stale_reasoning_is_left_out_and_later_reasoning_is_kept(link, vendor, complaint):
    model, history = link(vendor()), [ASK]
    for turn in range(3):
        if turn == 1:
            model.server.queued.append(failure(400, complaint))
        history += [{"role": "assistant", "content": (await model.ask(history))["content"]}, ASK]
    assert [str(body).count("Hm") for body in model.server.requests] == [0, 1, 0, 1]


async def test_a_model_that_cannot_start_to_think_in_mid_turn_goes_on_without(link):
    model, settings = link(Messages()), {"thinking": {"type": "enabled", "budget_tokens": 99}}
    model.server.queued.append(failure(400, "Expected `thinking` or `redacted_thinking`, but"))
    await model.ask(CALLED, settings=settings)
    await model.ask(settings=settings)
    assert ["thinking" in body for body in model.server.requests] == [True, False, True]
