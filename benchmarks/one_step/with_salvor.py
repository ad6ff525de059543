import asyncio
import sys

from salvor_core import Runtime, flow, tool


@tool
async def step(count: int) -> int:
    return count + 1


@flow
async def program(ctx, count):
    return (await ctx.tool_call(step, {"count": count})).output


async def main():
    async with Runtime.open(sys.argv[1]) as runtime:
        assert (await runtime.start(program, 0)).output == 1


asyncio.run(main())
