"""Agent files that name one MCP server, or two with a tool of one name."""

import json

import pytest
from commands import Salvor
from documents import call, document
from mcp_tools.servers import Small


@pytest.fixture
def graph_run(tmp_path):
    """Runs a graph that calls `pay`, with one agent file for each of these servers."""
    salvor = Salvor(tmp_path)

    def run(*servers, code=0):
        (tmp_path / "graph.json").write_text(json.dumps(document(call("step", "pay"))))
        arguments = ["graph", "run", "graph.json", "--input", '{"cents": 5}']
        for index, server in enumerate(servers):
            agent = {"model": "m", "name": f"desk{index}", "mcp_servers": [server]}
            (tmp_path / f"{index}.json").write_text(json.dumps(agent, default=str))
            arguments += ["--agent", f"{index}.json"]
        return salvor(*arguments, code=code)

    yield run
    salvor.close()


def test_agent_files_that_name_one_server_share_its_tools(small, graph_run):
    graph_run(small.options(), small.options() | {"only": ["pay"]})
    assert small.ledger == ["pay"]


@pytest.mark.parametrize("differs", ["server", "approval"])
def test_tools_that_differ_clash_only_where_a_graph_names_them(small, graph_run, tmp_path, differs):
    (tmp_path / "other").mkdir()
    other = Small(tmp_path / "other")
    second = other.options() if differs == "server" else small.options() | {"approval": True}
    refusal = graph_run(small.options(), second, code=1).stderr
    assert "desk0" in refusal and "desk1" in refusal
    assert small.ledger == other.ledger == []
    graph_run(small.options(), second | {"only": ["look"], "approval": False})
    assert (small.ledger, other.ledger) == (["pay"], [])
