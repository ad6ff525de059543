"""MCP tools in recorded runs."""

import json
import subprocess
import sys

import pytest
from mcp_tools.servers import is_running, wait_until

from salvor_core import Agent, Graph, Runtime
from salvor_core.testing import ScriptedModel, calls


def one_step(tool):
    node = {"kind": "tool", "payload": {"id": "step", "tool": tool}}
    return {"schema_version": 1, "nodes": [node], "edges": []}


@pytest.mark.parametrize(("then", "cause"), [("exit", "exited"), ("ignore", "did not answer")])
async def test_a_write_without_a_reply_is_made_once_and_left_in_doubt(small, then, cause):
    tools = small.tools(timeout_seconds=1 if then == "ignore" else 60)
    model = ScriptedModel([calls("pay", cents=5, then=then), "Paid."])
    async with Runtime.open("memory://") as runtime:
        run = await runtime.start(Agent("m", tools=tools.values(), client=model), "Pay.")
        assert run.state == "needs_reconciliation"
        assert cause in run.error and "effect_overrides" in run.error

        await runtime.resolve(run.id, output={"content": [{"type": "text", "text": "ok"}]})
        assert (await runtime.recover(run.id)).output == "Paid."
    wait_until(lambda: small.ledger)
    assert small.ledger == ["pay"]


async def test_a_read_without_a_reply_is_tried_again_on_a_new_server(small):
    model = ScriptedModel([calls("look", then="exit"), "I could not look."])
    async with Runtime.open("memory://") as runtime:
        run = await runtime.start(Agent("m", tools=small.tools().values(), client=model), "Look.")
    assert run.output == "I could not look."
    assert (small.ledger, len(small.starts)) == (["look"] * 3, 3)


async def test_configured_servers_serve_graphs_with_approval_and_declared_keys(small):
    server = small.options() | {"approval": ["pay"], "idempotency_keys": {"pay": "order"}}
    async with Runtime.open("memory://", config={"mcp_servers": [server]}) as runtime:
        for made in ([], ["pay"]):
            run = await runtime.start(Graph.parse(one_step("pay")), {"cents": 5, "order": "A1"})
            assert (run.state, small.ledger) == ("suspended", made)
            run = await runtime.resume(run.id, {"approved": True})
            sent = run.output["structuredContent"]["params"]
            assert sent["_meta"] == {"salvor/idempotencyKey": "pay:A1"}
    assert small.ledger == ["pay"]


DRIVER = """
import asyncio, json, sys
from salvor_core import Graph, Runtime

async def main(store, command, graph):
    async with Runtime.open(store, config={"mcp_servers": [{"command": command}]}) as runtime:
        await runtime.start(Graph.parse(graph), {"cents": 5, "then": "hang"}, run_id="r-1")

asyncio.run(main(*sys.argv[1:]))
"""


async def test_a_killed_runtime_takes_its_servers_along_and_leaves_the_write_in_doubt(
    small, wrapper
):
    store, document = str(small.folder / "salvor.db"), json.dumps(one_step("pay"))
    with subprocess.Popen([sys.executable, "-c", DRIVER, store, wrapper, document]) as process:
        try:
            wait_until(lambda: small.ledger)
            assert [is_running(pid) for pid in small.family] == [True] * 4
        finally:
            process.kill()
    wait_until(lambda: not any(map(is_running, small.family)))

    async with Runtime.open(store) as runtime:
        assert (await runtime.get("r-1")).state == "needs_reconciliation"
    assert small.ledger == ["pay"]


async def test_key_labels_keep_two_tenants_keys_apart(small):
    tools = small.tools(idempotency_keys={"pay": "cents"}, key_labels=["tenant"])
    async with Runtime.open("memory://", tools=tools.values()) as runtime:
        graph = Graph.parse(one_step("pay"))
        for tenant in ("acme", "globex", "acme"):
            await runtime.start(graph, {"cents": 5}, labels={"tenant": tenant})
        assert "no such label" in (await runtime.start(graph, {"cents": 5})).error
    assert small.ledger == ["pay", "pay"]
