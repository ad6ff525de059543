import subprocess
import sys

from mcp_tools.servers import is_running, wait_until

PROGRAM = """
import asyncio, os, sys
from salvor_core import ToolCall
from salvor_plugins.mcp import mcp_tools

[pay] = mcp_tools(command=sys.argv[1], only=["pay"])
"""


def test_nothing_outlives_a_process_that_ends_and_it_ends_quietly(small, wrapper):
    command = [sys.executable, "-W", "error", "-c", PROGRAM, wrapper]
    done = subprocess.run(command, capture_output=True)
    assert (done.returncode, done.stderr, len(small.family)) == (0, b"", 4)
    wait_until(lambda: not any(map(is_running, small.family)))


def test_a_forked_process_starts_a_server_of_its_own(small, wrapper):
    program = f"""{PROGRAM}
child = os.fork()
if child:
    os.wait()
print(asyncio.run(pay.bind({{"cents": 1}})(ToolCall()))["structuredContent"]["pid"], flush=True)
"""
    done = subprocess.run([sys.executable, "-c", program, wrapper], capture_output=True, text=True)
    assert [int(pid) for pid in done.stdout.split()] == small.starts[::-1], done.stderr
    assert len(small.starts) == 2
