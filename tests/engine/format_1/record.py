"""Wrote `runs.db` under release 0.1.0. Each run is left where today's rules would differ."""

import asyncio

from documents import branch, call, document, fold, gate

from salvor_core import Graph, Runtime, tool

NO = {"approved": False}
END = gate("last"), call("pay", "pay")
LOOP = fold("f", document(gate("ok"), call("keep"), edges="ok>keep"), "approved == true", 2)
SIZE = branch("size", {"large": "cents >= 100", "small": "true"})
DECIDE = branch("b", {"yes": "approved", "no": "true"})
MERGE = "a>ok ok>b b>last:yes a>last last>pay"

RUNS = {
    "text amount": (document(SIZE, *END, edges="size>last:small last>pay"), []),
    "unclear answer": (document(gate("ok"), *END, edges="ok>last last>pay"), ["false"]),
    "worded no": (document(gate("ok"), *END, edges="ok>last last>pay"), [{"ok": False}]),
    "refused loop": (document(LOOP, *END, edges="f>last last>pay"), [NO, NO]),
    "merge": (document(call("a"), gate("ok"), DECIDE, *END, edges=MERGE), [NO]),
    "half a loop": (document(LOOP, END[1], edges="f>pay"), [NO]),
    "not acted on": (document(gate("ok"), END[1], edges="ok>pay"), []),
}


@tool(effect="read")
async def echo(value, /):
    return value


@tool
async def pay(value, /): ...


async def main():
    async with Runtime.open("runs.db", tools=[echo, pay]) as runtime:
        for name, (written, answers) in RUNS.items():
            run = await runtime.start(Graph.parse(written), {"cents": "900"}, run_id=name)
            for answer in answers:
                await runtime.resume(run.id, answer)
        await runtime.resume("not acted on", {"approved": "false"}, detach=True)


if __name__ == "__main__":
    asyncio.run(main())
