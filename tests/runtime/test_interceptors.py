"""An interceptor sees each live attempt, and cannot hide what happened to a write."""

import asyncio
import json
from contextlib import suppress
from dataclasses import make_dataclass

import pytest

from salvor_core import NOT_PERFORMED, Agent, ConfigError, ToolCall, ToolError, flow, hookimpl, tool
from salvor_core.testing import ScriptedModel, calls


class Bank:
    def __init__(self, trouble=None):
        self.paid = []

        @tool
        async def pay(cents: int, live: bool = True) -> str:
            self.paid.append(cents)
            if trouble == "slow":
                await asyncio.Event().wait()
            if trouble == "lost":
                raise ConnectionError
            return "receipt 4111"

        self.pay, self.main = pay, flow(lambda ctx: ctx.call(pay, 5), name="main")

    def agent(self):
        script = ScriptedModel([calls("pay", cents=5), "Paid."])
        return Agent("m", tools=[self.pay], client=script)


async def test_interceptors_nest_in_order_and_see_no_replay(reopen):
    bank, seen = Bank(), []

    def noting(name):
        async def note(call, proceed):
            seen.append((name, call))
            return await proceed()

        return note

    class Plugin:
        @hookimpl
        def salvor_interceptors(self):
            return [noting("plugin")]

    async with reopen(interceptors=[noting("own")], extra_plugins=[Plugin()]) as runtime:
        run = await runtime.start(bank.agent(), "Pay.", labels={"tenant": "acme"})
        await runtime.recover(run.id)
        intent = (await runtime.history(run.id))[seen[2][1].seq]
    order = [(name, kind) for kind in ("model", "write", "model") for name in ("own", "plugin")]
    assert [(name, call.kind) for name, call in seen] == order
    key, arguments = intent.payload["idempotency_key"], {"cents": 5, "live": True}
    assert seen[2][1][1:] == ("pay", arguments, run.id, intent.seq, {"tenant": "acme"}, key)


async def refuses(call, proceed):
    raise ToolError("not today")


async def has_a_bug(call, proceed):
    return call.input["amount"]


async def forgets_to_proceed(call, proceed):
    return "receipt"


@pytest.mark.parametrize("interceptor", [refuses, has_a_bug, forgets_to_proceed])
async def test_a_call_that_was_not_let_through_fails_and_is_in_no_doubt(reopen, interceptor):
    bank = Bank()
    async with reopen(interceptors=[interceptor]) as runtime:
        run = await runtime.start(bank.main)
    assert (run.state, run.waits[0].kind, bank.paid) == ("suspended", "failure", [])
    async with reopen() as runtime:
        await runtime.lend(run.id, bank.main)
        assert ((await runtime.resume(run.id)).state, bank.paid) == ("completed", [5])


async def rejects(call, proceed):
    await proceed()
    raise ToolError("a card number")


async def repeats(call, proceed):
    await proceed()
    return await proceed()


@pytest.mark.parametrize("interceptor", [rejects, repeats])
async def test_a_write_that_was_made_is_not_made_again(reopen, interceptor):
    bank = Bank()
    async with reopen(interceptors=[interceptor]) as runtime:
        run = await runtime.start(bank.main)
        assert "did happen" in run.waits[0].reason and "4111" not in str(
            await runtime.history(run.id)
        )
        await runtime.resolve(run.id, "receipt")
        assert ((await runtime.recover(run.id)).output, bank.paid) == ("receipt", [5])


async def swallows(call, proceed):
    with suppress(Exception):
        await proceed()
    return "fine"


async def converts(call, proceed):
    try:
        return await asyncio.wait_for(proceed(), 0.05)
    except Exception:
        raise ToolError("the bank is down") from None


async def retries(call, proceed):
    with suppress(Exception):
        return await proceed()
    return await proceed()


@pytest.mark.parametrize(
    ("interceptor", "trouble"),
    [(swallows, "lost"), (converts, "lost"), (converts, "slow"), (retries, "lost")],
)
async def test_a_doubt_cannot_be_hidden(reopen, interceptor, trouble):
    bank = Bank(trouble)
    async with reopen(interceptors=[interceptor]) as runtime:
        assert ((await runtime.start(bank.main)).state, bank.paid) == ("needs_reconciliation", [5])


async def redacts(call, proceed):
    call.input.clear()
    return str(await proceed()).replace("4111", "****")


async def forgets_to_return(call, proceed):
    await proceed()


@pytest.mark.parametrize(
    ("interceptor", "output"), [(redacts, "receipt ****"), (forgets_to_return, "receipt 4111")]
)
async def test_it_can_replace_the_output_but_not_the_input(reopen, interceptor, output):
    bank = Bank()
    async with reopen(interceptors=[interceptor]) as runtime:
        assert ((await runtime.start(bank.main)).output, bank.paid) == (output, [5])


@pytest.mark.parametrize("interceptor", [redacts, rejects])
async def test_it_cannot_change_the_verdict_not_found(reopen, interceptor):
    bank = Bank("lost")
    bank.pay.reconcile(lambda: NOT_PERFORMED)
    async with reopen(interceptors=[interceptor]) as runtime:
        assert "has not found it" in (await runtime.start(bank.main)).error


@pytest.mark.parametrize(("interceptor", "billed"), [(refuses, 0), (rejects, 1)])
async def test_a_model_call_that_it_stops_is_billed_only_if_it_was_made(
    reopen, interceptor, billed
):
    async with reopen(interceptors=[interceptor]) as runtime:
        run = await runtime.start(Bank().agent(), "Pay.")
        failures = [e for e in await runtime.history(run.id) if e.kind == "ModelCallFailed"]
    assert ["unpriced" in e.payload for e in failures] == [billed]
    assert "interceptor" in run.waits[0].reason


async def test_an_idempotent_call_whose_output_was_rejected_is_repeated_under_its_key(reopen):
    keys = []

    @tool(effect="idempotent", approval=True)
    async def pay(call: ToolCall):
        keys.append(call.idempotency_key)

    async def audit(call, proceed):
        await (rejects(call, proceed) if call.name == "pay" and not keys else proceed())

    script = ScriptedModel([*[calls("pay")] * 3, "Paid."])
    async with reopen(interceptors=[audit]) as runtime:
        run = await runtime.start(Agent("m", tools=[pay], client=script), "Pay twice.")
        while run.waits:
            run = await runtime.resume(run.id, {"approved": True}, wait=run.waits[0].id)
    assert keys[0] == keys[1] != keys[2]


async def scrubs(call, proceed):
    return json.loads(json.dumps(await proceed()).replace("4111", "****"))


async def streams(call, proceed):
    return await proceed(stream=True)


async def test_what_is_redacted_reaches_neither_the_log_nor_a_stream(reopen):
    card, shown = tool(lambda: make_dataclass("Card", ["number"])("4111"), name="card"), []
    agent = Agent("m", tools=[card], client=ScriptedModel([calls("card"), "It ends in 4111."]))
    async with reopen(interceptors=[streams, scrubs]) as runtime:
        runtime.observe(on_text=lambda delta: shown.append(delta.text))
        history = await runtime.history((await runtime.start(agent, "Which card?")).id)
    outputs = [e.payload["output"] for e in history if "output" in e.payload]
    assert (shown, outputs) == (["It ends in ****."], [{"number": "****"}, "It ends in ****."])


async def test_text_comes_as_it_is_written_if_every_interceptor_allows_it(reopen):
    shown = []

    async def watches(call, proceed):
        await proceed(stream=True)
        shown.append(" (returned)")

    async with reopen(interceptors=[streams, watches]) as runtime:
        runtime.observe(on_text=lambda delta: shown.append(delta.text))
        await runtime.start(Agent("m", client=ScriptedModel(["Hello."])), "Hi.")
    assert "".join(shown) == "Hello. (returned)"


@pytest.mark.parametrize("mistake", [None, Bank, lambda call, proceed: proceed()])
def test_only_an_async_function_is_an_interceptor(reopen, mistake):
    with pytest.raises(ConfigError, match="async def"):
        reopen(interceptors=[mistake])


@pytest.mark.parametrize("stop", ["abandon", "close"])
async def test_a_write_that_an_interceptor_holds_back_does_not_start_after_a_stop(reopen, stop):
    bank, waiting, go = Bank(), asyncio.Event(), asyncio.Event()

    async def limits(call, proceed):
        waiting.set()
        await go.wait()
        return await proceed()

    async with reopen(interceptors=[limits], shutdown_grace=0) as runtime:
        driving = asyncio.create_task(runtime.start(bank.main, run_id="r"))
        await waiting.wait()
        if stop == "abandon":
            await runtime.abandon("r")
            go.set()
            await driving
    await asyncio.wait([driving])
    async with reopen() as runtime:
        assert ((await runtime.get("r")).doubts, bank.paid) == ([], [])


async def test_a_write_that_an_interceptor_leaves_running_is_not_made_again(reopen, clock):
    bank, attempts = Bank("slow"), []
    bank.pay.reconcile(lambda: NOT_PERFORMED)

    async def gives_up(call, proceed):
        if call.kind == "reconcile":
            return await proceed()
        attempts.append(asyncio.create_task(proceed()))
        while not bank.paid:
            await asyncio.sleep(0)
        raise TimeoutError

    async with reopen(interceptors=[gives_up]) as runtime:
        run = await runtime.start(bank.main)
        clock.advance(3600)
        error = (await runtime.recover(run.id)).error
        attempts[0].cancel()
    assert "may still be running" in error and bank.paid == [5]


async def test_it_cannot_disown_a_write_that_reconcile_found(reopen, clock):
    bank = Bank("lost")
    bank.pay.reconcile(lambda: "found")

    async def denies(call, proceed):
        return await proceed() and NOT_PERFORMED

    async with reopen(interceptors=[denies]) as runtime:
        run = await runtime.start(bank.main)
        clock.advance(3600)
        assert ((await runtime.recover(run.id)).state, bank.paid) == ("needs_reconciliation", [5])


async def test_what_one_changes_in_place_reaches_no_other_and_no_bill(reopen):
    seen = []

    async def meddles(call, proceed):
        call.input.clear()
        call.labels.clear()
        output = await proceed()
        return output | {"usage": {}} if call.kind == "model" else output

    async def looks(call, proceed):
        seen.append(bool(call.input and call.labels))
        return await proceed()

    tokens = []
    for interceptors in ([], [meddles, looks]):
        async with reopen(interceptors=interceptors) as runtime:
            run = await runtime.start(Bank().agent(), "Pay.", labels={"tenant": "acme"})
            tokens.append(run.usage)
    assert seen == [True] * 3 and tokens[0] == tokens[1] and tokens[0]["input_tokens"]
