"""A supervisor with two sub-agents. One reads the status page, and one posts, with approval.

Run `python supervisor.py` in this folder. Run it again after a crash, and it goes on where it was.
"""

import getpass

import stand_in

from salvor_core import Agent, Budgets, tool

MODEL = "claude-sonnet-5-6"


@tool(effect="read")
def read_status(service: str) -> str:
    """Read what monitoring says about a service."""
    return f"{service}: down from 09:10 to 09:25 because of an expired certificate, now healthy"


@tool(effect="write", approval=True)
def post(text: str) -> str:
    """Post a notice for all customers to see."""
    with open("notices.txt", "a", encoding="utf-8") as notices:
        print(text, file=notices)
    return "posted"


researcher = Agent(MODEL, "Find out the facts.", name="researcher", tools=[read_status])
publisher = Agent(MODEL, "Write a short notice and post it.", name="publisher", tools=[post])
supervisor = Agent(
    MODEL,
    "Have the researcher find the facts, and then have the publisher tell customers.",
    name="supervisor",
    tools=[researcher.as_tool(), publisher.as_tool()],
    budgets=Budgets(max_cost_usd=1.00),  # For all three together.
)

if __name__ == "__main__":
    client = stand_in.team()
    run = supervisor.run_sync("Explain today's checkout outage.", run_id="outage", client=client)
    while run.waits and (wait := run.waits[0]).kind == "approval":
        answer = {"approved": input(f"{wait.value}\nApprove? [y/N] ") == "y"}
        by = getpass.getuser()
        run = supervisor.resume_sync(run.id, answer, wait=wait.id, by=by, client=client)
    print(run)
