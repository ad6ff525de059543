"""A server that runs as a child process."""

import logging
import os
import shutil
import sys
import threading
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from mcp.client.stdio import StdioServerParameters, get_default_environment, stdio_client

from salvor_core.toolkit import brief

from .errors import McpUnavailable, Redactor
from .settings import Target

logger = logging.getLogger("salvor.mcp")

_GUARDIAN = str(Path(__file__).with_name("guardian.py"))
_MAX_LINE = 65_536


class Child:
    """One server process. Its standard error is logged, and the last lines go into our errors."""

    def __init__(self, target: Target, redactor: Redactor) -> None:
        self._target, self._redactor = target, redactor
        self._last_lines: deque[str] = deque(maxlen=3)
        self.started = False
        self.exited = threading.Event()

    @asynccontextmanager
    async def transport(self) -> AsyncIterator[Any]:
        parameters = self._parameters()
        reading, writing = os.pipe()
        self.started = True
        threading.Thread(target=self._read_stderr, args=(reading,), daemon=True).start()
        with open(writing, "w") as stderr:
            async with stdio_client(parameters, stderr) as streams:
                stderr.close()  # So that the pipe ends when the child does.
                yield streams

    def stderr_tail(self) -> str:
        return " | ".join(self._last_lines.copy())

    def _parameters(self) -> StdioServerParameters:
        target = self._target
        env = {name: os.environ[name] for name in target.inherit_env if name in os.environ}
        env.update(target.env)
        for value in env.values():
            self._redactor.hide(value)
        self._check_command((get_default_environment() | env).get("PATH"))
        command = [target.command, *target.args]
        if os.name == "posix":  # On Windows the SDK's job object does the guardian's work.
            command = [sys.executable, "-I", "-S", _GUARDIAN, str(os.getpid()), *command]
        return StdioServerParameters(command=command[0], args=command[1:], env=env, cwd=target.cwd)

    def _check_command(self, search_path: str | None) -> None:
        command, cwd = self._target.command, self._target.cwd
        if not os.path.isdir(cwd):
            raise McpUnavailable(f"its `cwd`, {cwd}, is not a directory")
        located = os.path.join(cwd, command) if os.path.dirname(command) else command
        if not shutil.which(located, path=search_path):
            if os.path.isfile(located) and located != command.rpartition(os.sep)[2]:
                raise McpUnavailable("its `command` is not executable")
            advice = "; put arguments in `args`" if " " in command else ""
            where = f"from {cwd}" if os.path.dirname(command) else "on the PATH"
            raise McpUnavailable(f"its `command` was not found {where}{advice}")

    def _read_stderr(self, descriptor: int) -> None:
        with open(descriptor, encoding="utf-8", errors="replace") as stderr:
            at_start = True
            while piece := stderr.readline(_MAX_LINE):
                # The rest of a long line is dropped: it may begin in the middle of a credential.
                if at_start and (line := brief(self._redactor.clean(piece.strip()), 500)):
                    self._last_lines.append(line)
                    logger.debug("%s: %s", self._target, line)
                at_start = piece.endswith("\n")
        self.exited.set()
