import json

import pytest
from mcp_tools.servers import Small

from salvor_core import Graph, Runtime, SalvorError, hookimpl, tool
from salvor_core.testing import ScriptedModel, calls
from salvor_plugins.agent_files import AgentFileError, load_agent, open_fixture
from salvor_plugins.mcp import stop_servers
from salvor_plugins.mock_model import load_script, serve


@tool(effect="read")
def weather(city: str) -> str:
    return f"rain in {city}"


def script(*contents):
    usage = {"input_tokens": 1, "output_tokens": 1}
    turns = []
    for index, block in enumerate(contents):
        stop = "tool_use" if block["type"] == "tool_use" else "end_turn"
        response = {"id": "r", "model": "m", "role": "assistant", "usage": usage}
        response |= {"content": [block], "stop_reason": stop}
        turns.append({"messages": 2 * index + 1, "response": response})
    return json.dumps({"turns": turns})


DONE = {"type": "text", "text": "Done."}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    (tmp_path / "model.json").write_text(script(DONE))
    (tmp_path / "input.json").write_text('{"order": "A1"}')
    yield tmp_path
    stop_servers()


async def test_a_fixture_runs_real_tools_against_its_script_with_no_key(folder):
    small = Small(folder)
    server = "\n".join(f"{key} = {json.dumps(value)}" for key, value in small.options().items())
    (folder / "agent.toml").write_text(f'model = "openai:gpt-6"\n[[mcp_servers]]\n{server}')
    pay = {"type": "tool_use", "id": "t1", "name": "pay", "input": {"cents": 5}}
    (folder / "model.json").write_text(script(pay, DONE))

    with open_fixture(folder) as (agent, input):
        async with Runtime.open("memory://") as runtime:
            run = await runtime.start(agent, input)

    assert (input, run.output, small.ledger) == ({"order": "A1"}, "Done.", ["pay"])
    assert agent.hash == load_agent(folder / "agent.toml").hash


@pytest.mark.parametrize("name", ["agent.toml", "input.json", "model.json"])
def test_a_fixture_names_the_file_that_it_lacks(folder, name):
    (folder / "agent.toml").write_text('model = "m"')
    (folder / name).unlink()
    with pytest.raises(SalvorError, match=f"{name}.*No such file"), open_fixture(folder):
        pass


async def test_the_variable_for_the_base_url_wins_when_it_is_set(folder, monkeypatch):
    path = folder / "agent.toml"
    path.write_text(
        'model = "llama3.2"\n[llm]\nbase_url = "http://127.0.0.1/unused"\n'
        'base_url_env = "DESK_URL"\nmax_retries = 0\ntimeout_seconds = 30'
    )
    monkeypatch.setenv("DESK_URL", "")
    assert load_agent(path).client.settings.base_url == "http://127.0.0.1/unused"
    monkeypatch.setenv("DESK_URL", "nowhere")
    with pytest.raises(AgentFileError, match="DESK_URL must hold an http"):
        load_agent(path)

    with serve(load_script(folder / "model.json")) as url:
        monkeypatch.setenv("DESK_URL", url)
        agent = load_agent(path)
        async with Runtime.open("memory://") as runtime:
            assert (await runtime.start(agent, "Hello")).output == "Done."
    assert (agent.client.max_retries, agent.client.settings.timeout_seconds) == (0, 30)


@pytest.mark.parametrize(
    ("model", "message"), [("claude-sonnet-5-6", "set DESK_KEY"), ("llama3.2", "no provider")]
)
def test_a_missing_key_or_address_stops_a_run_but_not_loading(folder, monkeypatch, model, message):
    monkeypatch.delenv("ANTHROPIC_BASE_URL", raising=False)
    path = folder / "agent.toml"
    path.write_text(f'model = "{model}"\n[llm]\napi_key_env = "DESK_KEY"\nbase_url_env = "UNSET"')
    client = load_agent(path).client
    with pytest.raises(SalvorError, match=message):
        client.check()


async def test_a_package_ships_an_agent_file_with_one_line(folder):
    (folder / "agent.toml").write_text('name = "desk"\nmodel = "m"\ntools = ["weather"]')

    class Package:
        @hookimpl
        def salvor_agents(self, find_tool):
            return [load_agent(folder / "agent.toml", find_tool=find_tool)]

    model = ScriptedModel([calls("weather", city="Oslo"), "Wet."])
    options = {"tools": [weather], "extra_plugins": [Package()], "client": model}
    async with Runtime.open("memory://", **options) as runtime:
        run = await runtime.start(runtime.catalog.find_agent("desk"), "Weather?")
        assert run.output == "Wet."
        events = await runtime.history(run.id)
    outputs = [event.payload["output"] for event in events if event.kind == "ToolCallCompleted"]
    assert outputs == ["rain in Oslo"]


async def test_the_tools_of_a_loaded_file_serve_a_graph(folder):
    small = Small(folder)
    (folder / "a.json").write_text(json.dumps({"model": "m", "mcp_servers": [small.options()]}))
    node = {"kind": "tool", "payload": {"id": "step", "tool": "pay"}}
    graph = Graph.parse({"schema_version": 1, "nodes": [node], "edges": []})
    async with Runtime.open("memory://") as runtime:
        runtime.catalog.load_agent(folder / "a.json")
        run = await runtime.start(graph, {"cents": 5})
    assert (run.state, small.ledger) == ("completed", ["pay"])


async def test_files_hand_a_conversation_back_and_forth_across_restarts(folder):
    names = ("desk", "billing", "legal")
    for name in names:
        others = json.dumps([f"{other}.toml" for other in names if other != name])
        (folder / f"{name}.toml").write_text(
            f'model = "m"\nname = "{name}"\nsystem_prompt = "{name}"\nhandoffs = {others}'
        )

    def answer(request):
        said = request["messages"][-1]["content"]
        return calls(f"transfer_to_{said}") if said in names else request["system"]

    speakers = []
    for message in ("legal", "Hello?", "billing", "desk"):
        async with Runtime.open(folder / "runs.db", client=ScriptedModel(answer)) as runtime:
            run = await runtime.send(load_agent(folder / "desk.toml"), "c", message)
            speakers.append(run.output)
    assert speakers == ["legal", "legal", "billing", "desk"]
