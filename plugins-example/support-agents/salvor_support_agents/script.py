"""The scripted model's turns. These are fixed rules, not a language model, so they need no key."""

import json
from typing import Any

from salvor_core.testing import calls

Request = dict[str, Any]


def look_up_the_order(request: Request) -> object:
    return calls("find_order", order_id=_task(request).get("order_id", "(none given)"))


def decide(request: Request) -> object:
    """Refund each item that the message names, if it has the word "broken"."""
    result = request["messages"][-1]["content"][0]
    prices = {} if result.get("is_error") else json.loads(result["content"])
    message = str(_task(request).get("message")).lower()
    broken = [item for item in prices if item in message and "broken" in message]
    items = [{"item": item, "cents": prices[item]} for item in broken]
    return calls("salvor_answer", refund=bool(items), items=items)


def write_reply(request: Request) -> str:
    if not (refunds := _task(request).get("refunds")):
        return "We could not find anything to refund."
    dollars = sum(refund["cents"] for refund in refunds) / 100
    return f"We have refunded ${dollars:.2f} for your {', '.join(r['item'] for r in refunds)}."


def _task(request: Request) -> dict[str, Any]:
    """An input that is an object reaches a model as JSON text. The script reads no other kind."""
    try:
        return dict(json.loads(request["messages"][0]["content"]))
    except (TypeError, ValueError):
        return {}
