import asyncio
import subprocess
import sys
from decimal import Decimal

import pytest
from mcp_tools.servers import SDK_SERVER, call, connect

from salvor_core import Agent
from salvor_core.specs import UnusableOutput
from salvor_core.values import InvalidValue
from salvor_plugins.mcp import McpCallError, McpUnavailable, mcp_instructions, mcp_tools


@pytest.mark.parametrize(("mode", "protocol"), [("auto", "2025-11-25"), ("modern", "2026-07-28")])
async def test_an_sdk_server_serves_calls_side_by_side_in_either_protocol(small, mode, protocol):
    tools = connect(command=sys.executable, args=[SDK_SERVER], mode=mode)

    assert tools["add"].description == "Add two numbers."
    result = await call(tools["add"], {"a": 2, "b": 3})
    assert result["content"] == [{"type": "text", "text": "5"}]
    assert result["structuredContent"] == {"result": 5}
    seen = (await call(tools["whoami"], key="k-1"))["structuredContent"]
    assert (seen["protocol"], seen["meta"]["salvor/idempotencyKey"]) == (protocol, "k-1")
    met = await asyncio.gather(*(call(tools["meet"], {"count": 20}) for _ in range(20)))
    assert [each["structuredContent"]["result"] for each in met] == [20] * 20


async def test_progress_extends_the_timeout_up_to_a_limit_and_instructions_can_be_had(small):
    server = {"command": sys.executable, "args": [SDK_SERVER]}
    assert mcp_instructions(**server) == "Add before you refund."
    busy = connect(**server, timeout_seconds=1.5, max_timeout_seconds=2)["busy"]
    with pytest.raises(McpCallError, match=r"within 2 s \(`max_timeout_seconds`"):
        await call(busy)


def test_every_page_is_listed_with_the_effect_that_its_hints_give(small):
    tools = small.tools()
    effects = {name: tool.effect for name, tool in tools.items()}
    assert effects == {
        "pay": "write",
        "look": "read",
        "put": "idempotent",
        "count": "write",
        "spell": "write",
    }
    assert tools["look"].definition() == {
        "name": "look",
        "description": "",
        "effect": "read",
        "input_schema": {"type": "object"},
    }


def test_settings_override_hints_and_choose_tools(small):
    tools = small.tools(
        only=["pay", "look"], effect_overrides={"pay": "read", "look": "write"}, approval=["look"]
    )
    assert [(t.name, t.effect, t.asks_approval) for t in tools.values()] == [
        ("pay", "read", False),
        ("look", "write", True),
    ]
    assert all(tool.asks_approval for tool in small.tools(approval=True).values())


@pytest.mark.parametrize(
    "option",
    [
        {"effect_overrides": {"pey": "read"}},
        {"idempotency_keys": {"pey": "id"}},
        {"approval": ["pey"]},
        {"only": ["pey"]},
    ],
)
def test_a_setting_for_a_tool_that_is_not_listed_is_an_error(small, option):
    with pytest.raises(InvalidValue, match=f"`{next(iter(option))}` names `pey`.*mean `pay`"):
        small.tools(**option)


async def test_a_server_that_refuses_the_handshake_is_reached_by_the_new_protocol(small):
    result = await call(small.tools("modern")["look"])
    meta = result["structuredContent"]["params"]["_meta"]
    assert meta["io.modelcontextprotocol/protocolVersion"] == "2026-07-28"
    with pytest.raises(McpUnavailable, match="Method not found"):
        small.tools("modern", mode="legacy")


async def test_the_output_is_the_whole_result(small):
    result = {
        "content": [
            {"type": "text", "text": "é\u2028"},
            {"type": "image", "data": "AAAA", "mimeType": "image/png"},
            {"type": "resource", "resource": {"uri": "file:///a b", "text": "t"}},
        ],
        "structuredContent": {"none": None, "long": 2**70, "float": 1.0},
        "isError": False,
        "_meta": {"trace": "t-1"},
    }
    look = small.tools()["look"]
    assert await call(look, {"reply": {"result": result}}) == result
    assert await call(look, {"reply": {"result": {"content": []}}}) == {"content": []}


async def test_arguments_go_as_they_are_and_null_sends_none(small):
    look = small.tools()["look"]
    arguments = {"note": None, "long": 2**70}
    sent = (await call(look, arguments))["structuredContent"]["params"]
    assert sent == {"name": "look", "arguments": arguments}
    assert (await call(look, None))["structuredContent"]["params"] == {"name": "look"}


@pytest.mark.parametrize("input", [{"cents": "ten"}, {}, None, [1], "text", 0])
def test_bad_arguments_are_refused_before_anything_is_sent(small, input):
    with pytest.raises(InvalidValue, match="the input for tool `pay` does not match"):
        small.tools()["pay"].bind(input)
    assert small.ledger == []


async def test_a_schema_that_python_cannot_check_is_left_to_the_server(small, caplog):
    await call(small.tools()["spell"], {"word": "été"})
    assert small.ledger == ["spell"]
    assert "`spell` cannot be checked" in caplog.text


def test_a_declared_key_comes_from_the_input(small):
    tools = small.tools(idempotency_keys={"pay": "claim.id"})
    assert tools["pay"].declared_key({"claim": {"id": 7}}) == "pay:7"
    assert tools["put"].declared_key({"claim": {"id": 7}}) is None
    with pytest.raises(InvalidValue, match=r"claim\.id"):
        tools["pay"].declared_key({})


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ({"content": [], "structuredContent": {"cents": "x"}}, "broke its output schema"),
        ({"content": []}, "sent no `structuredContent`"),
        ({"content": "done"}, "not valid MCP"),
    ],
)
async def test_a_result_of_the_wrong_shape_says_that_the_tool_ran(small, result, cause):
    with pytest.raises(UnusableOutput, match=f"ran the tool, but .*{cause}"):
        await call(small.tools()["count"], {"reply": {"result": result}})


async def test_a_child_gets_a_minimal_environment_and_what_is_named(small, monkeypatch, tmp_path):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "not-for-tools")
    monkeypatch.setenv("DESK_TOKEN", "for-this-tool")
    tools = small.tools(env={"REGION": "eu"}, inherit_env=["DESK_TOKEN", "UNSET"], cwd=tmp_path)

    seen = (await call(tools["look"]))["structuredContent"]
    usual = {"HOME", "LOGNAME", "PATH", "SHELL", "TERM", "USER", "LC_CTYPE"}
    named = {name: value for name, value in seen["env"].items() if name not in usual}
    assert named == {"REGION": "eu", "DESK_TOKEN": "for-this-tool"}
    assert seen["cwd"] == str(tmp_path)


def test_agents_and_event_loops_share_one_start_of_a_server(small):
    first = Agent("m", tools=small.tools().values())
    second = Agent("m", tools=small.tools(only=["look"], timeout_seconds=90).values())
    for agent in (first, second):
        asyncio.run(call(agent.tools["look"]))
    assert (len(small.starts), small.ledger) == (1, ["look", "look"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one of `command` and `url`"),
        ({"command": "x", "args": "a b"}, "`args` must be a list"),
        ({"command": "x", "timeout_seconds": Decimal(5)}, "`timeout_seconds` must be a number"),
        ({"command": "x", "timeout": 5}, "unknown key `timeout`"),
        ({"command": "x", "timeout_seconds": 0}, "above 0"),
        ({"url": "localhost/mcp"}, "`url` must be an http"),
        ({"url": "http://127.0.0.1", "headers": {"A: b": "c"}}, "name that HTTP does not allow"),
        ({"command": "x", "oauth": True}, "`oauth` goes only with `url`"),
        ({"command": "x", "prefix": "my desk"}, "`prefix` must be up to 32 letters"),
        ({"command": "x", "file": "mcp.json"}, "only one of `command`, `url`, `file`"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InvalidValue, match=message):
        mcp_tools(**options)


def test_the_sdk_is_needed_only_when_a_server_is():
    program = """
import sys
sys.modules["mcp"] = None
from salvor_plugins.agent_files import parse_agent
parse_agent('model = "m"', "toml")
try:
    parse_agent('model = "m"\\n[[mcp_servers]]\\ncommand = "desk"', "toml", trusted=True)
except Exception as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install 'salvor-core[mcp]'" in done.stdout, done.stderr
