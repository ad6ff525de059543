"""Strict tools and native structured output."""

import pytest
from models.standin import StandIn, failure
from models.vendors import KEY, Chat, Messages, Responses, check_strict
from pydantic import BaseModel

from salvor_core import Agent, Runtime, tool
from salvor_core.specs import TextDelta
from salvor_plugins.providers import client_for

TEXT = {"type": "string"}
NULLABLE = {"anyOf": [TEXT, {"type": "null"}]}
STRICT = [(Messages, Messages.model), (Responses, Responses.model), (Chat, "openai-chat:gpt-4o")]


class Item(BaseModel):
    name: str
    count: int = 1


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def offering(*schemas):
    return [{"name": f"f{n}", "input_schema": schema} for n, schema in enumerate(schemas)]


def strict_in(body):
    return [bool(tool.get("function", tool).get("strict")) for tool in body.get("tools", ())]


def format_in(body):
    holder = body.get("output_config") or body.get("text") or {}
    found = holder.get("format") or body.get("response_format", {}).get("json_schema")
    return found and found["schema"]


async def run_on(vendor, model, queued=(), **fields):
    live = []
    with StandIn(vendor) as server:
        server.queued += queued
        client = client_for(model, base_url=server.url, api_key=KEY)
        async with Runtime.open("memory://") as runtime:
            runtime.observe(on_text=live.append)
            run = await runtime.start(Agent(model, client=client, **fields), "Go.")
            again = await runtime.start(
                Agent(model, client=client, **fields), "More.", after=run.id
            )
    assert again.state == "completed" and not server.rejections
    return run, server.requests, "".join(d.text for d in live if isinstance(d, TextDelta))


@pytest.mark.parametrize(("vendor", "model"), STRICT[1:])
async def test_optional_parameters_arrive_as_absent(vendor, model):
    got = []

    @tool(effect="read")
    def order(items: list[Item], gift: str | None, size: str = "M", note: str | None = None) -> str:
        got.append((items, gift, size, note))
        return "ok"

    arguments = '{"items":[{"name":"tea","count":null}],"gift":null,"size":null,"note":null}'
    _, requests, _ = await run_on(vendor([("order", arguments)], "Done."), model, tools=[order])
    assert strict_in(requests[0]) == [True]
    assert got == [([Item(name="tea")], None, "M", None)]


@pytest.mark.parametrize(("vendor", "model"), [*STRICT, (Chat, "ollama:m")])
@pytest.mark.parametrize(
    ("kind", "said", "answer"),
    [(Item, '{"name": "tea", "count": 2}', Item(name="tea", count=2)), (int, '{"value": 3}', 3)],
)
async def test_an_answer_in_the_providers_format_is_read_and_not_shown(
    vendor, model, kind, said, answer, monkeypatch
):
    # The stand-in expects a reply back as it gave it, and this one goes back as a call.
    monkeypatch.setattr(Messages, "blocks", lambda *_: [{"type": "text", "text": said}])
    turns = (said, [("salvor_answer", said)]) if model == "ollama:m" else (said,)
    run, requests, shown = await run_on(vendor(*turns), model, output_type=kind)
    check_strict(format_in(requests[0]), all_required=vendor is not Messages)
    assert run.output == answer and "{" not in shown
    assert strict_in(requests[0]) == ([] if model == "ollama:m" else [True])


@pytest.mark.parametrize("name", ["vllm:m", "openai-chat:qwen3"])
async def test_no_format_is_sent_where_it_would_stop_tool_calls(link, name):
    model = link(Chat(), name)
    answer = {"name": "salvor_answer", "input_schema": record(a=TEXT)}
    await model.ask(tools=[answer, *offering(record(a=TEXT))])
    assert not format_in(body := model.server.requests[0]) and len(body["tools"]) == 2


@pytest.mark.parametrize("text", ["Let me look.", "`ls` lists files.", "[1] is a note", "{x} is"])
async def test_prose_is_shown_though_an_answer_is_awaited(link, vendor, text):
    model = link(vendor(text))
    response = await model.ask(tools=[{"name": "salvor_answer", "input_schema": record(a=TEXT)}])
    assert "".join(model.text) == response["content"][-1]["text"] == text


async def test_the_format_joins_the_users_settings_and_yields_to_their_own(link):
    model, own = link(Messages()), {"format": {"schema": "mine"}}
    tools = [{"name": "salvor_answer", "input_schema": record(a=TEXT)}]
    await model.ask(tools=tools, settings={"output_config": {"effort": "low"}})
    await model.ask(tools=tools, settings={"output_config": own})
    joined, yielded = (body["output_config"] for body in model.server.requests)
    assert (list(joined), yielded) == (["effort", "format"], own)


@pytest.mark.parametrize(
    ("schema", "anthropic", "openai"),
    [
        (record("a", a=NULLABLE, b=TEXT), True, True),
        (record(a=NULLABLE | {"default": "x"}), True, False),
        (record(a={"anyOf": [record(b=TEXT), record(c=TEXT)]}), True, False),
        (record(a={"type": "integer", "minimum": 1}), False, True),
        (record(a=TEXT | {"minLength": 1}), False, False),
        (record(a={"type": "object"}), False, False),
        (record(a={}), False, False),
        (record(a={"type": "array"}), False, False),
        (record(a=TEXT) | {"additionalProperties": TEXT}, False, False),
        (record("b", a=TEXT), False, False),
        (record(a={"$ref": "#"}), False, False),
        (record(a={"$ref": "#/$defs/a"}) | {"$defs": {"a": TEXT}}, True, True),
    ],
)
async def test_a_tool_is_strict_only_if_no_meaning_is_lost(link, schema, anthropic, openai):
    for vendor, expected in ((Messages, anthropic), (Responses, openai)):
        model = link(vendor())
        await model.ask(tools=offering(schema))
        assert strict_in(model.server.requests[0]) == [expected]


async def test_anthropics_limits_hold_over_all_the_tools(link):
    model, many = link(Messages()), record(**dict.fromkeys("abcdefghij", TEXT))
    await model.ask(tools=offering(*[record("a", a=TEXT)] * 22))
    await model.ask(tools=offering(many, many, many, record(a=TEXT)))
    first, second = map(strict_in, model.server.requests)
    assert (first, second) == ([True] * 20 + [False] * 2, [True, True, False, True])


@pytest.mark.parametrize(("vendor", "name"), STRICT)
async def test_strictness_that_is_refused_or_turned_off_is_left_out(link, vendor, name):
    tools = [{"name": "salvor_answer", "input_schema": record(a=TEXT)}]
    model, off = link(vendor(), name), link(vendor(), name, strict=False)
    model.server.queued.append(failure(400, "Schema is too complex for compilation."))
    for each in (model, model, off):
        await each.ask(tools=tools)
    await model.ask(tools=offering(record(b=TEXT)))
    sent = [*model.server.requests, *off.server.requests]
    assert list(map(strict_in, sent)) == [[True], [False], [False], [True], [False]]
    assert [bool(format_in(body)) for body in sent] == [True, False, False, False, False]


@pytest.mark.parametrize("strict", [None, False])
async def test_tools_stay_as_they_were_when_the_thinking_was_signed(link, strict):
    tools, ask = offering(record(a=TEXT)), {"role": "user", "content": "Hi"}
    earlier = await link(Messages(), strict=strict).ask([ask], tools=tools)
    model = link(Messages())
    await model.ask([ask, {"role": "assistant", "content": earlier["content"]}, ask], tools=tools)
    assert list(map(strict_in, model.server.requests)) == [[strict is None]]


async def test_a_format_that_the_model_fails_to_keep_gives_way_to_the_tool():
    slipped = failure(400, "Failed to generate JSON.", code="json_validate_failed")
    vendor = Chat([("salvor_answer", '{"value": 3}')])
    run, requests, _ = await run_on(vendor, "groq:m", [slipped], output_type=int)
    assert run.output == 3
    assert [bool(format_in(body)) for body in requests[:2]] == [True, False]
