"""Two agents. To use a real model, name it in `model`, and drop `client` and `pricing`."""

from collections.abc import Callable

from salvor_core import Agent, Budgets, Pricing, Tool
from salvor_core.testing import ScriptedModel

from . import script

MODEL = "scripted-example"
FREE = Pricing(input_per_mtok=0, output_per_mtok=0)

DECISION = {
    "type": "object",
    "required": ["refund", "items"],
    "properties": {
        "refund": {"type": "boolean"},
        "items": {
            "type": "array",
            "items": {
                "type": "object",
                "required": ["item", "cents"],
                "properties": {"item": {"type": "string"}, "cents": {"type": "integer"}},
            },
        },
    },
}


def make_agents(find_tool: Callable[[str], Tool]) -> list[Agent]:
    triage: Agent = Agent(
        name="support-triage",
        model=MODEL,
        system_prompt="Look up the ticket's order. Refund the items that arrived broken, in full.",
        tools=[find_tool("find_order")],  # From another package, by name.
        output_schema=DECISION,
        budgets=Budgets(max_steps=5),
        pricing=FREE,
        client=ScriptedModel([script.look_up_the_order, script.decide]),
    )
    reply: Agent = Agent(
        name="support-reply",
        model=MODEL,
        system_prompt="Tell the customer in one sentence what has been refunded, if anything.",
        pricing=FREE,
        client=ScriptedModel([script.write_reply]),
    )
    return [triage, reply]
