"""A disk that fills up, and input past each limit, in processes with real resource caps."""

import subprocess
import sys

import pytest

PRELUDE = """
import asyncio, resource, signal
from salvor_core import *
made = []

@tool
async def write(n: int):
    made.append(n)
    return __import__("os").urandom(20_000).hex()

write.reconcile(lambda n: "found" if n in made else NOT_PERFORMED)
write.settle_after = 0

@flow
async def main(ctx, count):
    for n in range(count):
        await ctx.tool_call(write, {"n": n})
"""

FULL_DISK = """
async def go():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    async with Runtime.open("runs.db") as runtime:
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, -1))
        try:
            await runtime.start(main, 30, run_id="r")
        except StoreError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        print((await runtime.recover("r")).state, made == list(range(30)))
asyncio.run(go())
"""

PAST_A_LIMIT = """
def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value

@flow
async def endless(ctx):
    await ctx.map(lambda c, _: c.now(), __import__("itertools").count())

node = {{"kind": "tool", "payload": {{"id": "a", "tool": "t"}}}}

async def go():
    async with Runtime.open("memory://") as runtime:
        resource.setrlimit(resource.RLIMIT_DATA, (600 * 2**20, -1))
        resource.setrlimit(resource.RLIMIT_CPU, (30, -1))
        try:
            {attempt}
        except SalvorError as error:
            print(error)
asyncio.run(go())
"""


def run(source, folder):
    command = [sys.executable, "-c", PRELUDE + source]
    return subprocess.check_output(command, cwd=folder, text=True)


def test_a_full_disk_stops_the_run_clearly_and_it_recovers(tmp_path):
    error, outcome = run(FULL_DISK, tmp_path).splitlines()
    assert "could not be written" in error and "free space" in error
    assert outcome == "completed True"


@pytest.mark.parametrize(
    ("attempt", "limit"),
    [
        ("await runtime.start(main, 'x' * 65 * 2**20)", "64 MB per value"),
        ("await runtime.start(main, nested(1_000_000))", "128 levels"),
        ("Graph.parse('[' * 5_000_000)", "128 levels"),
        ("Graph.parse({'schema_version': 1, 'nodes': [node] * 100_001})", "100,000 per document"),
        ("await runtime.start(endless)", "1,000,000 items"),
    ],
)
def test_input_past_a_limit_is_refused_by_name_under_a_memory_cap(tmp_path, attempt, limit):
    assert limit in run(PAST_A_LIMIT.format(attempt=attempt), tmp_path)
