import asyncio
import json

import pytest
from salvor_refund_tools.ledger import Ledger
from salvor_refund_tools.tools import make_tools

from salvor_core import NOT_PERFORMED, ConfigError, Graph, Runtime, ToolCall

LAMP = {"order_id": "A-1001", "item": "lamp", "cents": 4500}


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    monkeypatch.delenv("REFUND_LEDGER", raising=False)
    return Ledger(tmp_path / "ledger.jsonl")


def run_tool(name, input, ledger_path):
    """Run a graph of one node, whose tool is found through this package's entry point."""
    node = {"kind": "tool", "payload": {"id": "only", "tool": name}}
    graph = Graph.parse({"schema_version": 1, "nodes": [node], "edges": []})
    config = {"refund_tools": {"ledger": str(ledger_path)}}

    async def start():
        async with Runtime.open("memory://", config=config) as runtime:
            return await runtime.start(graph, input)

    return asyncio.run(start())


def test_a_refund_is_written_to_the_configured_ledger(ledger):
    run = run_tool("refund_item", LAMP, ledger.path)
    assert run.output == {"item": "lamp", "cents": 4500}
    assert json.loads(ledger.path.read_text())["cents"] == 4500


def test_a_refund_of_more_than_was_paid_changes_nothing(ledger):
    run = run_tool("refund_item", LAMP | {"cents": 4501}, ledger.path)
    assert "no lamp that cost 4501 cents" in run.error
    assert ledger.entries() == []


def test_a_bad_setting_is_reported_before_the_run_starts(tmp_path, ledger):
    with pytest.raises(ConfigError, match="REFUND_LEDGER"):
        run_tool("refund_item", LAMP, tmp_path / "missing" / "ledger.jsonl")


def test_reconcile_finds_only_the_refund_that_went_out(ledger):
    _, refund_item, _ = make_tools(ledger)
    output = refund_item(**LAMP, call=ToolCall(idempotency_key="sent"))
    assert asyncio.run(refund_item.probe(LAMP, ToolCall(idempotency_key="sent"))) == output
    assert asyncio.run(refund_item.probe(LAMP, ToolCall(idempotency_key="lost"))) is NOT_PERFORMED


def test_an_email_that_is_repeated_under_its_key_goes_out_once(ledger):
    *_, email_customer = make_tools(ledger)
    for key in ("first", "first", "second"):
        email_customer("customer@example.com", "Hello.", ToolCall(idempotency_key=key))
    assert [entry["key"] for entry in ledger.entries()] == ["first", "second"]
