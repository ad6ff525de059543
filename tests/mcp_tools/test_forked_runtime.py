"""A forked child holds the server's pipes too, so the server never sees its input end."""

import subprocess
import sys

import pytest
from mcp_tools.servers import is_running, wait_until

PROGRAM = """
import os, sys
from salvor_plugins.mcp import mcp_tools, stop_servers

mcp_tools(command=sys.argv[1])
if os.fork():
    if sys.argv[2] == "stop":
        stop_servers()
    print("ready", flush=True)
sys.stdin.read()
os._exit(0)
"""


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_a_forked_child_keeps_no_server_alive(small, wrapper, ending):
    command = [sys.executable, "-c", PROGRAM, wrapper, ending]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as runtime:
        assert runtime.stdout.readline() == b"ready\n"
        if ending == "kill":
            runtime.kill()
            runtime.wait()
        assert len(small.family) == 4
        wait_until(lambda: not any(map(is_running, small.family)))
