"""One session with a server, from its start to its end. Runs on the pool's event loop only."""

import asyncio
import contextlib
import contextvars
import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, NamedTuple

import anyio
import mcp_types as types
from mcp import Client
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp_types.methods import is_input_required, validate_server_result
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from salvor_core import Json
from salvor_core.specs import UnusableOutput
from salvor_core.toolkit import brief, json_path

from .elicitation import Round
from .errors import ErrorAnswer, McpCallError, McpUnavailable, Redactor, SignInNeeded
from .http import BadStatus, NotSignedIn, SessionLost, http_transport, never_arrived
from .listing import Listing
from .oauth import Authorizer
from .settings import Target
from .stdio import Child

IDEMPOTENCY_KEY = "salvor/idempotencyKey"

# The SDK modes to try, in order, for each of ours. Its "legacy" is the `initialize` handshake, and
# its "auto" sends a newer probe. The handshake goes first, because some servers die on the probe.
_SDK_MODES = {"auto": ("legacy", "auto"), "legacy": ("legacy",), "modern": ("auto",)}
_LOST_REPLY = re.compile(r"connection closed|timed out|timeout|stream|request failed", re.I)
_ONLY_DURABLY = (
    "Salvor does not hold a request open while a person answers. It takes questions in protocol"
    " 2026-07-28, as an `input_required` result"
)

Reply = types.CallToolResult | types.InputRequiredResult


class Request(NamedTuple):
    name: str
    arguments: Json
    key: str
    round: Round
    timeout: float
    max_timeout: float | None  # If set, progress restarts the timeout, up to this long.


class SessionEnded(McpUnavailable):
    """The server turned a call away because it wants a new session."""


class WantsElicitation(ErrorAnswer):
    """The server turned a call away for want of elicitation, which a newer protocol would have."""


class Connection:
    def __init__(
        self, target: Target, mode: str, redactor: Redactor, authorizer: Authorizer | None
    ) -> None:
        self._target, self._redactor, self._authorizer = target, redactor, authorizer
        self.mode = mode
        self._child: Child | None = None
        self._scope = anyio.CancelScope()
        self._opened = asyncio.Event()
        self._failure = "it was stopped"
        self._failure_type = McpUnavailable
        self._broken = False
        self._client: Client
        self._calls = 0
        self.idle = asyncio.Event()
        self.idle.set()
        self.suspect = False  # After a failure, the server is probed before the next call.
        self.listing = self._next_listing = Listing()
        # The SDK must be entered and left in one task, and must not be cancelled natively.
        self._task = asyncio.create_task(self._run_session(), context=contextvars.Context())

    @property
    def usable(self) -> bool:
        return not (self._broken or (self._child and self._child.exited.is_set()))

    @property
    def is_modern(self) -> bool:
        return self._client.session.protocol_version in MODERN_PROTOCOL_VERSIONS

    async def wait_until_open(self) -> None:
        await self._opened.wait()
        if self._broken:
            raise self._failure_type(f"{self._target} is not available: {self._failure}")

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
            await self._list_tools(self._client)
            self.suspect = False
            return True
        return False

    async def call(self, request: Request) -> Reply:
        """Send one request. `McpUnavailable` means that no tool saw it."""
        meta: Any = {IDEMPOTENCY_KEY: request.key} if request.key else None
        last_moment = anyio.current_time() + (request.max_timeout or request.timeout)

        async def extend(progress: float, total: float | None, message: str | None) -> None:
            timer.deadline = min(anyio.current_time() + request.timeout, last_moment)

        self._calls += 1
        self.idle.clear()
        try:
            with anyio.fail_after(request.timeout) as timer:
                return await self._client.session.call_tool(
                    request.name,
                    request.arguments,
                    progress_callback=extend if request.max_timeout else None,
                    input_responses=request.round.responses,
                    request_state=request.round.state,
                    meta=meta,
                    allow_input_required=True,
                )
        except asyncio.CancelledError:
            self.suspect = True
            raise
        except Exception as error:
            limit = f"{request.timeout:g} s (`timeout_seconds`)"
            if request.max_timeout and anyio.current_time() >= last_moment:
                limit = f"{request.max_timeout:g} s (`max_timeout_seconds`)"
            self.suspect = True
            # The cause is left out: it may repeat a credential.
            raise await self._translate(error, limit) from None
        finally:
            self._calls -= 1
            if not self._calls:
                self.idle.set()

    def stderr_tail(self) -> str:
        words = self._child and self._child.stderr_tail()
        return f"; its last output: {words}" if words else ""

    async def _run_session(self) -> None:
        try:
            with self._scope:
                for mode in _SDK_MODES[self.mode]:
                    try:
                        await self._serve(mode)
                    except Exception as group:
                        error = _first_leaf(group)
                        await self._wait_for_stderr()
                        self._failure = self._explain(error) + self.stderr_tail()
                        if isinstance(error.__cause__ or error, NotSignedIn):
                            self._failure_type = SignInNeeded
                        refused = type(error) is MCPError
                        if self._opened.is_set() or not refused:
                            break
        finally:
            self._broken = True
            self._opened.set()

    async def _serve(self, mode: str) -> None:
        if self._target.url:
            transport = http_transport(self._target, self._redactor, self._authorizer)
        else:
            self._child = Child(self._target, self._redactor)
            transport = self._child.transport()
        async with Client(
            transport,
            mode=mode,
            cache=None,
            validate_tool_results=False,
            elicitation_callback=_refuse_held_question,
            middleware=[self._adapt],
        ) as client:
            await self._list_tools(client)
            self._client = client
            self._opened.set()
            await anyio.sleep_forever()

    async def _list_tools(self, client: Client) -> None:
        self._next_listing = listing = Listing()
        await listing.read(client)
        self.listing = listing

    async def _adapt(
        self, message: Any, send: Callable[[Any], Awaitable[dict[str, Any]]]
    ) -> dict[str, Any]:
        """Sees each message that we send, and its result before the SDK has checked it."""
        if message.method == "initialize":  # Its protocols would hold a question's request open.
            offered = {
                k: v for k, v in message.params["capabilities"].items() if k != "elicitation"
            }
            message = replace(message, params={**message.params, "capabilities": offered})
        result = await send(message)
        if message.method == "tools/list":
            return self._next_listing.screen(result, message.context.protocol_version)
        if message.method == "tools/call" and is_input_required(result):
            try:  # Left to the SDK, this would look like a finished call with a bad result.
                validate_server_result(message.method, message.context.protocol_version, result)
                types.InputRequiredResult.model_validate(result, by_name=False)
            except ValidationError:
                raise ErrorAnswer(
                    f"{self._target} asked a question that is not valid MCP"
                ) from None
        return result

    async def _translate(self, error: Exception, limit: str) -> Exception:
        target, cause = self._target, error.__cause__
        if isinstance(error, ErrorAnswer):
            return error
        if isinstance(error, TimeoutError):
            return McpCallError(f"{target} did not answer within {limit}")
        if isinstance(error, ValidationError):
            return UnusableOutput(f"{target} ran the tool, but {self._explain(error)}")
        if never_arrived(cause):
            kind = SessionEnded if isinstance(cause, SessionLost) else McpUnavailable
            return kind(f"{target} did not take the call: {self._explain(error)}")
        if isinstance(error, ConnectionClosedError) and self._child:
            self._broken = True
            await self._wait_for_stderr()
            return McpCallError(f"{target} exited during the call{self.stderr_tail()}")
        if type(error) is MCPError and self._is_answer(error):
            message = f"{self._redactor.clean(error.message)} (error {error.code})"
            match error.code, error.data:
                case types.MISSING_REQUIRED_CLIENT_CAPABILITY, {
                    "requiredCapabilities": {"elicitation": _}
                } if not self.is_modern:
                    return WantsElicitation(message)
            return ErrorAnswer(message, error.code, error.data)
        return McpCallError(f"the call to {target} failed: {self._explain(error)}")

    def _is_answer(self, error: MCPError) -> bool:
        """An SDK makes up errors when a reply is lost or garbled, and a proxy passes its own on."""
        if error.code in (types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT):
            return not _LOST_REPLY.search(error.message)  # Servers use these codes too.
        by_http = error.code == types.INVALID_REQUEST and bool(self._target.url)
        return not (by_http or error.code == types.PARSE_ERROR)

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
        elif isinstance(error, McpUnavailable | BadStatus) or isinstance(cause, BadStatus):
            text = str(cause or error)
        elif isinstance(error, ConnectionClosedError) and self._child:
            text = "it exited"
        elif isinstance(error, ConnectionClosedError) and never_arrived(cause):
            text = f"could not connect ({str(cause) or 'timed out'})"
        else:
            text = str(error) if isinstance(error, MCPError) else f"{type(error).__name__}: {error}"
        return brief(self._redactor.clean(text), 500)


async def _refuse_held_question(context: object, params: object) -> types.ErrorData:
    """An error, because a server might take "decline" for a person's word and act on it."""
    return types.ErrorData(code=types.INVALID_REQUEST, message=_ONLY_DURABLY)


def _first_leaf(error: BaseException) -> BaseException:
    return _first_leaf(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
