"""A mapping keeps its order, and no hash depends on it."""

from pydantic import BaseModel

from salvor_core import Agent, flow, hash_value, tool
from salvor_core.testing import ScriptedModel, calls
from salvor_core.values import Typed, canonical_json, clone, same_json, sort_keys, to_json

RANKING = {"willow": 9, "maple": 2**70, "alder": 1}


class Zone(BaseModel):
    inner: "Zone | None"


class Area(BaseModel):
    parts: "list[Area]"


class Verdict(BaseModel):
    zone: Zone
    area: Area


def test_only_hashes_and_comparisons_sort():
    assert list(clone(to_json([RANKING]))[0]) == list(RANKING)
    assert list(ordered := sort_keys(RANKING)) == ["alder", "maple", "willow"]
    assert hash_value(ordered) == hash_value(RANKING) and same_json(ordered, RANKING)


def test_a_schema_keeps_its_fields_order_and_its_canonical_text():
    schema = Typed(Verdict).schema
    assert list(schema["properties"]) == ["zone", "area"]
    assert canonical_json(schema).endswith(
        '"properties":{"area":{"$ref":"#/$defs/type1"},"zone":{"$ref":"#/$defs/type2"}},'
        '"required":["zone","area"],"type":"object"}'
    )


async def test_code_sees_one_order_live_and_on_replay(runtime):
    seen = []

    @tool(idempotency_key=lambda: "once")
    def rank():
        return RANKING

    @flow
    async def job(ctx, input):
        seen.extend(map(list, [input, await ctx.call(rank)]))
        seen.append(list(await ctx.ask("Which?")))
        seen.append(list(await ctx.signal("go")))
        return RANKING

    for _ in range(2):  # The second run gets the first one's output, from the claim.
        run = await runtime.start(job, RANKING)
        await runtime.signal(run.id, "go", RANKING)
        run = await runtime.resume(run.id, RANKING)
        assert list(run.output) == list(RANKING)
        assert '"output":{"willow":9,"maple"' in (await runtime.history(run.id))[-1].to_json()
    assert len(seen) >= 12 and all(keys == list(RANKING) for keys in seen)


async def test_a_tool_gets_the_models_order_and_the_model_gets_the_tools(runtime):
    @tool(effect="read")
    def echo(scores: dict[str, int]):
        return scores

    model = ScriptedModel([calls("echo", scores={"z": 1, "a": 2}), "Done."])
    await runtime.start(Agent("scripted", tools=[echo], client=model), {"y": 1, "b": 2})
    asked, _, told = model.requests[-1]["messages"]
    assert (asked["content"], told["content"][0]["content"]) == ('{"y":1,"b":2}', '{"z":1,"a":2}')
