import shlex
import subprocess
import sys

import pytest
from mcp_tools.servers import is_running, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tracks daemons")

PROGRAM = """
import asyncio, os, sys
from salvor_core import ToolCall
from salvor_plugins.mcp import mcp_tools

[pay] = mcp_tools(command=sys.argv[1], only=["pay"])
"""


@pytest.fixture
def wrapper(small):
    """Ignores SIGTERM, and starts a helper and a daemon besides the server."""
    options = small.options()
    script = small.folder / "wrapper.sh"
    script.write_text(f"""#!/bin/sh
cd {shlex.quote(str(small.folder))}
trap '' TERM
echo $$ >> family
sleep 600 & echo $! >> family
(setsid sleep 600 & echo $! >> family)
{shlex.join([options["command"], *options["args"]])}
""")
    script.chmod(0o755)
    return str(script)


def family(small):
    return [*small.lines("family"), *small.starts]


def test_nothing_outlives_a_process_that_is_killed_in_a_write(small, wrapper):
    program = PROGRAM + 'asyncio.run(pay.bind({"cents": 1, "then": "hang"})(ToolCall()))'
    with subprocess.Popen([sys.executable, "-c", program, wrapper]) as process:
        try:
            wait_until(lambda: small.ledger)
            assert [is_running(pid) for pid in family(small)] == [True] * 4
        finally:
            process.kill()
    wait_until(lambda: not any(map(is_running, family(small))))


def test_nothing_outlives_a_process_that_ends_and_it_ends_quietly(small, wrapper):
    command = [sys.executable, "-W", "error", "-c", PROGRAM, wrapper]
    done = subprocess.run(command, capture_output=True)
    assert (done.returncode, done.stderr, len(family(small))) == (0, b"", 4)
    wait_until(lambda: not any(map(is_running, family(small))))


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
