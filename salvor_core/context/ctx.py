"""`RunCtx`: everything that a run does to the world, or learns from it, goes through here."""

from __future__ import annotations

import asyncio
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar, TypeVarTuple, overload

from ..log import format_time, parse_time, to_datetime
from ..specs import Agent, Budgets, Clock, ModelClient, OnText, Prices, Store, Tool, ToolCall
from ..values import (
    InvalidValue,
    Json,
    LimitExceeded,
    SalvorError,
    to_json,
)
from .asking import Asking
from .budgets import Account
from .calls.approvals import refusal, seek_approval
from .calls.model import ModelCall
from .calls.reads import Read
from .calls.request import ModelRequest
from .calls.tool import RecordedCall
from .direct_calls import FlowCode
from .execution import conclude
from .lane_group import MAX_ITEMS, Fan, OnError
from .pools import follow_thread_pools
from .results import Reply, Result
from .scheduling.lane import Lane, Position
from .scheduling.scheduler import Session
from .standalone import open_context
from .unawaited import must_be_awaited, notice_unawaited_helpers
from .waits import await_retry, park_on_failure

if TYPE_CHECKING:
    from ..runtime import Flow

T = TypeVar("T")
Item = TypeVar("Item")
Others = TypeVarTuple("Others")
P = ParamSpec("P")
OnBudget = Literal["park", "fail"]


class RunCtx(Asking):
    """One lane's view of a run. Each operation returns what the log holds, or else does the thing.

    A call's result is durable before it is returned. Cancelling an operation stops the whole run
    and leaves it recoverable; a write that was in flight is then in doubt.
    """

    __slots__ = ()

    @staticmethod
    def open(
        store: Store,
        run_id: str,
        *,
        clock: Clock | None = None,
        random: Callable[[], int] | None = None,
    ) -> AbstractAsyncContextManager[RunCtx]:
        """Drive one run on an open store without a `Runtime`. Parking leaves the block quietly."""
        return open_context(RunCtx, store, run_id, clock, random)

    @property
    def run_id(self) -> str:
        return self._lane.session.run_id

    @property
    def started(self) -> bool:
        """Whether the run's head has been recorded or replayed."""
        return self._lane.session.head is not None

    @property
    def labels(self) -> dict[str, str]:
        return self._lane.labels

    @property
    def deps(self) -> Any:
        """The application's object. What is read from it is not recorded, so prefer a tool."""
        return self._lane.session.services.deps

    @property
    def replaying(self) -> bool:
        """For keeping logs quiet. Never let it change which operations are asked for."""
        return not self._lane.session.live

    @property
    def before_upgrade(self) -> bool:
        """Whether an earlier release recorded this lane's next step, so no new check applies."""
        return self._lane.before_upgrade

    @property
    def position(self) -> str:
        """The enclosing scopes, from which idempotency keys derive."""
        return self._lane.position.text

    @property
    def place(self) -> tuple[str, int]:
        """This lane's name, and the position of its latest event (-1 if it has none)."""
        return self._lane.name, self._lane.last.seq if self._lane.last else -1

    @property
    def limits_steps(self) -> bool:
        """Whether an enclosing budget limits model calls."""
        return any("steps" in account.limits for account in self._lane.accounts)

    def find_tool(self, name: str) -> Tool:
        return self._find(self._lane.session.services.find_tool, name)

    def find_agent(self, hash_or_name: str) -> Agent[Any]:
        return self._find(self._lane.session.services.find_agent, hash_or_name)

    async def now(self) -> datetime:
        """The time in UTC, the same on every replay."""
        clock = self._lane.session.services.clock
        recorded = await self._observe("NowObserved", "now", lambda: format_time(clock.now()))
        return to_datetime(parse_time(recorded))

    async def random(self) -> int:
        """64 random bits, the same on every replay."""
        return int(
            await self._observe("RandomObserved", "value", self._lane.session.services.random)
        )

    @overload
    async def call(
        self, tool: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def call(self, tool: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload  # Typing cannot leave the `ToolCall` out, so these tools' arguments go unchecked.
    async def call(
        self, tool: Callable[[*Others, ToolCall[Any]], Awaitable[T]], /, *args: Any, **kwargs: Any
    ) -> T: ...
    @overload
    async def call(
        self, tool: Callable[[*Others, ToolCall[Any]], T], /, *args: Any, **kwargs: Any
    ) -> T: ...
    @overload
    async def call(self, tool: str, /, *args: Any, **kwargs: Any) -> Any: ...
    @must_be_awaited
    async def call(self, tool: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a tool once, whatever crashes, for an output of the type that it returns.

        Raises `ToolFailed` if it failed or was refused. A write that happened never raises that:
        if its output is unusable, the run parks until `resolve` gives it another.
        """
        tool, lane = self._tool(tool), self._lane
        input = tool.input_of(args, kwargs)
        if tool.agent is not None:
            return (await self._delegate(tool, tool.agent, lane.to_json(input))).output
        with lane:
            if not lane.batched:
                await self._admit_caller()
            result = await RecordedCall(lane, tool, input, exact=True, typed=True).run()
            if result.error is not None and result.error.failure.performed:
                await park_on_failure(lane, result.error)
        return result.output

    @overload
    async def read(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def read(
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @must_be_awaited
    async def read(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Record what any function returns, as for a read tool. It may run again after a crash.

        The arguments are not recorded. Raises `ToolFailed` once its retries are spent.
        """
        read: Any = Read(name, function, args, kwargs)
        return await self.call(read)

    @must_be_awaited
    async def tool_call(
        self,
        tool: Tool | str,
        input: object = None,
        key: str | None = None,
        *,
        output_schema: Json | None = None,
        exact: bool = False,
    ) -> Result:
        """Like `call`, with a whole object as the input, and a failure in `Result.failure`.

        This parks for an approval, for a tool that suspends and for a write in doubt. `key`
        replaces the derived idempotency key; only a key that the tool declares deduplicates.
        With `exact`, a key of `input` that the tool does not take is a failure.
        """
        tool, lane = self._tool(tool), self._lane
        if tool.agent is not None:
            return await self._delegate(tool, tool.agent, lane.to_json(input))
        with lane:
            if not lane.batched:
                await self._admit_caller()
            return await RecordedCall(lane, tool, input, key, output_schema, exact).run()

    @must_be_awaited
    async def model_call(
        self,
        client: ModelClient | None,
        request: Mapping[str, Json] | ModelRequest,
        on_text: OnText | None = None,
        *,
        pricing: Prices | None = None,
        record_prompt: bool = False,
    ) -> Reply:
        """Ask a model, within every enclosing budget. Raises `ModelFailed` once retries are spent.

        With no client, the request's `model` chooses one. `on_text` is silent on replay.
        """
        lane = self._lane
        with lane:
            if not lane.batched:
                await self._admit_caller()
            built = request if isinstance(request, ModelRequest) else ModelRequest(request)
            options = pricing, on_text, record_prompt
            return await ModelCall(
                lane, built, client, *options, own_wording=built is request
            ).run()

    model_call_streaming = model_call

    @overload
    async def run(self, program: Agent[T] | Flow[T], input: object = None) -> T: ...
    @overload
    async def run(self, program: object, input: object = None) -> Any: ...
    @must_be_awaited
    async def run(self, program: object, input: object = None) -> Any:
        """Run an agent, a graph or a flow in this log and under these budgets, for its output."""
        return await self._lane.session.services.run_child(self, program, input)

    @overload
    async def map(
        self,
        function: Callable[[RunCtx, Item], Awaitable[T]],
        items: Iterable[Item],
        *,
        concurrency: int = ...,
        on_error: Literal["park", "raise"] = ...,
        max_failures: int | None = ...,
        budgets: Budgets | None = ...,
        on_budget: OnBudget = ...,
        after: Sequence[Iterable[int]] | None = ...,
    ) -> list[T]: ...
    @overload
    async def map(
        self,
        function: Callable[[RunCtx, Item], Awaitable[T]],
        items: Iterable[Item],
        *,
        concurrency: int = ...,
        on_error: Literal["collect"],
        max_failures: int | None = ...,
        budgets: Budgets | None = ...,
        on_budget: OnBudget = ...,
        after: Sequence[Iterable[int]] | None = ...,
    ) -> list[Result[T]]: ...
    @must_be_awaited
    async def map(
        self,
        function: Callable[[RunCtx, Item], Awaitable[Any]],
        items: Iterable[Item],
        *,
        concurrency: int = 16,
        on_error: OnError = "park",
        max_failures: int | None = None,
        budgets: Budgets | None = None,
        on_budget: OnBudget = "park",
        after: Sequence[Iterable[int]] | None = None,
    ) -> list[Any]:
        """Run `function(ctx, item)` for each item, on its own lane. Results keep the items' order.

        After a failure no new item starts and those in flight finish. Then the run parks, so that
        `resume` redoes only the failed calls; or with `on_error="raise"` the failure is raised.
        With `"collect"` each item yields a `Result`, until there are more than `max_failures`.
        `budgets` is each item's own. `after[i]` lists the earlier items that item `i` waits for.
        """
        if type(concurrency) is not int or concurrency < 1:
            raise InvalidValue("concurrency must be a positive whole number")
        if on_error not in ("park", "collect", "raise") or on_budget not in ("park", "fail"):
            raise InvalidValue("on_error is park, collect or raise; on_budget is park or fail")
        if isinstance(items, set | frozenset):
            raise InvalidValue("a set has no order that could be replayed; sort it first")
        listed = list(islice(items, MAX_ITEMS + 1))
        if len(listed) > MAX_ITEMS:
            raise LimitExceeded(f"too many items; the limit is {MAX_ITEMS:,} items per map")

        async def work(lane: Lane, index: int) -> Any:
            ctx = RunCtx(lane)
            with ctx.limit(budgets, on_budget=on_budget):
                return await function(ctx, listed[index])

        lane = self._lane
        with lane:
            return await Fan(
                lane, work, len(listed), concurrency, on_error, max_failures, after
            ).run()

    @must_be_awaited
    async def gather(
        self, *branches: Callable[[RunCtx], Awaitable[Any]], on_error: OnError = "park"
    ) -> list[Any]:
        """Run each `branch(ctx)` at once, on its own lane. Failures go as in `map`."""
        for branch in branches:
            if not callable(branch):
                raise InvalidValue("gather takes functions of a context, as `lambda c: c.run(x)`")
        concurrency = max(len(branches), 1)
        return await self.map(
            lambda ctx, branch: branch(ctx), branches, concurrency=concurrency, on_error=on_error
        )

    @must_be_awaited
    async def patched(self, name: str) -> bool:
        """False for a run that passed this place before the change `name` was made, else True."""
        lane = self._lane
        with lane:
            if name not in lane.patches:
                recorded = await lane.replayed(patch=name)
                if applied := recorded is None or recorded.kind == "PatchApplied":
                    (lane.take if recorded else lane.emit)("PatchApplied", {"name": name})
                    await lane.take_turn()
                lane.patches = {**lane.patches, name: applied}
            return lane.patches[name]

    async def child_started(
        self, program: str, input: Json, **definition: Json
    ) -> Mapping[str, Json]:
        """Mark the start of a child, and return what was recorded. Its definition may change."""
        lane, compared = self._lane, {"program": program, "input": input}
        with lane:
            return dict(
                (await lane.record("ChildStarted", compared | definition, compared)).payload
            )

    async def child_finished(self, program: str) -> None:
        await self._mark("ChildFinished", {"program": program}, None)

    def stop(self, error: Exception) -> BaseException:
        """Stop this drive with an error that the flow cannot catch. Raise the result."""
        return self._lane.session.halt(error)

    def item_finished(self, index: int, result: Result) -> None:
        """Let `Runtime.items` see the result of an item that did not run on a lane."""
        if watcher := self._lane.session.watcher:
            watcher.item(self.position, index, result)

    def scope(self, name: str | int) -> _Scope:
        """Number the calls in this block by themselves, so that their keys survive a fork."""
        return _Scope(self._lane, str(name))

    @contextmanager
    def limit(self, budgets: Budgets | None, *, on_budget: OnBudget = "park") -> Iterator[None]:
        """Put this block under a budget. With `"fail"`, any budget opened in it raises instead."""
        lane = self._lane
        before = lane.accounts, lane.budgets_fail
        lane.budgets_fail |= on_budget == "fail"
        if budgets is not None:
            lane.accounts += (Account(budgets, lane.budgets_fail),)
        try:
            yield
        finally:
            lane.accounts, lane.budgets_fail = before

    @contextmanager
    def catching(self, when: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """Say that `CallFailed` is caught around this block, so its lanes raise and do not park."""
        lane = self._lane
        outer, lane.is_caught = lane.is_caught, lambda: when() or outer()
        try:
            yield
        finally:
            lane.is_caught = outer

    @asynccontextmanager
    async def batch(self) -> AsyncIterator[None]:
        """Let each result share a commit with the next intent. For code that has no effects."""
        lane = self._lane
        before, lane.batched = lane.batched, True
        try:
            yield
        finally:
            lane.batched = before
            if not lane.session.halted:
                with lane:
                    await lane.hand_over()

    def _tool(self, tool: object) -> Tool:
        """The tool to call, under the approval rule that it had when this run of a flow began."""
        if isinstance(tool, str):
            tool = self.find_tool(tool)
        if not isinstance(tool, Tool):
            raise InvalidValue(
                f"{tool!r} is not a tool. Decorate the function with @tool, or if it changes"
                " nothing, use ctx.read"
            )
        session = self._lane.session
        rules = session.head and session.head.payload.get("approvals")
        if rules and tool.name in rules and session.head and "flow" in session.head.payload:
            return session.services.with_approvals({tool.name: tool}, rules)[tool.name]
        return tool

    async def _admit_caller(self) -> None:
        """Yield once for a task of the flow's own, so that sharing a context always shows."""
        if self._lane.task not in (None, asyncio.current_task()):
            await asyncio.sleep(0)
            if self._lane.session.halted:
                raise self._lane.session.halt()

    async def _delegate(self, tool: Tool, agent: Agent[Any], input: Json) -> Result:
        lane, refused = self._lane, None
        with lane:
            while (asked := await seek_approval(lane, tool, input, False, bool(refused))) and (
                asked.verdict == "refused"
            ):
                refused = refusal(lane, tool)
                if not await await_retry(lane, refused.event):
                    await lane.hand_over()
                    lane.unexamined.append(refused)
                    return Result(error=refused, before_upgrade=lane.before_upgrade)
        task = input["input"] if isinstance(input, dict) and set(input) == {"input"} else input
        answer = await self.run(agent, task)
        output = agent.output.dump(answer) if agent.output else to_json(answer)
        return Result(output, before_upgrade=lane.before_upgrade)

    async def _observe(self, kind: str, field: str, read: Callable[[], Json]) -> Json:
        lane = self._lane
        with lane:
            observed = {} if await lane.replayed() else {field: read()}
            return (await lane.record(kind, observed, {})).payload[field]

    def _find(self, find: Callable[[str], T], name: str) -> T:
        try:
            return find(name)
        except SalvorError as error:  # What is installed is not recorded, so it cannot be caught.
            raise self._lane.session.halt(error) from None


async def run_session(session: Session, body: Callable[[RunCtx], Awaitable[object]]) -> None:
    """Run `body` until the run ends or rests. What went wrong is left in `session.error`."""
    follow_thread_pools()
    notice_unawaited_helpers()
    session.root.task = asyncio.current_task()
    error: BaseException | None = None
    try:
        if not session.halted:
            with FlowCode(session.root):
                await body(RunCtx(session.root))
    except BaseException as raised:
        error = raised
    await conclude(session, error)


class _Scope:
    __slots__ = ("_lane", "_name", "_outer")

    def __init__(self, lane: Lane, name: str) -> None:
        self._lane, self._name = lane, name

    def __enter__(self) -> None:
        self._outer: Position = self._lane.position
        self._lane.position = self._outer.enter(self._name)

    def __exit__(self, *_: object) -> None:
        self._lane.position = self._outer
