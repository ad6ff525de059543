"""What the crash tests run. As a script: MODEL URL FOLDER NAME starts one, to be killed."""

import asyncio
import sys
from pathlib import Path

from salvor_core import Agent, Budgets, Pricing, Runtime, ToolCall, flow, tool
from salvor_plugins.providers import provider_for

RUN = "the-run"


@tool(effect="write")
def pay(to: str, call: ToolCall) -> str:
    """Pay someone."""
    with (call.deps / "ledger").open("a") as ledger:
        print(to, file=ledger)
    if to == "lost":
        raise ConnectionError("no reply from the bank")
    return f"paid {to}"


def payer(model):
    return Agent(model, "Pay people.", tools=[pay])


@flow
async def fan_out(ctx, model):
    dime_a_call = Agent(model, pricing=Pricing(0, 100), max_response_tokens=1000)
    return await ctx.map(lambda ctx, n: ctx.run(dime_a_call, n), range(20), concurrency=20)


def runtime_for(model, url, folder, **options):
    provider = provider_for(model)
    config = {provider.table or provider.name: {"base_url": url, "api_key_env": "MODEL_KEY"}}
    return Runtime.open(
        folder / "salvor.db",
        agents=[payer(model)],
        flows=[fan_out],
        deps=folder,
        config=config,
        **options,
    )


async def main(model, url, folder, name):
    async with runtime_for(model, url, Path(folder)) as runtime:
        if name == "payer":
            run = await runtime.start(payer(model), "Pay.", run_id=RUN)
        else:
            run = await runtime.start(fan_out, model, run_id=RUN, budgets=Budgets(max_cost_usd=0.5))
    sys.exit(f"the run rested before it was killed: {run.state} {run.error}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
