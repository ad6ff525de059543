import json
from pathlib import Path

import pytest
from mcp_tools.servers import Small, call

from salvor_core import Agent, Budgets, Pricing
from salvor_plugins.agent_files import AgentFileError, describe_agent, load_agent, parse_agent
from salvor_plugins.mcp import stop_servers

TOML = '''\
name = "café"
model = "claude-sonnet-5-6"
system_prompt = """
One.
Two.
"""
max_response_tokens = 100
output_schema = { type = "object" }

[budgets]
steps = 5
cost_usd = 1
wall_time_seconds = 120

[pricing]
input_per_mtok = 3
output_per_mtok = 15.0

[settings]
output_config = { effort = "low" }
'''
SAME_IN_PYTHON = Agent(
    "claude-sonnet-5-6",
    "One.\nTwo.\n",
    budgets=Budgets(max_steps=5, max_cost_usd=1, max_wall_time_seconds=120),
    pricing=Pricing(3, 15),
    output_schema={"type": "object"},
)


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    yield write
    stop_servers()


def test_a_file_builds_the_agent_that_python_would(write):
    agent = load_agent(write("a.toml", TOML))
    assert agent.hash == SAME_IN_PYTHON.hash
    assert (agent.name, agent.max_response_tokens, agent.client) == ("café", 100, None)
    assert agent.settings == {"output_config": {"effort": "low"}}


def test_files_have_the_references_hashes(write, log_vectors, tmp_path):
    vectors = [v for v in log_vectors["pinned"]["hashes"] if v["kind"] == "agent_def_hash"]
    assert len(vectors) == 8
    for number, vector in enumerate(vectors):
        value = vector["value"]
        listed = [
            {
                "name": tool["name"],
                "description": tool["description"],
                "inputSchema": tool["input_schema"],
                "annotations": {"readOnlyHint": tool["effect"] == "read"},
            }
            for tool in reversed(value["tools"])
        ]
        server = Small(write(f"{number}/tools.json", listed).parent).options()
        server["effect_overrides"] = {
            tool["name"]: "idempotent" for tool in value["tools"] if tool["effect"] == "idempotent"
        }
        write(f"{number}/prompt.md", value["system_prompt"])
        definition = {
            "model": value["model"],
            "system_prompt_path": "prompt.md",
            "output_schema": value.get("output_schema"),
            "budgets": {key.removeprefix("max_"): n for key, n in value["budgets"].items()},
            "mcp_servers": [server],
        }
        assert load_agent(write(f"{number}/agent.json", definition)).hash == vector["hash"]


def test_a_checkout_on_windows_has_the_same_hash(write):
    def windows(text):
        return "\ufeff" + text.replace("\n", "\r\n")

    assert load_agent(write("a.toml", windows(TOML))).hash == SAME_IN_PYTHON.hash
    write("prompts/p.md", windows("One.\nTwo.\n"))
    write("s.json", windows('{\n"type": "object"}\n'))
    definition = {
        "model": "m",
        "system_prompt_path": "prompts/p.md",
        "output_schema_path": "s.json",
    }
    agent = load_agent(write("a.json", windows(json.dumps(definition, indent=2))))
    assert agent.hash == Agent("m", "One.\nTwo.\n", output_schema={"type": "object"}).hash


@pytest.mark.parametrize(
    ("variable", "line", "expected"),
    [(" Yes ", "", True), ("0", "", False), ("1", "record_prompts = false", False)],
)
def test_the_file_outranks_the_variable_on_recording(monkeypatch, variable, line, expected):
    monkeypatch.setenv("SALVOR_RECORD_PROMPTS", variable)
    assert parse_agent(f'model = "m"\n{line}', "toml").record_prompts is expected


def test_tools_are_found_by_name_and_must_not_clash_with_a_servers(write, tmp_path):
    small = Small(tmp_path)
    installed = small.tools()
    path = write("a.json", {"model": "m", "tools": ["pay"]})
    assert load_agent(path, find_tool=installed.__getitem__).tools == {"pay": installed["pay"]}
    with pytest.raises(AgentFileError, match=r"a\.json: `tools`: there is no tool named `pay`"):
        load_agent(path, find_tool={}.__getitem__)
    with pytest.raises(AgentFileError, match="pass `find_tool`"):
        load_agent(path)
    path = write("a.json", {"model": "m", "tools": ["pay"], "mcp_servers": [small.options()]})
    with pytest.raises(AgentFileError, match="two tools are named `pay`"):
        load_agent(path, find_tool=installed.__getitem__)


async def test_a_server_runs_where_the_process_does_unless_the_file_says(write, tmp_path):
    for extra, expected in (({}, Path.cwd()), ({"cwd": "."}, tmp_path)):
        server = Small(tmp_path).options() | extra
        agent = load_agent(write("a.json", {"model": "m", "mcp_servers": [server]}))
        assert (await call(agent.tools["look"]))["structuredContent"]["cwd"] == str(expected)


def test_describing_a_file_starts_nothing(write, tmp_path):
    small = Small(tmp_path)
    server = small.options() | {"name": "desk"}
    definition = {"model": "m", "budgets": {"steps": 3}, "mcp_servers": [server]}
    assert load_agent(write("a.json", definition), connect=False).tools == {}
    assert describe_agent(write("a.json", definition | {"tools": ["refund"]})) == {
        "name": None,
        "model": "m",
        "system_prompt": False,
        "output_schema": False,
        "budgets": {"max_steps": 3},
        "pricing": None,
        "tools": ["refund"],
        "mcp_servers": ["desk"],
    }
    assert small.starts == []


M = 'model = "m"\n'
SERVER = M + "[[mcp_servers]]\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "`model` is missing"),
        ('modle = "m"', "unknown key `modle`; did you mean `model`?"),
        (M + "[budgets]\nmax_steps = 5", "unknown key `budgets.max_steps`; did you mean `steps`?"),
        (M + '[budgets]\nsystem_prompt = "p"', "it belongs at the top level"),
        (M + '[budgets]\nsteps = "5"', "`budgets.steps` must be a whole number from 0, but it is"),
        (M + "[budgets]\nsteps = true", "but it is true"),
        (M + "[budgets]\ncost_usd = nan", "`budgets.cost_usd` must be a number"),
        (M + "[pricing]\ninput_per_mtok = 3", "`pricing.output_per_mtok` is missing"),
        (M + 'name = " "', "`name` must be text of 1 to 64 characters"),
        (M + 'model = "n"', "line 2 column 12: duplicate key `model`"),
        ('model = "m",', "line 1 column 12: TOML does not allow a trailing comma"),
        ("```toml\n" + M + "```", "Markdown fence"),
        ("model = m", "text needs quotes"),
        ("model = “m”", "straight quotes"),
        ('{"model": "m"}', "looks like JSON"),
        (M + 'system_prompt = ""\nsystem_prompt_path = "p"', "not both"),
        (M + 'system_prompt_path = "gone.md"', "gone.md: cannot be read: No such file"),
        (M + 'output_schema_path = "a.toml"', "`output_schema_path`"),
        (M + 'output_schema = { type = "text" }', "`output_schema` is not valid JSON Schema"),
        (M + '[llm]\napi_key_env = "sk-secret"', "`llm.api_key_env` must be the name of"),
        (M + '[[wasm_tools]]\npath = "t.wasm"', "`wasm_tools` is not supported"),
        (M + '[mcp_servers]\ncommand = "x"', "`mcp_servers` must be a list"),
        (SERVER, "`mcp_servers[0]` needs exactly one of `command` and `url`"),
        (SERVER + 'url = "http://127.0.0.1"\nargs = ["a"]', "`mcp_servers[0].args` goes only with"),
        (SERVER + 'command = "x"\nenv = { KEY = ["secret"] }', "`mcp_servers[0].env.KEY` must be"),
        (SERVER + 'command = "x"\neffect_overrides = { a = "reed" }', 'one of "read", "idem'),
        (SERVER + 'command = "x"\nidempotency_keys = { a = "b..c" }', "has an empty segment"),
        (SERVER + 'command = "no-such-server"', "`no-such-server` is not available"),
        (M + '"\\u001b[2J" = 1', "unknown key `\\u001b[2J`"),
        pytest.param(M + "x = " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param(M + "#" * 9_000_000, "the limit is 8 MB", id="large"),
        (M.encode("utf-16"), "save the file as UTF-8"),
        (b'model = "m"\nname = "caf\xe9"', "line 2 is not UTF-8"),
    ],
)
def test_a_mistake_is_one_line_that_names_the_file_and_the_cause(write, text, message):
    path = write("a.toml", text)
    with pytest.raises(AgentFileError) as caught:
        load_agent(path)
    line = str(caught.value)
    assert message in line
    assert line.startswith(str(path)) and line.isprintable() and "secret" not in line


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"model": "m", "model": "n"}', 'duplicate key "model"'),
        ('{"model": "m",}', "trailing comma"),
        ("[]", "the top level must be a table, but it is a list"),
        ('{"model": null}', "`model` is missing"),
    ],
)
def test_json_is_read_as_strictly(write, text, message):
    with pytest.raises(AgentFileError, match=rf"a\.json.*{message}"):
        load_agent(write("a.json", text))


@pytest.mark.parametrize(
    ("extra", "refusal"),
    [
        ({"system_prompt_path": "p.md"}, "`system_prompt_path` reads a file"),
        ({"output_schema_path": "s.json"}, "`output_schema_path` reads a file"),
        ({"llm": {"base_url": "http://127.0.0.1"}}, "`llm.base_url` chooses a URL"),
        ({"llm": {"base_url_env": "URL"}}, "`llm.base_url_env` names an environment variable"),
        ({"llm": {"api_key_env": "KEY"}}, "`llm.api_key_env` names an environment variable"),
        ({"mcp_servers": [{"command": "x"}]}, "`mcp_servers[0].command` starts a command"),
        ({"mcp_servers": [{"url": "http://127.0.0.1"}]}, "`mcp_servers[0].url` chooses a URL"),
        ({"settings": {"a": [{"url": "http://127.0.0.1"}]}}, "`settings.a[0].url` chooses a URL"),
    ],
)
def test_an_untrusted_definition_cannot_reach_outside_itself(extra, refusal):
    with pytest.raises(AgentFileError) as caught:
        parse_agent(json.dumps({"model": "m"} | extra), "json")
    assert refusal in str(caught.value)


def test_a_trusted_definition_can_and_a_plain_one_needs_no_trust(write, tmp_path):
    write("p.md", "Be brief.")
    text = M + 'system_prompt_path = "p.md"'
    assert parse_agent(text, "toml", base_dir=tmp_path, trusted=True).system_prompt == "Be brief."
    assert parse_agent(TOML.encode(), "toml").hash == SAME_IN_PYTHON.hash


def test_a_refused_value_is_in_no_part_of_the_traceback(write):
    path = write("a.toml", M + "[llm]\napi_key_env = " + repr("sk-" + "hunter2"))
    with pytest.raises(AgentFileError) as caught:
        load_agent(path)
    error = caught.value
    while error:
        assert "hunter2" not in str(error)
        error = error.__context__


def test_fallback_and_history_are_read_and_leave_the_hash_alone():
    for text, history in [('"auto"', "auto"), ('"never"', None), ("9000", 9000)]:
        agent = parse_agent(f'model = "m"\nfallback = "openai:x"\nhistory = {text}', "toml")
        assert (agent.fallback, agent.history, agent.hash) == ("openai:x", history, Agent("m").hash)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        *((f"history = {bad}", "`history` must be") for bad in ('"off"', 20, "false", '"900"')),
        ('fallback = ["a"]', "`fallback` must be"),
        ('handoffs = "billing"', "`handoffs` must be a list"),
        ('handoffs = ["gone.toml"]', "`handoffs`: .*gone.toml: cannot be read"),
        ('handoffs = ["a.toml"]', "a.toml needs a `name`"),
    ],
)
def test_a_bad_fallback_history_or_handoff_is_named(tmp_path, line, problem):
    (tmp_path / "a.toml").write_text(f'model = "m"\n{line}')
    with pytest.raises(AgentFileError, match=problem):
        describe_agent(tmp_path / "a.toml")


def test_an_untrusted_definition_hands_off_by_name_only():
    agent = parse_agent('{"model": "m", "handoffs": ["billing"]}', "json")
    assert agent.hash == Agent("m", handoffs=["billing"]).hash
    with pytest.raises(AgentFileError, match=r"`handoffs\[0\]` reads a file"):
        parse_agent('{"model": "m", "handoffs": ["billing.toml"]}', "json")
