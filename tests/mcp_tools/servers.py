"""Starts the test servers, and watches what they did."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

from salvor_core import ToolCall
from salvor_plugins.mcp import mcp_tools

SDK_SERVER = str(Path(__file__).with_name("sdk_server.py"))
SMALL_SERVER = str(Path(__file__).with_name("small_server.py"))


def connect(**options):
    return {tool.name: tool for tool in mcp_tools(**options)}


async def call(tool, input=None, key=""):
    return await tool.bind(input)(ToolCall(idempotency_key=key))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


class Small:
    def __init__(self, folder):
        self.folder = folder

    def options(self, *quirks):
        return {"command": sys.executable, "args": ["-S", SMALL_SERVER, str(self.folder), *quirks]}

    def tools(self, *quirks, **options):
        return connect(**self.options(*quirks), **options)

    def add_tools(self, *entries):
        (self.folder / "more_tools.json").write_text(json.dumps(entries))

    def lines(self, name):
        path = self.folder / name
        return path.read_text().split() if path.exists() else []

    @property
    def ledger(self):
        return self.lines("ledger")

    @property
    def starts(self):
        return [int(pid) for pid in self.lines("starts")]

    @property
    def family(self):
        """The server, and the processes of its wrapper script."""
        return [*self.lines("family"), *self.starts]


class Http:
    """The SDK server on a port that stays ours across restarts."""

    def __init__(self, script=SDK_SERVER, **env):
        self.script, self.env = script, env
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.socket.getsockname()[1]}/mcp"

    def __enter__(self):
        self.start()
        return self

    def start(self):
        descriptor = self.socket.fileno()
        command = [sys.executable, self.script, str(descriptor)]
        self.process = subprocess.Popen(command, pass_fds=[descriptor], env=self.env)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __exit__(self, *_):
        self.kill()
        self.socket.close()
