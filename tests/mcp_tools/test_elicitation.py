"""A server's questions park the run, and the answers go back in a new recorded attempt."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from documents import call, document
from mcp_tools.servers import connect

from salvor_core import Agent, AnswerRejected, Graph, Runtime
from salvor_core.testing import ScriptedModel, calls
from salvor_plugins.mcp import stop_servers

ASKING = str(Path(__file__).with_name("asking_server.py"))


@pytest.fixture
def bank(small):
    return {"command": sys.executable, "args": [ASKING, str(small.folder)]}


def graph(tool):
    return Graph.parse(document(call("step", tool)))


DRIVER = """
import asyncio, json, sys
from salvor_core import Graph, Runtime

async def main(store, server, graph):
    async with Runtime.open(store, config={"mcp_servers": [json.loads(server)]}) as runtime:
        run = await runtime.start(Graph.parse(graph), {"order": "A1"}, run_id="r-1")
        print(run.state, flush=True)
        await asyncio.Event().wait()

asyncio.run(main(*sys.argv[1:]))
"""


async def test_a_question_outlives_a_kill_of_the_run_and_its_server(small, bank):
    store = str(small.folder / "salvor.db")
    arguments = [store, json.dumps(bank), json.dumps(document(call("step", "refund")))]
    with subprocess.Popen([sys.executable, "-c", DRIVER, *arguments], stdout=-1) as process:
        state = process.stdout.readline()
        process.kill()
    assert (state, small.ledger) == (b"suspended\n", [])

    async with Runtime.open(store, config={"mcp_servers": [bank]}) as runtime:
        [wait] = (await runtime.get("r-1")).waits
        assert wait.kind == "tool" and "asks: How much for A1?" in wait.reason
        for wrong in ({"cents": "many"}, {"cents": 5, "approved": False}, "yes", None, True):
            with pytest.raises(AnswerRejected):
                await runtime.resume("r-1", wrong)
        run = await runtime.resume("r-1", {"cents": 500})
    assert (run.output["content"][0]["text"], small.ledger) == ("refunded 500", ["A1:500"])


async def test_the_answer_goes_back_with_the_state_and_the_same_key(small):
    form = {"type": "object", "properties": {"sure": {"type": "boolean"}}}
    request = {"method": "elicitation/create", "params": {"message": "Sure?"}}
    request["params"]["requestedSchema"] = form
    asks = {"resultType": "input_required", "inputRequests": {"q": request}, "requestState": "s-1"}
    async with Runtime.open("memory://", tools=small.tools("modern").values()) as runtime:
        run = await runtime.start(graph("pay"), {"cents": 5, "first": {"result": asks}})
        run = await runtime.resume(run.id, {"sure": True})
        events = await runtime.history(run.id)
    sent = run.output["structuredContent"]["params"]
    assert sent["requestState"] == "s-1"
    assert sent["inputResponses"] == {"q": {"action": "accept", "content": {"sure": True}}}
    keys = [e.payload["idempotency_key"] for e in events if e.kind == "ToolCallRequested"]
    assert keys == [sent["_meta"]["salvor/idempotencyKey"]] * 2


async def test_a_server_that_is_still_at_work_is_asked_again_with_no_wait(small):
    busy = {"result": {"resultType": "input_required", "requestState": "s-1"}}
    async with Runtime.open("memory://", tools=small.tools("modern").values()) as runtime:
        run = await runtime.start(graph("pay"), {"cents": 5, "first": busy})
    assert run.output["structuredContent"]["params"]["requestState"] == "s-1"


@pytest.mark.parametrize(
    ("asked", "message"),
    [({"method": "roots/list"}, "wants `roots/list`"), ({"method": 7}, "is not valid MCP")],
)
async def test_a_request_that_cannot_be_answered_is_an_error_and_no_result(small, asked, message):
    asks = {"result": {"resultType": "input_required", "inputRequests": {"q": asked}}}
    async with Runtime.open("memory://", tools=small.tools("modern").values()) as runtime:
        run = await runtime.start(graph("pay"), {"cents": 5, "first": asks})
    assert run.state == "needs_reconciliation" and message in run.error


async def test_questions_come_together_or_in_turn_and_a_changed_one_is_asked_again(small, bank):
    async with Runtime.open("memory://", tools=connect(**bank, mode="modern").values()) as runtime:
        run = await runtime.start(graph("together"), {"order": "A1"})
        amount, memo = run.waits[0].input_schema["required"]
        await runtime.resume(run.id, {amount: {"cents": 1}, memo: {"text": "hi"}})

        run = await runtime.start(graph("in_turn"), {"order": "A2"})
        run = await runtime.resume(run.id, {"cents": 2})
        assert "Any memo for 2?" in run.waits[0].reason
        changed = await runtime.start(graph("refund"), {"order": "A3"})
        stop_servers()
        await runtime.resume(run.id, {"text": "late"}, wait=run.waits[0].id)

        (small.folder / "changed").touch()
        changed = await runtime.resume(changed.id, {"cents": 3})
        assert "It has changed." in changed.waits[0].reason
    assert small.ledger == ["A1:1:hi", "A2:late"]


async def test_an_answered_write_with_no_reply_is_in_doubt_and_a_refusal_is_passed_on(small, bank):
    tools = connect(**bank, mode="modern", errors_final=True).values()
    model = ScriptedModel([calls("refund", order="A1"), calls("refund", order="A2"), "Done."])
    async with Runtime.open("memory://") as runtime:
        run = await runtime.start(Agent("m", tools=tools, client=model), "Refund.")
        run = await runtime.resume(run.id, "decline")
        told = model.requests[1]["messages"][-1]["content"][0]
        assert told["is_error"] and "decline" in told["content"]
        run = await runtime.resume(run.id, {"cents": 13}, wait=run.waits[0].id)
    assert (run.state, small.ledger) == ("needs_reconciliation", ["A2:13"])


async def test_the_handshake_protocols_give_no_answer_but_can_wait_for_a_visit(small, bank):
    tools = connect(**bank, mode="legacy").values()
    async with Runtime.open("memory://", tools=tools) as runtime:
        run = await runtime.start(graph("held_open"), {})
        assert run.state == "needs_reconciliation"
        assert "does not hold a request open" in run.error
        run = await runtime.start(graph("linked"), {})
        assert "https://bank.example/link" in run.waits[0].reason
        (small.folder / "linked").touch()
        assert (await runtime.resume(run.id, "accept")).state == "completed"
    assert small.ledger == ["linked"]
