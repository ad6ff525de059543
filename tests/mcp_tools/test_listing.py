"""Which of a server's tools are offered, and under what names."""

import pytest
from documents import call as step
from documents import document
from mcp_tools.servers import Small, call

from salvor_core import Agent, Graph, InvalidValue, Runtime, SalvorError

OBJECT = {"type": "object"}
USUAL = ["pay", "look", "put", "count", "spell"]
BAD = {
    "untyped": ({"inputSchema": {}}, "not valid MCP: $.inputSchema.type"),
    "hints": ({"annotations": {"readOnlyHint": "perhaps"}}, "not valid MCP"),
    "typo": ({"inputSchema": OBJECT | {"properties": {"a": {"type": "int"}}}}, "not valid JSON"),
    "dangling": ({"inputSchema": OBJECT | {"properties": {"a": {"$ref": "#/no"}}}}, "$ref"),
    "task": ({"execution": {"taskSupport": "required"}}, "only as an MCP task"),
    "x" * 129: ({}, "1 to 128 characters"),
    "twice": ({}, "two different tools"),
}


def entry(name, **fields):
    return {"name": name, "inputSchema": OBJECT, **fields}


@pytest.fixture
def flawed(small):
    entries = [entry(name, **fields) for name, (fields, _) in BAD.items()]
    small.add_tools(*entries, None, {"inputSchema": OBJECT}, entry("twice", description="Other."))
    return small


async def test_a_bad_tool_is_left_out_with_a_warning_and_the_others_work(flawed, caplog):
    tools = flawed.tools(approval=["task"])
    assert list(tools) == USUAL
    await call(tools["look"])
    for name, (_, reason) in BAD.items():
        [warning] = [line for line in caplog.messages if f"tool `{name[:50]}" in line]
        assert "is left out" in warning and reason in warning


async def test_asking_for_a_bad_tool_by_name_says_why(flawed, caplog):
    with pytest.raises(InvalidValue, match=r"`task` of .* is left out: it can be called only as"):
        flawed.tools(only=["pay", "task"])
    flawed.tools(only=["pay"])
    assert caplog.messages == []
    async with Runtime.open("memory://", config={"mcp_servers": [flawed.options()]}) as runtime:
        with pytest.raises(SalvorError, match=r"`typo` of .* is left out: its input schema"):
            await runtime.start(Graph.parse(document(step("step", "typo"))), {})


async def test_a_bad_output_schema_costs_only_its_check(small):
    small.add_tools(entry("odd", outputSchema=OBJECT | {"properties": {"a": {"$ref": "#/no"}}}))
    async with Runtime.open("memory://", tools=small.tools().values()) as runtime:
        run = await runtime.start(Graph.parse(document(step("step", "odd"))), {})
    assert run.state == "completed"


@pytest.mark.parametrize("quirk", ["empty-cursor", "empty-at-end"])
def test_an_empty_cursor_is_followed_unless_it_leads_back_to_the_start(small, quirk):
    assert list(small.tools(quirk)) == USUAL


async def test_a_prefix_keeps_two_servers_tools_apart(small, tmp_path):
    (tmp_path / "other").mkdir()
    other = Small(tmp_path / "other")
    ours = small.tools(prefix="desk", only=["pay"], approval=["pay"])
    theirs = other.tools(prefix="bank-", without=["put", "count", "spell"])
    agent = Agent("m", tools=[*ours.values(), *theirs.values()])
    assert list(agent.tools) == ["bank-look", "bank-pay", "desk_pay"]
    assert [tool.asks_approval for tool in agent.tools.values()] == [False, False, True]
    await call(agent.tools["bank-pay"], {"cents": 1})
    assert (small.ledger, other.ledger) == ([], ["pay"])


async def test_a_name_that_providers_refuse_is_kept_for_their_clients_to_respell(small):
    names = ["files.read", "a/b", "a_b", "größe"]
    small.add_tools(*map(entry, names))
    assert list(small.tools()) == [*USUAL, *names]
    async with Runtime.open("memory://", config={"mcp_servers": [small.options()]}) as runtime:
        for name in names:
            await runtime.start(Graph.parse(document(step("step", name))), {})
    assert small.ledger == names
