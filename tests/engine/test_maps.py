import asyncio

import pytest
from documents import call, document, each, gate, node

from salvor_core import Agent, tool
from salvor_core.testing import ScriptedModel, calls

either_way = pytest.mark.parametrize("concurrency", [1, 3])
PAY = call("w", "pay")


def then_gate(*nodes, label=""):
    """Answering the gate replays all that came before it."""
    return document(*nodes, gate("end"), edges=f"m>end:{label}")


async def test_items_run_together_up_to_the_limit_and_join_in_order(world):
    running, peaks, finished = set(), [], [asyncio.Event() for _ in range(6)]

    @tool(effect="read")
    async def wait(n: int, /) -> int:
        running.add(n)
        peaks.append(len(running))
        if n % 3 < 2 and n < 3:
            await finished[n + 1].wait()
        running.remove(n)
        finished[n].set()
        return n

    items = list(range(6))
    run = await world.start(
        document(each("m", "w", concurrency=3), call("w", "wait")), items, [wait]
    )
    assert (run.output, max(peaks)) == (items, 3)
    assert [joined["index"] for joined in await world.events(run, "MapIterationJoined")] == items


@either_way
async def test_an_empty_list_gives_an_empty_list(world, concurrency):
    assert (await world.start(document(each("m", "w", "$", concurrency), PAY), [])).output == []


@either_way
async def test_resume_redoes_only_the_item_that_failed(world, concurrency):
    world.broken = {"2"}
    run = await world.start(document(each("m", "w", "$", concurrency), PAY), [1, 2, 3, 4])
    assert [wait.kind for wait in run.waits] == ["failure"]
    world.broken = set()
    run = await world.runtime.resume(run.id)
    assert run.output == [{"paid": n} for n in (1, 2, 3, 4)]
    assert sorted(world.paid) == [1, 2, 3, 4]


@either_way
@pytest.mark.parametrize("body", ["w", document(call("a"), call("b", "pay"), concurrency=2)])
async def test_a_collecting_map_yields_each_output_or_failure(world, concurrency, body):
    world.broken = {"2"}
    nodes = [each("m", body, "$", concurrency, on_error="collect"), *([PAY] if body == "w" else [])]
    run = await world.start(then_gate(*nodes), [1, 2, 3])
    first, second, third = run.waits[0].value
    assert (first, third) == ({"output": {"paid": 1}}, {"output": {"paid": 3}})
    assert "cannot pay 2" in second["failure"]["message"]
    assert (await world.answer(run, 1)).state == "completed"


@either_way
async def test_an_item_that_does_not_fit_is_collected_too(world, concurrency):
    body = call("w", "pay", input_schema={"type": "integer"})
    run = await world.start(
        then_gate(each("m", "w", "$", concurrency, on_error="collect"), body), ["x", 1]
    )
    assert run.waits[0].value[0]["failure"]["message"].startswith("node `w` in m[0]: the value")
    assert ((await world.answer(run, 1)).state, world.paid) == ("completed", [1])


@either_way
async def test_one_failure_too_many_parks_the_map(world, concurrency):
    world.broken = {"1", "2"}
    limited = each("m", "w", "$", concurrency, on_error="collect", max_failures=1)
    run = await world.start(document(limited, PAY), [1, 2, 3])
    assert [wait.kind for wait in run.waits] == ["failure"]
    world.broken = set()
    run = await world.runtime.resume(run.id)
    assert sorted(key for item in run.output for key in item) == ["failure", "output", "output"]


@either_way
@pytest.mark.parametrize(
    ("options", "body"),
    [
        ({}, PAY),
        ({}, call("w", input_schema={"minimum": 3})),
        ({"on_error": "collect", "max_failures": 1}, PAY),
    ],
)
async def test_a_failing_map_takes_its_error_edge(world, concurrency, options, body):
    world.broken = {"1", "2"}
    written = then_gate(each("m", "w", "$", concurrency, **options), body, label="error")
    run = await world.start(written, [3, 1, 2])
    assert (run.waits[0].kind, await world.outcomes(run)) == ("gate", {"m": "error"})
    assert (await world.answer(run, 1)).state == "completed"


@either_way
async def test_failures_within_the_limit_do_not_take_the_error_edge(world, concurrency):
    world.broken = {"1"}
    limited = each("m", "w", "$", concurrency, on_error="collect", max_failures=1)
    run = await world.start(then_gate(limited, PAY, label="error"), [1, 2])
    assert [list(item) for item in run.output] == [["failure"], ["output"]]


@either_way
async def test_a_write_that_happened_is_never_collected(world, concurrency):
    body = call("w", "pay", output_schema={"type": "string"})
    run = await world.start(
        document(each("m", "w", "$", concurrency, on_error="collect"), body), [1]
    )
    assert (run.state, world.paid) == ("suspended", [1])


@either_way
async def test_an_item_can_fail_on_its_own_budget(world, concurrency):
    def reply(request):
        return "done" if request["messages"][0]["content"] == "easy" else calls("echo", x=1)

    agent = Agent("scripted", name="solver", tools=world.tools[:1], client=ScriptedModel(reply))
    limits = {"on_error": "collect", "budgets": {"max_steps": 2}, "on_budget": "fail"}
    nodes = each("m", "w", "$", concurrency, **limits), node("agent", "w", agent="solver")
    hard, easy = (await world.start(document(*nodes), ["hard", "easy"], [agent])).output
    assert (hard["failure"]["kind"], easy) == ("budget", {"output": "done"})


async def test_gates_at_depth_wait_side_by_side_and_repeat_nothing(world):
    steps = call("notice", "pay"), gate("ok"), call("done", input={"n": "item", "said": "ok"})
    inner = each("cells", document(*steps, edges="notice>ok ok>done"), concurrency=2)
    run = await world.start(document(each("rows", document(inner), concurrency=2)), [[1, 2], [3]])
    assert len(run.waits) == 3
    while run.waits:
        run = await world.answer(run, -run.waits[-1].value["paid"], wait=-1)
    assert run.output == [[{"n": n, "said": -n} for n in row] for row in ([1, 2], [3])]
    assert sorted(world.paid) == [1, 2, 3]
