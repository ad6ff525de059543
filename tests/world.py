"""Tools whose effects a test can count, and small helpers for looking at runs."""

import asyncio

from salvor_core import tool


class Crash(BaseException):
    """Raised in a tool to end the drive as a dying process would, with the call left open."""


class World:
    def __init__(self):
        self.ledger = []
        self.reads = []

        @tool
        async def pay(n: int):
            self.ledger.append(n)
            return {"paid": n}

        @tool(effect="read")
        async def look(n: int):
            self.reads.append(n)
            return n * 2

        self.pay, self.look = pay, look


async def until(condition):
    """Wait for something that another task or process is about to do."""
    async with asyncio.timeout(60):
        while True:
            result = condition()
            if await result if asyncio.iscoroutine(result) else result:
                return
            await asyncio.sleep(0.005)


async def kinds(runtime, run):
    return [event.kind for event in await runtime.history(run.id)]
