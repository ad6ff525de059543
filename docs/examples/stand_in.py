"""Scripted stand-ins for a model, and made-up data, so that the examples run with no key.

No model is involved here. Set REAL_MODEL=1 and ANTHROPIC_API_KEY to use one, which costs money.
"""

import asyncio
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any
from unittest.mock import patch

from salvor_core.testing import ScriptedModel, calls
from salvor_plugins.mock_model import Script, serve

REAL_MODEL = os.environ.get("REAL_MODEL") == "1"

ORDERS = {"A1": 1900, "B2": 24_000}
COMPLAINTS = {
    "billing": "I was charged twice.",
    "delivery": "My parcel has not come.",
    "technical": "The app will not start.",
}


def shop_database() -> str:
    """The URL of a shop where the customer `c1` has two orders."""
    with closing(sqlite3.connect("shop.db")) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS orders (id PRIMARY KEY, customer, cents)")
        db.execute("CREATE TABLE IF NOT EXISTS refunds (key, order_id, cents)")
        db.executemany("INSERT OR IGNORE INTO orders VALUES (?, 'c1', ?)", ORDERS.items())
    return "sqlite+aiosqlite:///shop.db"


def support() -> ScriptedModel | None:
    """Refunds the order that a message names, and lists the orders if it names none."""

    async def answer(request: dict[str, Any]) -> object:
        await asyncio.sleep(0.1)
        said = request["messages"][-1]["content"]
        if not isinstance(said, str):
            return f"{'Sorry' if said[0].get('is_error') else 'Done'}: {said[0]['content']}"
        if order := re.search("|".join(ORDERS), said):
            refund = calls("refund", order_id=order[0], cents=ORDERS[order[0]])
            return [f"I will refund {order[0]}. ", refund]
        return calls("list_orders")

    return None if REAL_MODEL else ScriptedModel(answer)


def tickets(count: int) -> list[str]:
    """One in every thousand is of a kind that the stand-in refuses."""
    complaints = list(COMPLAINTS.values())
    return [f"#{n}: {'(spam)' if n % 1000 == 7 else complaints[n % 3]}" for n in range(count)]


class TriageScript(Script):
    def answer(self, request: Any, body: bytes) -> Any:
        reply: dict[str, Any] = {"content": [], "stop_reason": "refusal"}
        for team, complaint in COMPLAINTS.items():
            if complaint.encode() in body:
                [call] = calls("salvor_answer", team=team, urgency=3)
                reply = {"content": [call | {"id": "toolu_1"}], "stop_reason": "tool_use"}
        return reply | {"usage": {"input_tokens": 600, "output_tokens": 40}}


@contextmanager
def triage_server() -> Iterator[None]:
    """Points the real Anthropic client, rate limit and all, at a scripted server on loopback."""
    if REAL_MODEL:
        yield
    else:
        with serve(TriageScript(())) as url, patch.dict(os.environ, ANTHROPIC_BASE_URL=url):
            yield


def team() -> ScriptedModel | None:
    """Plays the supervisor, the researcher and the publisher, and knows them by their tools."""

    def answer(request: dict[str, Any]) -> object:
        tool, messages = request["tools"][0]["name"], request["messages"]
        said = messages[-1]["content"]
        said = said if isinstance(said, str) else said[0]["content"]
        turns: list[object]
        if tool == "read_status":
            turns = [calls(tool, service="checkout"), said]
        elif tool == "post":
            turns = [calls(tool, text=said), f"The notice: {said}"]
        else:
            turns = [calls("researcher", input=said), calls("publisher", input=said), said]
        return turns[len(messages) // 2]

    return None if REAL_MODEL else ScriptedModel(answer)
