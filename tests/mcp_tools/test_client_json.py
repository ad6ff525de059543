"""The `mcpServers` JSON of other clients."""

import json
import logging

import pytest
from documents import call as step
from documents import document
from mcp_tools.servers import Small, call, connect

from salvor_core import Graph, InvalidValue, Runtime, SalvorError
from salvor_plugins.agent_files import AgentFileError, describe_agent, load_agent, parse_agent

KEY = "sk-made-up-4f9a"


@pytest.fixture
def write(tmp_path):
    def write(name, content, encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)
        return path

    return write


async def seen_by(tools):
    return (await call(tools["look"]))["structuredContent"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_an_editors_file_loads_as_it_is(small, write, monkeypatch, tmp_path, encoding):
    monkeypatch.setenv("DESK_KEY", KEY)
    monkeypatch.setenv("SALVOR_INPUT_API_KEY", "typed ${DESK_KEY}")
    monkeypatch.setenv("EMPTY", "")
    write("desk.env", '# Local\nexport FROM_FILE="a b"\nPORT=1\n')
    text = """{
      // Asked for once.
      "inputs": [{"id": "api-key", "password": true}, {"id": "zone", "default": "west"},],
      "servers": {
        "desk": { /* "off": true, */
          "type": "stdio", "command": COMMAND, "args": ARGS, "autoApprove": [],
          "envFile": "${workspaceFolder}/desk.env",
          "env": {
            "A": "${DESK_KEY}", "B": "${env:DESK_KEY}", "C": "${UNSET:-${EMPTY:-eu}}",
            "D": "${input:api-key}", "E": "${input:zone}", "F": "http://x/*,}*/$HOME ${1}",
            "PORT": 8080,
          },
        },
        "old": {"command": "${UNSET}", "disabled": true},
      },
    }"""
    for key, value in small.options().items():
        text = text.replace(key.upper(), json.dumps(value))
    seen = await seen_by(connect(file=write(".vscode/mcp.json", text, encoding)))
    assert [seen["env"][name] for name in [*"ABCDEF", "PORT", "FROM_FILE"]] == [
        *(KEY, KEY, "eu", "typed ${DESK_KEY}", "west", "http://x/*,}*/$HOME ${1}", "8080", "a b")
    ]
    assert seen["cwd"] == str(tmp_path)


def test_only_tools_that_two_servers_share_get_their_servers_names(small, tmp_path):
    (tmp_path / "other").mkdir()
    other = Small(tmp_path / "other").options() | {"includeTools": ["pay"]}
    ours = small.options() | {"disabledTools": ["put", "count", "spell", "gone"]}
    assert list(connect(mcpServers={"desk": ours, "my bank": other})) == [
        *("desk_pay", "look", "my_bank_pay")
    ]
    assert list(connect(mcpServers={"desk": ours}, without=["pay"])) == ["look"]
    with pytest.raises(InvalidValue, match="give one of the servers a `prefix`"):
        connect(mcpServers={"a": ours | {"idempotency_keys": {"pay": "cents"}}, "b": other})


def test_an_agent_file_takes_the_json_inline_or_one_server_of_a_file(small, write):
    servers = {"desk": small.options(), "unused": {"command": "${UNSET}"}}
    inline = write("a.json", {"model": "m", "mcpServers": servers})
    assert describe_agent(inline)["mcp_servers"] == ["desk", "unused"]
    with pytest.raises(AgentFileError, match=r"`mcpServers\.unused\.command` needs .* UNSET"):
        load_agent(inline)
    assert small.starts == []

    write(".mcp.json", {"mcpServers": servers, "globalShortcut": ""})
    toml = 'model = "m"\n[[mcp_servers]]\nfile = ".mcp.json"\nname = "desk"\napproval = ["pay"]'
    tools = load_agent(write("a.toml", toml)).tools
    assert [name for name, tool in tools.items() if tool.asks_approval] == ["pay"]
    for text, format in ((toml, "toml"), (inline.read_text(), "json")):
        with pytest.raises(AgentFileError, match="only a trusted definition"):
            parse_agent(text, format)


async def test_a_variable_reaches_the_server_and_no_store_log_or_error(
    small, monkeypatch, tmp_path, caplog
):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("DESK_KEY", KEY)
    server = small.options("--key=${DESK_KEY}") | {"env": {"API_KEY": "Bearer ${DESK_KEY}"}}
    store, config = tmp_path / "salvor.db", {"mcpServers": {"desk": server}}
    async with Runtime.open(str(store), config=config) as runtime:
        pay = Graph.parse(document(step("step", "pay")))
        run = await runtime.start(pay, {"cents": 1, "then": "leak"})
    assert "key [hidden] is wrong" in run.error
    errors = []
    for entry in (
        {"command": "${DESK_KEY}"},
        {"url": "${DESK_KEY}"},
        server | {"cwd": "${DESK_KEY}"},
    ):
        with pytest.raises(SalvorError) as caught:
            connect(mcpServers={"desk": entry})
        errors.append(str(caught.value))
    assert KEY not in "".join([caplog.text, *errors])
    assert not any(KEY.encode() in file.read_bytes() for file in tmp_path.glob("salvor.db*"))


async def test_our_own_tables_leave_references_to_the_servers_shell(small):
    assert (await seen_by(small.tools(env={"A": "${HOME}"})))["env"]["A"] == "${HOME}"


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"command": "x", "aproval": True}, "did you mean `approval`"),
        ({"command": "x", "disabled": "true"}, r"`mcpServers\.a\.disabled` must be true or false"),
        ({"command": "x", "type": "http"}, "needs `url`"),
        ({"url": "ws://127.0.0.1", "type": "ws"}, 'must be "stdio", "http" or "sse"'),
        ({"command": "x", "sandboxEnabled": True}, "Salvor has none"),
        ({"command": "${command:pick}"}, "only an editor can fill in"),
        ({"command": "${input:api-key}"}, "SALVOR_INPUT_API_KEY, which is not set"),
        ({"command": "x", "envFile": "absent.env"}, "cannot be read"),
        ([], "must be an object"),
    ],
)
def test_a_mistake_is_named(write, entry, message):
    with pytest.raises(SalvorError, match=message):
        connect(file=write("mcp.json", {"mcpServers": {"a": entry}}))
