"""One session with a server, from its start to its end. Runs on the pool's event loop only."""

import asyncio
import contextlib
import contextvars
from typing import Any, cast

import anyio
import mcp_types as types
from mcp import Client
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from pydantic import ValidationError

from salvor_core import Json
from salvor_core.specs import UnusableOutput
from salvor_core.toolkit import brief, json_path

from .errors import ErrorAnswer, McpCallError, McpUnavailable, Redactor
from .http import BadStatus, SessionLost, http_transport, never_arrived
from .settings import Target
from .stdio import Child

IDEMPOTENCY_KEY = "salvor/idempotencyKey"

# The SDK modes to try, in order, for each of ours. Its "legacy" is the `initialize` handshake, and
# its "auto" sends a newer probe. The handshake goes first, because some servers die on the probe.
_SDK_MODES = {"auto": ("legacy", "auto"), "legacy": ("legacy",), "modern": ("auto",)}
# The SDK makes these up when a reply is lost or garbled, so they are not a server's verdict.
_TRANSPORT_CODES = (types.CONNECTION_CLOSED, types.PARSE_ERROR, types.INVALID_REQUEST)
_RESULT_FIELDS = {"content", "structured_content", "is_error", "meta"}


class SessionEnded(McpUnavailable):
    """The server turned a call away because it wants a new session."""


class Connection:
    def __init__(self, target: Target, redactor: Redactor) -> None:
        self._target, self._redactor = target, redactor
        self._child: Child | None = None
        self._scope = anyio.CancelScope()
        self._opened = asyncio.Event()
        self._failure = "it was stopped"
        self._broken = False
        self._client: Client
        self._calls = 0
        self.idle = asyncio.Event()
        self.idle.set()
        self.suspect = False  # After a failure, the server is probed before the next call.
        self.tools: list[types.Tool] = []
        # The SDK must be entered and left in one task, and must not be cancelled natively.
        self._task = asyncio.create_task(self._run_session(), context=contextvars.Context())

    @property
    def usable(self) -> bool:
        return not (self._broken or (self._child and self._child.exited.is_set()))

    async def wait_until_open(self) -> None:
        await self._opened.wait()
        if self._broken:
            raise McpUnavailable(f"{self._target} is not available: {self._failure}")

    def give_up_opening(self) -> None:
        if not self._opened.is_set():
            self._broken, self._failure = True, "it did not become ready in time"
            self._scope.cancel()

    async def close(self) -> None:
        self._broken = True
        self._scope.cancel()
        await asyncio.shield(self._task)

    async def answers(self, timeout: float) -> bool:
        """Whether the server still responds. We list its tools, since some do not know `ping`."""
        with anyio.move_on_after(timeout), contextlib.suppress(Exception):
            self.tools = await _list_tools(self._client)
            self.suspect = False
        return not self.suspect

    async def call(self, name: str, arguments: Json, key: str, timeout: float) -> dict[str, Json]:
        """Send one request. `McpUnavailable` means that no tool saw it."""
        meta = cast(Any, {IDEMPOTENCY_KEY: key} if key else None)
        self._calls += 1
        self.idle.clear()
        try:
            with anyio.fail_after(timeout):
                result = await self._client.session.call_tool(
                    name, arguments, meta=meta, allow_input_required=True
                )
        except asyncio.CancelledError:
            self.suspect = True
            raise
        except Exception as error:
            self.suspect = True
            # The cause is left out: it may repeat a credential.
            raise await self._translate(error, timeout) from None
        finally:
            self._calls -= 1
            if not self._calls:
                self.idle.set()
        if not isinstance(result, types.CallToolResult):
            raise McpCallError(f"{self._target} asked for more input, which Salvor does not give")
        return result.model_dump(by_alias=True, exclude_unset=True, include=_RESULT_FIELDS)

    def stderr_tail(self) -> str:
        words = self._child and self._child.stderr_tail()
        return f"; its last output: {words}" if words else ""

    async def _run_session(self) -> None:
        try:
            with self._scope:
                for mode in _SDK_MODES[self._target.mode]:
                    try:
                        await self._serve(mode)
                    except Exception as group:
                        error = _first_leaf(group)
                        await self._wait_for_stderr()
                        self._failure = self._explain(error) + self.stderr_tail()
                        refused = type(error) is MCPError
                        if self._opened.is_set() or not refused:
                            break
        finally:
            self._broken = True
            self._opened.set()

    async def _serve(self, mode: str) -> None:
        if self._target.url:
            transport = http_transport(self._target, self._redactor)
        else:
            self._child = Child(self._target, self._redactor)
            transport = self._child.transport()
        async with Client(transport, mode=mode, cache=None, validate_tool_results=False) as client:
            self.tools = await _list_tools(client)
            self._client = client
            self._opened.set()
            await anyio.sleep_forever()

    async def _translate(self, error: Exception, timeout: float) -> Exception:
        target, cause = self._target, error.__cause__
        if isinstance(error, TimeoutError):
            return McpCallError(f"{target} did not answer within {timeout:g} s (`timeout_seconds`)")
        if isinstance(error, ValidationError):
            return UnusableOutput(f"{target} ran the tool, but {self._explain(error)}")
        if never_arrived(cause):
            kind = SessionEnded if isinstance(cause, SessionLost) else McpUnavailable
            return kind(f"{target} did not take the call: {self._explain(error)}")
        if isinstance(error, ConnectionClosedError) and self._child:
            self._broken = True
            await self._wait_for_stderr()
            return McpCallError(f"{target} exited during the call{self.stderr_tail()}")
        if type(error) is MCPError and error.code not in _TRANSPORT_CODES:
            return ErrorAnswer(f"{self._redactor.clean(error.message)} (error {error.code})")
        return McpCallError(f"the call to {target} failed: {self._explain(error)}")

    async def _wait_for_stderr(self) -> None:
        """Wait briefly for the rest of a child's standard error, which may explain a failure."""
        with anyio.move_on_after(1):
            while self._child and not self._child.exited.is_set() and self._child.started:
                await anyio.sleep(0.005)

    def _explain(self, error: BaseException) -> str:
        cause = error.__cause__
        if isinstance(error, ValidationError):
            problem = error.errors()[0]
            text = f"its reply is not valid MCP: {json_path(problem['loc'])}: {problem['msg']}"
        elif isinstance(error, McpUnavailable) or isinstance(cause, BadStatus):
            text = str(cause or error)
        elif isinstance(error, ConnectionClosedError) and self._child:
            text = "it exited"
        elif isinstance(error, ConnectionClosedError) and never_arrived(cause):
            text = f"could not connect ({str(cause) or 'timed out'})"
        else:
            text = str(error) if isinstance(error, MCPError) else f"{type(error).__name__}: {error}"
        return brief(self._redactor.clean(text), 500)


async def _list_tools(client: Client) -> list[types.Tool]:
    tools: list[types.Tool] = []
    cursor, seen = None, set()
    while True:
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
        if cursor in seen:
            raise McpUnavailable("its list of tools repeats a page without end")
        seen.add(cursor)


def _first_leaf(error: BaseException) -> BaseException:
    return _first_leaf(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
