"""A process that drives runs, and the flow that it knows. Tests steer it through files.

python postgres_worker.py URL FOLDER NAME SETTINGS [RUN_ID]
"""

import asyncio
import json
import sys
import time
from pathlib import Path

from salvor_core import NOT_PERFORMED, Runtime, flow, tool


def make_flow(folder, name):
    """Five writes. A file `hold-POINT-N` keeps the process called `a` at that point of write N."""
    ledger = folder / "ledger"

    def held(point, n):
        (folder / f"at-{point}-{n}").touch()
        return name == "a" and (folder / f"hold-{point}-{n}").exists()

    async def pause(point, n):
        while held(point, n):
            await asyncio.sleep(0.01)

    @tool
    async def write(n: int):
        await pause("before", n)
        while held("blocking", n):
            time.sleep(0.01)
        with ledger.open("a") as file:
            file.write(f"{n}{name} ")
        await pause("after", n)
        return name

    @write.reconcile
    async def find(n: int):
        return "found" if str(n) in ledger.read_text() else NOT_PERFORMED

    write.settle_after = 0.05

    @flow
    async def five(ctx):
        outputs = []
        for n in range(1, 6):
            await pause("between", n)
            outputs.append((await ctx.tool_call(write, {"n": n})).output)
        return outputs

    return five


async def main(url, folder, name, settings, run_id=None):
    five = make_flow(Path(folder), name)
    async with Runtime.open(url, flows=[five], config=json.loads(settings)) as runtime:
        await (runtime.start(five, run_id=run_id) if run_id else runtime.work())


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
