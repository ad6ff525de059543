"""Salvor on SQLite or Postgres, through its public API and with its default durability."""

import asyncio
import itertools
import time
from argparse import Namespace
from typing import Any

import common

from salvor_core import Agent, Budgets, Graph, ModelClient, RunCtx, Runtime, flow, tool

RUN_ID = "run-0"
YES = {"enum": ["yes"]}


def stepper(effect: Any) -> Any:
    @tool(effect=effect)
    async def step(count: int, text: str) -> common.Payload:
        return common.advance({"count": count, "text": text})

    return step


@tool
async def work(item: int, /) -> int:
    await asyncio.sleep(common.FANOUT_SLEEP)
    return item * 2


@tool
async def lookup(key: int) -> str:
    """Look a key up."""
    return str(common.fake_tool({"id": "", "args": {"key": key}})["content"])


class FakeModel(ModelClient):
    def __init__(self, turns: int) -> None:
        self.turns = turns

    async def complete(self, request: dict[str, Any], on_text: Any) -> Any:
        return self.response(common.fake_model(len(request["messages"]), self.turns))

    def response(self, reply: common.Message, input_tokens: int = 1) -> Any:
        blocks = [
            {"type": "tool_use", "id": call["id"], "name": call["name"], "input": call["args"]}
            for call in reply.get("tool_calls", ())
        ]
        return {
            "content": blocks or [{"type": "text", "text": reply["content"]}],
            "stop_reason": "tool_use" if blocks else "end_turn",
            "usage": {"input_tokens": input_tokens, "output_tokens": 1},
        }


def node(kind: str, name: str, **payload: object) -> dict[str, Any]:
    return {"kind": kind, "payload": {"id": name, **payload}}


def in_turn(nodes: list[Any]) -> dict[str, Any]:
    """A document in which each node follows the one before it."""
    names = [each["payload"]["id"] for each in nodes]
    edges = [{"from": source, "to": target} for source, target in itertools.pairwise(names)]
    return {"schema_version": 1, "nodes": nodes, "edges": edges}


def gate_after(name: str) -> list[Any]:
    """An approval, and one more step on the output of that node."""
    arguments = {key: f"{name}.{key}" for key in ("count", "text")}
    gate = node("gate", "gate", approval_schema=YES)
    return [gate, node("tool", "last", tool="step", input=arguments)]


def line(steps: int, gated: bool = False) -> Graph:
    nodes = [node("tool", f"s{index}", tool="step") for index in range(steps)]
    if gated:
        nodes += gate_after(f"s{steps - 1}")
    return Graph.parse(in_turn(nodes))


def plan(args: Namespace, step: Any) -> tuple[Any, Any]:
    """The program and its input."""

    @flow
    async def chain(ctx: RunCtx, value: Any) -> Any:
        for _ in range(args.n):
            value = (await ctx.tool_call(step, value)).output
        return value

    match args.workload:
        case "chain":
            return chain if args.shape == "flow" else line(args.n), common.payload()
        case "many":
            return line(common.STEPS_PER_RUN), common.payload()
        case "fanout":
            body = {"kind": "node", "value": "work"}
            each = node("map", "each", over="$", concurrency=common.CONCURRENCY, body=body)
            nodes = [each, node("tool", "work", tool="work")]
            return Graph.parse({"schema_version": 1, "nodes": nodes}), list(range(args.n))
        case "agent":
            budgets = Budgets(max_steps=args.n + 1)
            return Agent("fake", tools=[lookup], client=FakeModel(args.n), budgets=budgets), "go"
        case _:
            return line(args.n, gated=True), common.payload()


def text_of(message: Any) -> str:
    content = message["content"]
    if isinstance(content, str):
        return content
    return str(content[0].get("content") or content[0].get("text", ""))


async def execute(args: Namespace, runtime: Runtime, program: Any, input: Any) -> Any:
    if args.workload != "many":
        return await runtime.start(program, input, run_id=RUN_ID)
    slots = asyncio.Semaphore(args.at_once)

    async def run() -> Any:
        async with slots:
            started = await runtime.start(program, input, detach=args.queue)
            return started.id if args.queue else started.output

    results = await asyncio.gather(*(run() for _ in range(args.n)))
    if args.queue:
        await runtime.work(args.at_once, once=True)
    return results


async def outcome(args: Namespace, runtime: Runtime, result: Any) -> object:
    if args.workload == "agent":
        return [text_of(message) for message in await runtime.messages(result.id)]
    if args.queue:
        return [(await runtime.get(run_id)).output for run_id in result]
    return result if args.workload == "many" else result.output


async def measure(args: Namespace) -> None:
    step = stepper(args.effect)
    tools = [step, work]
    if not args.second_half:
        async with Runtime.open(args.store):
            pass  # Creates the schema, and imports what the peers import before they are timed.
    before = 0 if args.second_half else common.store_size(args.store)
    resuming = args.workload == "resume" and not args.first_half
    if resuming:
        common.run_first_half()
    unopened = Runtime.open(args.store, tools=tools)  # Finds plugins: set-up, like `DBOS(config)`.
    start = time.perf_counter()
    async with unopened as runtime:
        if resuming:
            result = await runtime.resume(RUN_ID, "yes")
        else:
            program, input = plan(args, step)
            start = time.perf_counter()
            result = await execute(args, runtime, program, input)
        seconds = time.perf_counter() - start
        if args.first_half:
            common.check(result.state, "suspended")
            return
        common.check(await outcome(args, runtime, result), common.expected(args.workload, args.n))
    common.report("salvor", args, seconds, common.store_size(args.store) - before)


def main() -> None:
    parser = common.parser(__doc__, common.WORKLOADS)
    parser.add_argument("--shape", choices=("graph", "flow"), default="graph", help="chain")
    parser.add_argument("--effect", choices=("write", "read"), default="write", help="chain")
    parser.add_argument("--at-once", type=int, default=common.CONCURRENCY, help="many")
    parser.add_argument("--queue", action="store_true", help="many: detach, then work")
    args = parser.parse_args()
    if args.workload == "import":
        common.report_import("salvor", args, "from salvor_core import Runtime")
    else:
        asyncio.run(measure(args))


if __name__ == "__main__":
    main()
