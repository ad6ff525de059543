"""Triage 20,000 tickets, under a rate limit and a money cap. A few of them fail.

Run `python batch.py` in this folder. Run it again after a crash, and it goes on where it was.
"""

import argparse
import asyncio
from collections import Counter
from typing import Literal

import stand_in
from pydantic import BaseModel, Field

from salvor_core import Agent, Budgets, RunCtx, Runtime, flow


class Triage(BaseModel):
    team: Literal["billing", "delivery", "technical"]
    urgency: int = Field(ge=1, le=5)


class Report(BaseModel):
    triaged: dict[int, Triage]
    failed: dict[int, str]


agent = Agent(
    "claude-haiku-4-5", "Triage this support ticket.", output_type=Triage, max_response_tokens=200
)


@flow
async def triage_all(ctx: RunCtx, tickets: list[str]) -> Report:
    results = await ctx.map(
        lambda ctx, ticket: ctx.run(agent, ticket),
        tickets,
        concurrency=32,
        on_error="collect",
        max_failures=200,  # Past this, something else is wrong, so the run parks.
    )
    return Report(
        triaged={n: result.output for n, result in enumerate(results) if not result.failure},
        failed={n: result.failure.message for n, result in enumerate(results) if result.failure},
    )


async def main(tickets: list[str], requests_per_minute: int, cap: float) -> None:
    config = {"anthropic": {"requests_per_minute": requests_per_minute}}
    async with Runtime.open(config=config) as runtime:
        budgets = Budgets(max_cost_usd=cap)
        run = await runtime.start(triage_all, tickets, run_id="triage", budgets=budgets)
    if run.state != "completed":
        raise SystemExit(str(run))
    print(dict(Counter(triage.team for triage in run.output.triaged.values())))
    for number, reason in run.output.failed.items():
        print(f"Ticket {number} failed: {reason}")
    print(f"Spent ${run.cost_usd:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tickets", type=int, default=20_000)
    parser.add_argument("--requests-per-minute", type=int, default=4000)
    parser.add_argument("--cap", type=float, default=25.0, help="in US dollars")
    options = parser.parse_args()
    with stand_in.triage_server():
        tickets = stand_in.tickets(options.tickets)
        asyncio.run(main(tickets, options.requests_per_minute, options.cap))
