"""A tool that is wrapped, given a tenant or renamed keeps what made it safe."""

import functools

import pytest

from salvor_core import NOT_PERFORMED, ToolCall, flow, tool


def logged(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


WRAPPINGS = {
    "again": lambda pay: tool(pay, timeout=60),
    "wraps": lambda pay: tool(logged(pay)),
    "partial": lambda pay: tool(functools.partial(pay, bank="b")),
    "both": lambda pay: tool(logged(functools.partial(pay, bank="b")), name="pay"),
}


def calling(pay):
    return flow(lambda ctx: ctx.call(pay, invoice="I-1"), name="main")


@pytest.mark.parametrize("wrapping", WRAPPINGS)
async def test_a_wrapped_tool_keeps_its_approval_key_and_reconcile(runtime, wrapping):
    paid = []

    @tool(approval=lambda bank: bank == "b", idempotency_key="invoice")
    def pay(invoice: str, bank: str = "b") -> str:
        paid.append(invoice)
        raise ConnectionError

    pay.reconcile(lambda invoice, bank: f"found at {bank}" if paid else NOT_PERFORMED)
    for _ in range(2):
        run = await runtime.start(calling(WRAPPINGS[wrapping](pay)))
        assert (await runtime.resume(run.id, {"approved": True})).output == "found at b"
    assert paid == ["I-1"]


async def test_a_key_function_gets_what_a_partial_has_fixed(runtime):
    @tool(idempotency_key=lambda tenant, invoice: f"{tenant}/{invoice}")
    def pay(tenant: str, invoice: str) -> str:
        return tenant

    for tenant in ("acme", "globex"):
        assert (await runtime.start(calling(tool(functools.partial(pay, tenant))))).output == tenant


async def test_a_key_can_be_scoped_by_a_label(runtime):
    paid = []

    @tool(idempotency_key=lambda invoice, call: f"{call.labels['tenant']}/{invoice}")
    def pay(invoice: str, call: ToolCall) -> None:
        paid.append(call.idempotency_key)

    for tenant in ("acme", "globex", "acme"):
        await runtime.start(calling(pay), labels={"tenant": tenant})
    assert paid == ["acme/I-1", "globex/I-1"]
    assert "KeyError" in (await runtime.start(calling(pay))).waits[0].reason


async def test_a_plain_call_from_another_tool_does_not_skip_a_declared_key(runtime):
    paid = []
    once = tool(lambda invoice: paid.append(invoice), name="once", idempotency_key="invoice")
    run = await runtime.start(calling(tool(lambda invoice: once(invoice), name="outer")))
    assert "has an idempotency key" in run.error and not paid


async def test_a_key_cannot_depend_on_the_rest_of_the_call(runtime):
    pay = tool(lambda invoice: 1 / 0, name="pay", idempotency_key=lambda call: f"k{call.run_id}")
    assert "not on `call.run_id`" in (await runtime.start(calling(pay))).waits[0].reason
