"""One tool of each effect."""

from salvor_core import NOT_PERFORMED, Tool, ToolCall, ToolError, tool

from .ledger import Ledger

SAMPLE_ORDERS = {  # What each item cost, in cents.
    "A-1001": {"lamp": 4500, "mug": 1200, "vase": 3000, "rug": 9900},
    "A-1002": {"kettle": 3900},
}


def make_tools(ledger: Ledger) -> list[Tool]:
    @tool(effect="read")
    def find_order(order_id: str) -> dict[str, int]:
        """Find what each item of an order cost, in cents."""
        if order_id not in SAMPLE_ORDERS:
            raise ToolError(f"there is no order {order_id}", retry=False)
        return SAMPLE_ORDERS[order_id]

    @tool(effect="write")
    def refund_item(order_id: str, item: str, cents: int, call: ToolCall) -> dict[str, object]:
        """Refund one item of an order.

        Args:
            cents: The amount, at most what the item cost.
        """
        if not 0 < cents <= find_order(order_id).get(item, 0):
            # ToolError promises that nothing happened, so it comes before the ledger is touched.
            raise ToolError(f"order {order_id} has no {item} that cost {cents} cents or more")
        ledger.record(call.idempotency_key, kind="refund", order=order_id, item=item, cents=cents)
        return {"item": item, "cents": cents}

    @refund_item.reconcile
    def find_refund(item: str, cents: int, call: ToolCall) -> object:
        """After a crash in the middle of a refund, ask the provider whether it went out."""
        return {"item": item, "cents": cents} if ledger.has(call.idempotency_key) else NOT_PERFORMED

    @tool(effect="idempotent")
    def email_customer(to: str, text: str, call: ToolCall) -> dict[str, str]:
        """Send the customer an email."""
        if not ledger.has(call.idempotency_key):  # A repeat comes with the same key.
            ledger.record(call.idempotency_key, kind="email", to=to, text=text)
        return {"to": to, "text": text}

    return [find_order, refund_item, email_customer]
