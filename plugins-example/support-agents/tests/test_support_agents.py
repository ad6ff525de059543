import asyncio

from salvor_core import Runtime


def ask(agent_name, input):
    """The agent is found through this package's entry point, and its tool through another's."""

    async def start():
        async with Runtime.open("memory://") as runtime:
            return await runtime.start(agent_name, input)

    return asyncio.run(start()).output


def test_triage_refunds_the_broken_items_at_the_orders_prices():
    decision = ask("support-triage", {"order_id": "A-1001", "message": "The mug is broken."})
    assert decision == {"refund": True, "items": [{"item": "mug", "cents": 1200}]}


def test_triage_refunds_nothing_for_an_unknown_order():
    decision = ask("support-triage", {"order_id": "Z-9", "message": "The mug is broken."})
    assert decision == {"refund": False, "items": []}


def test_the_reply_adds_up_the_refunds():
    refunds = [{"item": "mug", "cents": 1200}, {"item": "vase", "cents": 3000}]
    assert "$42.00" in ask("support-reply", {"refunds": refunds})
