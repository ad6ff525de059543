"""Long-lived runs on Salvor: see long_lived.py."""

import asyncio
import socket
import time
from argparse import Namespace
from typing import Any

import common
import long_lived
from salvor_peer import RUN_ID, YES, FakeModel, gate_after, in_turn, line, lookup, node, stepper

from salvor_core import Agent, Budgets, Graph, RunCtx, Runtime, flow, tool
from salvor_core.specs import ModelLimits

STEPS_PER_ROUND = 100
WAKE_UPS_PER_ROUND = 10

step = stepper("write")
done: list[int] = []


@tool
async def act(item: int) -> int:
    done.append(item)
    return item * 2


@tool(approval=True)
async def publish(key: int) -> str:
    """The agent's last call, which needs approval."""
    done.append(key)
    return "published"


class LongModel(FakeModel):
    def __init__(self, turns: int, window: int | None) -> None:
        super().__init__(turns)
        self.window = window
        self.sent = 0  # Messages in the latest request.

    async def limits(self, model: str) -> ModelLimits:
        return ModelLimits(window=self.window)

    async def complete(self, request: dict[str, Any], on_text: Any) -> Any:
        messages = request["messages"]
        tokens = sum(map(tokens_in, messages)) if self.window else 1
        common.check(tokens <= (self.window or 1), True)
        if not request.get("tools"):
            return self.response({"content": "Many keys were looked up."}, tokens)
        self.sent, last = len(messages), messages[-1]["content"]
        last_call = None if isinstance(last, str) else last[0]["tool_use_id"]
        return self.response(long_lived.agent_reply(last_call, self.turns), tokens)


def tokens_in(message: Any) -> int:
    content = message["content"]
    if not isinstance(content, str):
        content = content[0].get("content") or content[0].get("text", "")
    return 20 + len(content) // 4


@flow
async def rounds(ctx: RunCtx, state: dict[str, Any]) -> Any:
    """The approval comes half-way through a round, so that a resume replays an average tail."""
    value = state["value"]
    while value["count"] < state["steps"]:
        value = (await ctx.tool_call(step, value)).output
        if (state["steps"] - value["count"]) % STEPS_PER_ROUND == STEPS_PER_ROUND // 2:
            await ctx.continue_as_new(state | {"value": value})
    await ctx.ask("Go on?", YES)
    return (await ctx.tool_call(step, value)).output


@flow
async def listen(ctx: RunCtx, total: int) -> int:
    for _ in range(WAKE_UPS_PER_ROUND):
        if (item := await ctx.signal("item")) is None:
            return total
        total += (await ctx.tool_call(act, {"item": item})).output
    return await ctx.continue_as_new(total)


def fold_graph(steps: int) -> Graph:
    bounds = {"stop_when": f"count >= {steps}", "max_iterations": steps, "join": {"kind": "last"}}
    fold = node("fold", "fold", body={"kind": "node", "value": "body"}, **bounds)
    document = in_turn([fold, *gate_after("fold")])
    document["nodes"].append(node("tool", "body", tool="step"))
    return Graph.parse(document)


def gates_graph() -> Graph:
    gate = node("gate", "gate", approval_schema=YES)
    then = node("tool", "act", tool="act", input={"item": "item"})
    body = {"kind": "subgraph", "value": in_turn([gate, then])}
    each = node("map", "each", over="$", concurrency=common.CONCURRENCY, body=body)
    return Graph.parse(in_turn([each]))


def agent(args: Namespace) -> Agent[Any]:
    model = LongModel(args.n, long_lived.WINDOW_TOKENS if args.shape == "window" else None)
    budgets = Budgets(max_steps=2 * args.n + 2)
    return Agent("fake", name="long", tools=[lookup, publish], client=model, budgets=budgets)


def unopened(args: Namespace, *agents: Agent[Any]) -> Runtime:
    return Runtime.open(args.store, tools=[step, act], flows=[rounds, listen], agents=agents)


async def park(args: Namespace) -> None:
    program: Any
    match args.shape:
        case "fold":
            program, input = fold_graph(args.n), common.payload()
        case "chain":
            program, input = line(args.n, gated=True), common.payload()
        case "flow":
            program, input = rounds, {"steps": args.n, "value": common.payload()}
        case _:
            program, input = agent(args), "go"
    async with unopened(args) as runtime:
        run = await runtime.start(program, input, run_id=RUN_ID)
    common.check((run.state, run.error), ("suspended", None))


async def resume(args: Namespace) -> None:
    async with Runtime.open(args.store):
        pass  # Imports the store, as the peers have. Each of them also connects once beforehand.
    agents: Any = [agent(args)] if args.shape in ("agent", "window") else []
    runtime = unopened(args, *agents)
    start = long_lived.start_clock()
    async with runtime:
        run = await runtime.resume(RUN_ID, {"approved": True} if agents else "yes")
        seconds = time.perf_counter() - start
    expected = ("done", [args.n]) if agents else (common.payload(args.n + 1), [])
    common.check((run.output, done), expected)
    if args.shape == "agent":
        common.check(agents[0].client.sent, 2 * args.n + 3)
    long_lived.report("salvor", args, seconds)


async def open_gates(runtime: Runtime, count: int) -> list[int]:
    run = await runtime.start(gates_graph(), list(range(count)), run_id=RUN_ID)
    common.check(len(run.waits), count)
    return [wait.id for wait in sorted(run.waits, key=lambda wait: wait.value)]


async def gates(args: Namespace) -> None:
    timed, times = long_lived.timed_answers(args.n), []
    async with unopened(args) as runtime:
        waits = await open_gates(runtime, args.n)
        for wait in waits[: timed.start]:
            await runtime.resume(RUN_ID, "yes", wait=wait, detach=True)
        await runtime.work(once=True)
        for index in timed:
            start = time.perf_counter()
            run = await runtime.resume(RUN_ID, "yes", wait=waits[index])
            times.append(time.perf_counter() - start)
            common.check((done[-1], len(run.waits)), (index, args.n - index - 1))
    common.check(sorted(done), list(range(timed.stop)))
    long_lived.report("salvor", args, *times)


async def served(args: Namespace) -> None:
    import httpx
    import uvicorn

    from salvor_plugins.server import create_app

    times = []
    async with unopened(args) as runtime:
        waits = await open_gates(runtime, args.n)
        server = uvicorn.Server(uvicorn.Config(create_app(runtime, auth=None), log_level="error"))
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        serving = asyncio.create_task(server.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with httpx.AsyncClient(base_url=url, timeout=300, trust_env=False) as client:
            (await client.get("/health")).raise_for_status()
            for index, wait in enumerate(waits[: long_lived.ANSWERS + 1]):
                start = time.perf_counter()
                reply = await client.post(f"/v1/runs/{RUN_ID}/waits/{wait}", json={"input": "yes"})
                times.append(time.perf_counter() - start)
                reply.raise_for_status()
                async with asyncio.timeout(300):
                    while index not in done or (await runtime.list())[0].state != "suspended":
                        await asyncio.sleep(0.02)
        server.should_exit = True
        await serving
        still_open = len((await runtime.get(RUN_ID)).waits)
    common.check((done, still_open), (list(range(len(times))), args.n - len(times)))
    long_lived.report("salvor", args, *times[1:])  # The first warms the route up.


async def signals(args: Namespace) -> None:
    times = []
    async with unopened(args) as runtime:
        await runtime.start(listen, 0, run_id=RUN_ID)
        for item in range(args.n):
            start = time.perf_counter()
            await runtime.signal(RUN_ID, "item", item)
            times.append(time.perf_counter() - start)
        run = await runtime.signal(RUN_ID, "item", None)
    common.check((run.output, done), (args.n * (args.n - 1), list(range(args.n))))
    fifth = args.n // 5
    long_lived.report("salvor", args, *times[-fifth:], first=sum(times[:fifth]) / fifth)


def main() -> None:
    workloads = {each.__name__: each for each in (park, resume, gates, served, signals)}
    args = long_lived.parse(__doc__, list(workloads), ("fold", "flow", "chain", "agent", "window"))
    asyncio.run(workloads[args.workload](args))


if __name__ == "__main__":
    main()
