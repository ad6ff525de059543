"""A model writes fields in the order of the schema, so that order must reach every provider."""

import json

from models.programs import runtime_for
from models.standin import StandIn
from models.vendors import KEY
from pydantic import BaseModel

from salvor_core import Agent, tool


class Verdict(BaseModel):
    reasoning: str
    answer: bool


@tool(effect="read")
def weigh(why: str, draft: Verdict) -> dict[str, int]:
    return {"willow": 9, "alder": 1}


def property_orders(value):
    if isinstance(value, dict) and "properties" in value:
        yield list(value["properties"])
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from property_orders(part)


async def test_schemas_calls_and_results_keep_their_order(vendor, tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL_KEY", KEY)
    verdict = '{"reasoning":"So.","answer":true}'
    turns = [("weigh", f'{{"why":"x","draft":{verdict}}}')], [("salvor_answer", verdict)]
    with StandIn(vendor(*turns)) as server:
        async with runtime_for(vendor.model, server.url, tmp_path) as runtime:
            run = await runtime.start(Agent(vendor.model, tools=[weigh], output_type=Verdict), "?")
    assert run.output == Verdict(reasoning="So.", answer=True)
    last = server.requests[-1]
    orders = list(property_orders(last["tools"]))
    assert orders == [["why", "draft"], ["reasoning", "answer"], ["reasoning", "answer"]]
    sent = json.dumps(last, separators=(",", ":")).replace("\\", "")
    assert f'{{"why":"x","draft":{verdict}}}' in sent and '{"willow":9,"alder":1}' in sent
