"""A tool that returns `Suspend` with a state is called again with the answer."""

from salvor_core import NOT_PERFORMED, Agent, Suspend, ToolCall, ToolError, flow, tool
from salvor_core.testing import ScriptedModel, calls


def bank(**options):
    ledger, seen = [], []

    @tool(**options)
    async def pay(order: str, call: ToolCall):
        seen.append((call.state, call.answer, call.idempotency_key))
        if call.state is None:
            return Suspend("How much?", {"type": "integer"}, state={"quote": len(seen)})
        if call.answer == 0:
            raise ToolError("nothing to pay")
        if call.answer < 0 and len(seen) == 2:
            raise ConnectionError("lost")
        ledger.append(call.answer)
        return "paid"

    @flow
    async def pays(ctx, order):
        return await ctx.call(pay, order)

    return pays, pay, ledger, seen


async def test_one_approval_and_one_key_cover_both_attempts(runtime):
    pays, _, ledger, seen = bank(approval=True)
    run = await runtime.start(pays, "A1")
    run = await runtime.resume(run.id, {"approved": True})
    run = await runtime.resume(run.id, 5, wait=run.waits[0].id)
    key = seen[0][2]
    assert (run.output, ledger) == ("paid", [5])
    assert seen == [(None, None, key), ({"quote": 1}, 5, key)]


async def test_an_attempt_that_was_not_performed_is_made_again_with_its_answer(runtime):
    pays, pay, ledger, _ = bank(settle_after=0)
    asked = []

    @pay.reconcile
    async def find(order: str, call: ToolCall):
        asked.append(call.answer)
        return NOT_PERFORMED

    run = await runtime.start(pays, "A1")
    run = await runtime.resume(run.id, -5)
    assert (run.output, ledger, set(asked)) == ("paid", [-5], {-5})


async def test_retrying_a_call_that_failed_asks_again(runtime):
    pays, _, ledger, _ = bank()
    run = await runtime.start(pays, "A1")
    run = await runtime.resume(run.id, 0)
    run = await runtime.resume(run.id, wait=run.waits[0].id)
    assert run.waits[0].reason == "How much?"
    run = await runtime.resume(run.id, 5, wait=run.waits[0].id)
    assert (run.output, ledger) == ("paid", [5])


async def test_two_calls_of_one_turn_each_get_their_own_answer(runtime):
    _, pay, ledger, _ = bank()
    model = ScriptedModel([calls("pay", order="A1") + calls("pay", order="A2"), "Done."])
    run = await runtime.start(Agent("m", tools=[pay], client=model), "Pay both.")
    for cents in (1, 2):
        run = await runtime.resume(run.id, cents, wait=run.waits[0].id)
    assert (run.output, ledger) == ("Done.", [1, 2])


async def test_of_two_runs_that_wait_under_one_key_only_one_writes(runtime):
    pays, _, ledger, _ = bank(idempotency_key="order")
    first, second = await runtime.start(pays, "A1"), await runtime.start(pays, "A1")
    assert (await runtime.resume(second.id, 7)).output == "paid"
    assert (await runtime.resume(first.id, 5)).output == "paid"
    assert ledger == [7]
