"""What the model, a flow and a graph get from a server's results and errors."""

import pytest
from documents import call, document

from salvor_core import Agent, Graph, Runtime, flow
from salvor_core.testing import ScriptedModel, calls

PAY = Graph.parse(document(call("step", "pay")))


def text(words):
    return {"type": "text", "text": words}


def rpc_error(code, message="card declined"):
    return {"error": {"code": code, "message": message}}


DECLINED = {"result": {"content": [text("card declined")], "isError": True}}


async def run_agent(runtime, tools, *turns):
    model = ScriptedModel([*turns, "Done."])
    run = await runtime.start(Agent("m", tools=tools.values(), client=model), "Go.")
    return run, [request["messages"][-1]["content"][0] for request in model.requests[1:]]


@pytest.fixture
async def runtime():
    async with Runtime.open("memory://") as runtime:
        yield runtime


@pytest.mark.parametrize(
    ("tool", "reply", "options"),
    [
        ("look", DECLINED, {}),
        ("look", rpc_error(-32603), {}),
        ("edit", DECLINED, {}),
        ("pay", rpc_error(-32601), {}),
        ("pay", rpc_error(-32602), {}),
        ("pay", rpc_error(-32000), {"errors_final": True}),
        ("pay", DECLINED, {"errors_final": True}),
    ],
)
async def test_a_final_error_is_shown_to_the_model_and_not_retried(
    small, runtime, tool, reply, options
):
    closed = {"name": "edit", "inputSchema": {"type": "object"}}
    small.add_tools(closed | {"annotations": {"openWorldHint": False}})
    turns = calls(tool, cents=1, reply=reply), calls(tool, cents=2)
    run, [failed, corrected] = await run_agent(runtime, small.tools(**options), *turns)
    assert failed["is_error"] and "card declined" in failed["content"]
    assert "may have" not in failed["content"] and "is_error" not in corrected
    assert (run.output, small.ledger) == ("Done.", [tool, tool])


@pytest.mark.parametrize("reply", [DECLINED, rpc_error(-32603), rpc_error(-32000)])
async def test_after_any_other_error_an_agents_next_call_waits_for_a_person(small, runtime, reply):
    turns = calls("pay", cents=1, reply=reply), calls("look"), calls("pay", cents=2)
    run, [failed, _] = await run_agent(runtime, small.tools(), *turns)
    assert "card declined" in failed["content"] and "may have acted" in failed["content"]
    assert (run.waits[0].kind, small.ledger) == ("approval", ["pay", "look"])
    assert (await runtime.resume(run.id, {"approved": True})).output == "Done."
    assert small.ledger == ["pay", "look", "pay"]


async def test_such_an_error_stays_in_doubt_in_a_flow_a_graph_and_under_a_key(small):
    tools, input = small.tools(), {"cents": 1, "reply": DECLINED}

    @flow
    async def pays(ctx, _):
        await ctx.call(tools["pay"], **input)

    async with Runtime.open("memory://", tools=tools.values()) as runtime:
        keyed = small.tools(idempotency_keys={"pay": "cents"})
        runs = [await runtime.start(pays, None), await runtime.start(PAY, input)]
        runs.append((await run_agent(runtime, keyed, calls("pay", **input)))[0])
    assert [run.state for run in runs] == ["needs_reconciliation"] * 3
    assert all("card declined" in run.error for run in runs)
    assert small.ledger == ["pay"] * 3


async def test_an_idempotent_tools_error_is_not_retried_and_its_key_is_kept(small, runtime):
    again = calls("put", reply=DECLINED)
    run, [failed, _] = await run_agent(runtime, small.tools(), again, calls("put", reply=DECLINED))
    assert "safe to repeat" in failed["content"]
    intents = [e for e in await runtime.history(run.id) if e.kind == "ToolCallRequested"]
    assert len({intent.payload["idempotency_key"] for intent in intents}) == 1
    assert small.ledger == ["put", "put"]


@pytest.mark.parametrize(
    "reply", [rpc_error(-32000, "Connection closed"), rpc_error(-32001, "Request timed out")]
)
async def test_a_proxys_word_that_the_reply_was_lost_is_no_answer(small, runtime, reply):
    tools = small.tools(errors_final=True)
    run, _ = await run_agent(runtime, tools, calls("pay", cents=1, reply=reply))
    assert run.state == "needs_reconciliation"


SOUND = {"type": "audio", "mimeType": "audio/wav", "data": "UklG"}
LINK = {"type": "resource_link", "name": "a", "uri": "file:///a"}
BLOB = {"type": "resource", "resource": {"uri": "file:///a", "blob": "UklG"}}


@pytest.mark.parametrize(
    ("content", "structured", "shown"),
    [
        ([text("one"), text("two")], {"n": 1}, "one\ntwo"),
        ([], {"n": 1}, '{"n":1}'),
        ([text("")], {"n": 1}, '{"n":1}'),
        ([], None, "(no output)"),
        (
            [SOUND],
            {"content": [SOUND]},
            "[audio/wav content is in the run log, and cannot be shown]",
        ),
        ([BLOB], None, "[binary content is in the run log, and cannot be shown]"),
        (
            [LINK | {"_meta": {"a": 1}}],
            None,
            '{"name":"a","uri":"file:///a","type":"resource_link"}',
        ),
    ],
)
async def test_the_model_gets_one_copy_of_a_result(small, runtime, content, structured, shown):
    result = {"content": content, "_meta": {"host": "only"}}
    reply = {"result": result | ({"structuredContent": structured} if structured else {})}
    _, [seen] = await run_agent(runtime, small.tools(), calls("look", reply=reply))
    assert seen["content"] == shown
