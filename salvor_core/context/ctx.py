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
from contextlib import asynccontextmanager, contextmanager
from datetime import datetime, timedelta
from functools import cache
from itertools import islice
from typing import (
    TYPE_CHECKING,
    Any,
    Literal,
    NoReturn,
    ParamSpec,
    Protocol,
    TypeVar,
    TypeVarTuple,
    overload,
)

from ..journal import WholeLogNeeded
from ..log import AnyEvent, Opening, format_time, kinds, parse_time, present, to_datetime
from ..specs import (
    Agent,
    Budgets,
    Clock,
    ModelChoice,
    ModelClient,
    OnText,
    Prices,
    Store,
    Tool,
    ToolCall,
)
from ..values import (
    InvalidValue,
    Json,
    LimitExceeded,
    SalvorError,
    SchemaViolation,
    Typed,
    clone,
    decode,
    hash_value,
    masked,
    ordered_json,
    to_json,
    validate_labels,
)
from .budgets import budgets_of
from .calls.approvals import refusal, seek_approval
from .calls.dedupe import end_claim_wait, skip_claim_wait
from .calls.model import ModelCall
from .calls.reads import Read
from .calls.tool import RecordedCall
from .children import Child, await_children, join_child, start_child
from .errors import CallFailed, Expired
from .execution import drive_by_hand
from .funds import allowance_of
from .generations import ask_to_restart, run_generations
from .lane_group import MAX_ITEMS, LaneGroup, OnError
from .meters import BudgetMeter
from .repeats import UnconfirmedWrites
from .request import ModelRequest
from .results import Reply, Result, false_if_refused
from .scheduling.lane import Lane
from .services import Services, random_bits
from .snapshots import Items, Loop
from .unawaited import must_be_awaited
from .waits import await_answer, await_retry, open_wait, park_on_failure, seconds_in

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")
Item = TypeVar("Item")
Others = TypeVarTuple("Others")
P = ParamSpec("P")
OnBudget = Literal["park", "fail"]
Duration = float | timedelta
Returned = TypeVar("Returned", covariant=True)


class _Flow(Protocol[Returned]):
    """A `Flow`, which is defined in a layer above."""

    async def run(self, ctx: RunCtx, input: Json, old: bool) -> Returned: ...


class RunCtx:
    """One lane's view of a run. Each operation returns what the log holds, or else does the thing.

    A call's result is durable before it is returned. Cancelling an operation stops the whole run
    and leaves it recoverable; a write that was in flight is then in doubt.
    """

    __slots__ = ("_lane",)

    def __init__(self, lane: Lane) -> None:
        self._lane = lane

    @staticmethod
    @asynccontextmanager
    async def open(
        store: Store,
        run_id: str,
        *,
        clock: Clock | None = None,
        random: Callable[[], int] | None = None,
    ) -> AsyncIterator[RunCtx]:
        """Drive one run on an open store without a `Runtime`. Parking leaves the block quietly."""
        services = Services(clock or Clock(), random or random_bits)
        async with drive_by_hand(store, run_id, services) as lane:
            yield RunCtx(lane)

    @property
    def run_id(self) -> str:
        return self._lane.run_id

    @property
    def labels(self) -> dict[str, str]:
        return self._lane.labels

    @property
    def deps(self) -> Any:
        """The application's object. What is read from it is not recorded, so prefer a tool."""
        return self._lane.services.deps

    @property
    def replaying(self) -> bool:
        """For keeping logs quiet. Never let it change which operations are asked for."""
        return not self._lane.live

    async def now(self) -> datetime:
        """The time in UTC, the same on every replay."""
        clock = self._lane.services.clock
        recorded = await self._observe(kinds.NowObserved, "now", lambda: format_time(clock.now()))
        return to_datetime(parse_time(recorded))

    async def random(self) -> int:
        """64 random bits, the same on every replay."""
        return int(await self._observe(kinds.RandomObserved, "value", self._lane.services.random))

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
            return (await self._delegate(tool, tool.agent, self._to_json(input))).output
        with lane:
            if not lane.scope.batched:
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
            return await self._delegate(tool, tool.agent, self._to_json(input))
        with lane:
            if not lane.scope.batched:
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
        purpose: str | None = None,
    ) -> Reply:
        """Ask a model, within every enclosing budget. Raises `ModelFailed` once retries are spent.

        With no client, the request's `model` chooses one. `on_text` is silent on replay. The
        text of a call with a `purpose`, such as "summary", is internal, as a sub-agent's is.
        """
        lane = self._lane
        with lane:
            if not lane.scope.batched:
                await self._admit_caller()
            built = request if isinstance(request, ModelRequest) else ModelRequest(request)
            options = pricing, on_text, record_prompt, built is request, purpose
            return await ModelCall(lane, built, client, *options).run()

    model_call_streaming = model_call

    @overload
    async def run(self, program: Agent[T] | _Flow[T], input: object = None) -> T: ...
    @overload
    async def run(self, program: object, input: object = None) -> Any: ...
    @must_be_awaited
    async def run(self, program: object, input: object = None) -> Any:
        """Run an agent, a graph or a flow in this log and under these budgets, for its output."""
        return await self._lane.services.run_child(self, program, input)

    @overload
    async def start(
        self,
        program: Agent[T] | _Flow[T],
        input: object = None,
        *,
        labels: Mapping[str, str] | None = None,
        budgets: Budgets | None = None,
    ) -> Child[T]: ...
    @overload
    async def start(
        self,
        program: object,
        input: object = None,
        *,
        labels: Mapping[str, str] | None = None,
        budgets: Budgets | None = None,
    ) -> Child[Any]: ...
    @must_be_awaited
    async def start(
        self,
        program: object,
        input: object = None,
        *,
        labels: Mapping[str, str] | None = None,
        budgets: Budgets | None = None,
    ) -> Child[Any]:
        """Start an agent, a graph or a flow as a run of its own, once, whatever crashes.

        It has this run's labels and `labels`, and spends from the budgets around this call as well
        as from `budgets`. This run does not complete while it is open, and abandons it on failing.
        """
        with self._lane:
            return await start_child(self._lane, program, input, labels, budgets)

    @overload
    async def join(self, child: Child[T]) -> T: ...
    @overload
    async def join(self, child: str) -> Any: ...
    @must_be_awaited
    async def join(self, child: Child[Any] | str) -> Any:
        """A child's output, once it has one. Raises `ChildFailed` if it fails or is abandoned."""
        with self._lane:
            return await join_child(self._lane, child)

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
        snapshots: Items | None = ...,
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
        snapshots: Items | None = ...,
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
        snapshots: Items | None = None,
    ) -> list[Any]:
        """Run `function(ctx, item)` for each item, on its own lane. Results keep the items' order.

        After a failure no new item starts and those in flight finish. Then the run parks, so that
        `resume` redoes only the failed calls; or with `on_error="raise"` the failure is raised.
        With `"collect"` each item yields a `Result`, until there are more than `max_failures`.
        `budgets` is each item's own. `after[i]` lists the earlier items that item `i` waits for.
        An engine passes `snapshots`, so that items that have finished are not replayed.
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
            if budgets is None and on_budget == "park":
                return await function(ctx, listed[index])
            with ctx.limit(budgets, on_budget=on_budget):
                return await function(ctx, listed[index])

        lane = self._lane
        with lane:
            return await LaneGroup(
                lane, work, len(listed), concurrency, on_error, max_failures, after, snapshots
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
            if name not in lane.scope.patches:
                recorded = await lane.peek_recorded(patch=name)
                if applied := recorded is None or recorded.kind == "PatchApplied":
                    (lane.take if recorded else lane.emit)(kinds.PatchApplied, {"name": name})
                    await lane.await_turn()
                lane.rescope(patches={**lane.scope.patches, name: applied})
            return lane.scope.patches[name]

    @overload
    async def ask(
        self,
        reason: str,
        schema: TypeForm[T],
        *,
        value: object = None,
        timeout: Duration | None = None,
        node: str | None = None,
    ) -> T: ...
    @overload
    async def ask(
        self,
        reason: str,
        schema: Mapping[str, Json] | bool = True,
        *,
        value: object = None,
        timeout: Duration | None = None,
        node: str | None = None,
    ) -> Json: ...
    @must_be_awaited
    async def ask(
        self,
        reason: str,
        schema: Any = True,
        *,
        value: object = None,
        timeout: Duration | None = None,
        node: str | None = None,
    ) -> Any:
        """Park until a person gives an answer that fits a JSON Schema or a type.

        `value` is shown with the question. Raises `Expired` when `timeout` passes first. An answer
        that fits a type's schema but fails its validators is asked for again, with the reason.
        """
        kind, shown = "ask" if node is None else "gate", {"value": self._to_json(value)}
        shown["node"] = node
        if isinstance(schema, Mapping | bool):
            answer = await self._wait(kind, reason, to_json(schema), timeout, **shown)
            return answer if node or self._lane.before_upgrade else false_if_refused(answer)
        typed: Typed[Any] = Typed(schema)
        question = reason
        while True:
            answer = await self._wait(kind, question, to_json(typed.schema), timeout, **shown)
            problem = await self.objection("answer", lambda: typed_problem(typed, answer))  # noqa: B023
            if problem is None:
                return typed.parse(await self.fill_defaults(typed, answer))
            question = f"{reason} (The last answer was refused: {problem})"

    @must_be_awaited
    async def sleep(self, duration: Duration) -> None:
        """Sleep durably. Up to five seconds happens in place; longer parks the run."""
        lane = self._lane
        with lane:
            wait = await open_wait(lane, "timer", "sleeping", True, seconds_in(duration))
            await await_answer(lane, wait)
            await lane.commit_result()

    @must_be_awaited
    async def signal(self, name: str, *, timeout: Duration | None = None) -> Json:
        """The payload of the next signal of this name, even one sent earlier; or `Expired`."""
        reason = f"waiting for signal `{name}`"
        return await self._wait("signal", reason, True, timeout, name=to_json(str(name)))

    @must_be_awaited
    async def continue_as_new(self, state: object = None) -> NoReturn:
        """Start the flow again with `state` as its input. No later drive replays what came before.

        The run keeps its id, its log, its spending and the signals that it has not read.
        """
        with self._lane:
            restart = ask_to_restart(self._lane, state)
        raise restart

    @must_be_awaited
    async def fail_run(self, error: str) -> None:
        """End the run as failed, for good."""
        await self._end(kinds.RunFailed, {"error": to_json(str(error))})

    @contextmanager
    def limit(
        self,
        budgets: Budgets | None,
        *,
        on_budget: OnBudget = "park",
        again: BudgetMeter | None = None,
    ) -> Iterator[BudgetMeter | None]:
        """Put this block under a budget. With `"fail"`, any budget opened in it raises instead.

        To go on spending from an earlier block's budget, pass what that one gave as `again`.
        """
        lane = self._lane
        meters, fails = lane.scope.meters, lane.scope.budgets_fail or on_budget == "fail"
        meter = again or (None if budgets is None else BudgetMeter(budgets, fails))
        if meter is not None and again is None:
            lane.add_meter(meter)
        before = lane.rescope(meters=(*meters, meter) if meter else meters, budgets_fail=fails)
        try:
            yield meter
        finally:
            lane.rescope(**before)

    @contextmanager
    def catching(self, when: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """Say that `CallFailed` is caught around this block, so its lanes raise and do not park."""
        lane = self._lane
        outer = lane.scope.is_caught
        lane.rescope(is_caught=lambda: when() or outer())
        try:
            yield
        finally:
            lane.rescope(is_caught=outer)

    # For writing a loop or an engine of your own. Flows seldom need these.

    @contextmanager
    def telling_model(self, unconfirmed: UnconfirmedWrites) -> Iterator[UnconfirmedWrites]:
        """In this block an `Unconfirmed` write with no declared key fails, and is not in doubt.

        It is kept in `unconfirmed`, which has further calls wait for a person. An inner block
        uses the outer one's, so that a sub-agent is no way around that person.
        """
        lane, outer = self._lane, self._lane.scope.unconfirmed
        before = lane.rescope(unconfirmed=(shared := unconfirmed if outer is None else outer))
        try:
            yield shared
        finally:
            lane.rescope(**before)

    @property
    def started(self) -> bool:
        """Whether the run's head has been recorded or replayed."""
        return self._lane.head is not None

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
        return any("steps" in account.limits for account in self._lane.scope.meters)

    def find_tool(self, name: str) -> Tool:
        return self._find(self._lane.services.find_tool, name)

    def find_agent(self, hash_or_name: str) -> Agent[Any]:
        return self._find(self._lane.services.find_agent, hash_or_name)

    def loop(self, name: str) -> Loop:
        """Begin a loop whose state is data, so that a resume can skip the passes it has made."""
        return Loop(self._lane, self._lane.position.text + name)

    async def generations(
        self, input: Json, run: Callable[[Json], Awaitable[T]], accept: Callable[[object], Json]
    ) -> T:
        """Call `run` on the input, and after each `continue_as_new` on the `accept`ed state."""
        return await run_generations(self._lane, input, run, accept)

    def client_for(self, choice: ModelChoice) -> ModelClient:
        """The client of a model. The drive stops if it lacks a key, or a price that it needs."""
        services = self._lane.services
        costed = any("cost_usd" in meter.limits for meter in self._lane.scope.meters)
        try:
            services.check_model(choice, costed)
            return services.client_for(choice.model, choice.client)
        except SalvorError as error:
            raise self._lane.halt(error) from None

    async def decide(
        self, kind: type[Any], find: Callable[[], Awaitable[Mapping[str, Json] | None]]
    ) -> Mapping[str, Json] | None:
        """Record what `find` returns, unless that is None, as an event. A replay never calls it."""
        lane = self._lane
        with lane:
            if recorded := await lane.peek_recorded():
                if recorded.kind != kind.__name__:
                    return None
                found: Mapping[str, Json] | None = lane.take(kind, {}).payload
            elif (found := await find()) is not None:
                lane.emit(kind, found := to_json(found))
            if found is not None:
                await lane.commit_result()
            return found

    async def retried(self, error: CallFailed) -> AnyEvent | None:
        """If the run has parked on this failure, wait there again, for what ends that wait."""
        with self._lane:
            return await await_retry(self._lane, error.event)

    async def hand_off(
        self, first: Agent[Any], target: Agent[Any] | str | None, required: bool = True
    ) -> Agent[Any] | None:
        """Record that an agent takes over the conversation that `first` began, and return it.

        With no `target`, this only replays a handoff, if one is recorded here.
        """
        return await self._lane.services.hand_off(self, first, target, required)

    async def begin(
        self, agent_hash: str, input: object, labels: Mapping[str, str] | None = None
    ) -> Json:
        """Record the head of an agent run, and return the input as it was recorded."""
        return await self._begin(kinds.RunStarted, {"agent_def_hash": agent_hash}, input, labels)

    async def begin_graph(
        self, graph_hash: str, input: object, labels: Mapping[str, str] | None = None
    ) -> Json:
        return await self._begin(kinds.GraphRunStarted, {"graph_hash": graph_hash}, input, labels)

    async def begin_flow(
        self, name: str, input: object, labels: Mapping[str, str] | None = None
    ) -> Json:
        return await self._begin(kinds.FlowRunStarted, {"flow": name}, input, labels)

    async def complete_run(self, output: object) -> None:
        await self._end(kinds.RunCompleted, {"output": to_json(output)})

    async def node_entered(self, node: str, scope: str | None = None) -> None:
        await self._mark(kinds.NodeEntered, {"node": node}, scope)

    async def node_exited(
        self, node: str, scope: str | None = None, outcome: str | None = None
    ) -> None:
        fields = {"node": node} if outcome is None else {"node": node, "outcome": outcome}
        await self._mark(kinds.NodeExited, fields, scope)

    async def node_skipped(self, node: str, reason: str, scope: str | None = None) -> None:
        await self._mark(kinds.NodeSkipped, {"node": node, "reason": reason}, scope)

    async def branch_taken(self, node: str, case: str, scope: str | None = None) -> None:
        await self._mark(kinds.BranchTaken, {"node": node, "case": case}, scope)

    async def map_fanned_out(self, node: str, items: list[Json], scope: str | None = None) -> None:
        await self._mark(kinds.MapFannedOut, {"node": node, "items": to_json(items)}, scope)

    async def map_iteration_started(self, node: str, index: int, scope: str | None = None) -> None:
        lane, fields = self._lane, {"node": node, "index": index, **present(scope=scope)}
        child_run = hash_value({"index": index, "node": node, "parent_run": lane.run_id})
        with lane:  # A fork derives other child ids, so they are not compared.
            await lane.record(kinds.MapIterationStarted, {**fields, "child_run": child_run}, fields)

    async def map_iteration_joined(self, node: str, index: int, scope: str | None = None) -> None:
        await self._mark(kinds.MapIterationJoined, {"node": node, "index": index}, scope)

    async def fold_iteration_started(self, node: str, index: int, scope: str | None = None) -> None:
        await self._mark(kinds.FoldIterationStarted, {"node": node, "index": index}, scope)

    async def fold_iteration_joined(self, node: str, index: int, scope: str | None = None) -> None:
        await self._mark(kinds.FoldIterationJoined, {"node": node, "index": index}, scope)

    async def fold_converged(
        self, node: str, winner_index: int, reason: str, scope: str | None = None
    ) -> None:
        fields = {"node": node, "winner_index": winner_index, "reason": reason}
        await self._mark(kinds.FoldConverged, fields, scope)

    async def child_started(
        self, program: str, input: Json, **definition: Json
    ) -> Mapping[str, Json]:
        """Mark the start of a child, and return what was recorded. Its definition may change."""
        lane, compared = self._lane, {"program": program, "input": input}
        with lane:
            return dict(
                (await lane.record(kinds.ChildStarted, compared | definition, compared)).payload
            )

    async def child_finished(self, program: str) -> None:
        await self._mark(kinds.ChildFinished, {"program": program}, None)

    def stop(self, error: Exception) -> BaseException:
        """Stop this drive with an error that the flow cannot catch. Raise the result."""
        return self._lane.halt(error)

    def need_whole_log(self) -> BaseException:
        """Have the run driven again with no snapshot, for something that one lacks. Raise this."""
        return self._lane.halt(WholeLogNeeded())

    def item_finished(self, index: int, result: Result) -> None:
        """Let `Runtime.items` see the result of an item that did not run on a lane."""
        if observer := self._lane.services.replay_observer:
            observer.item(self.position, index, result)

    def scope(self, name: str | int) -> _Scope:
        """Number the calls in this block by themselves, so that their keys survive a fork."""
        return _Scope(self._lane, str(name))

    @asynccontextmanager
    async def batch(self) -> AsyncIterator[None]:
        """Let each result share a commit with the next intent. For code that has no effects."""
        lane = self._lane
        before = lane.rescope(batched=True)
        try:
            yield
        finally:
            lane.rescope(**before)
            if not lane.scheduler.halted:
                with lane:
                    await lane.commit_result()

    @must_be_awaited
    async def suspend(self, reason: str, schema: Json = True) -> None:
        """Open a wait. `await_resume` must come next; `ask` does both."""
        lane = self._lane
        with lane:
            lane.expect_resume(await open_wait(lane, "ask", reason, to_json(schema)))

    async def budget_exceeded(self, budget: Mapping[str, Json], observed: float) -> None:
        """Open a wait for a budget that the caller keeps itself. `await_resume` must come next."""
        lane = self._lane
        limit = to_json({"kind": str(budget["kind"]), "limit": float(budget["limit"])})
        with lane:
            fields = {"budget": limit, "observed": float(observed)}
            lane.expect_resume(await lane.record(kinds.BudgetExceeded, fields))
            await lane.commit_result()

    @must_be_awaited
    async def await_resume(self) -> Json:
        """Park until the wait that was just opened is answered, and return the answer."""
        lane = self._lane
        wait = lane.expect_resume(None)
        with lane:
            if wait is None:
                raise lane.misuse("await_resume() was called with no wait open")
            return await self._answer(wait)

    async def await_other_run(self, run_id: str, reason: str | None, look_again: float) -> None:
        """Park on a `claim` wait while there is a `reason`, such as a doubt in that run."""
        lane = self._lane
        with lane:
            recorded = await lane.peek_recorded()
            waited = recorded is not None and recorded.payload.get("kind") == "claim"
            if recorded is not None and (not waited or await skip_claim_wait(lane)):
                return
            if reason is not None and not waited:
                await open_wait(lane, "claim", reason, True, value={"run_id": run_id})
            while reason is not None:
                await lane.park(look_again)
            end_claim_wait(lane)

    async def objection(self, name: str, find: Callable[[], str | None]) -> str | None:
        """Check the last result. An objection is recorded, so new wording cannot break a replay."""
        lane, find = self._lane, cache(find)
        with lane:
            # With no objection a branch went straight on, so its replay must not wait for a turn.
            cursor, seq = lane.cursor, lane.last.seq if lane.last else 0
            went_on = seq < cursor.lane_ends.get(lane.name, 0)
            if lane.name and seq not in cursor.objected and (went_on or find() is None):
                return None
            if recorded := await lane.peek_recorded():
                if recorded.kind != "Decided" or recorded.payload["name"] != name:
                    return None
            elif find() is None:
                return None
            fields = {"name": name, "value": None if recorded else to_json(find())}
            return str((await lane.record(kinds.Decided, fields, {"name": name})).payload["value"])

    async def fill_defaults(self, typed: Typed[Any], value: Json) -> Json:
        """`value` with the defaults that factories made on the first drive, such as ids."""

        def fill() -> str | None:
            return (filled := typed.fill_defaults(value)) and ordered_json(filled)

        recorded = await self.objection("defaults", fill)
        return value if recorded is None else decode(recorded.encode())

    def _tool(self, tool: object) -> Tool:
        """The tool to call, under the approval rule that it had when this run of a flow began."""
        if isinstance(tool, str):
            tool = self.find_tool(tool)
        if not isinstance(tool, Tool):
            raise InvalidValue(
                f"{tool!r} is not a tool. Decorate the function with @tool, or if it changes"
                " nothing, use ctx.read"
            )
        head = self._lane.head
        rules = head.payload.get("approvals") if head and head.kind == "FlowRunStarted" else None
        if rules and tool.name in rules:
            return self._lane.services.with_approvals({tool.name: tool}, rules)[tool.name]
        return tool

    def _to_json(self, value: object) -> Json:
        return to_json(masked(value) if self._lane.before_upgrade else value)

    async def _admit_caller(self) -> None:
        """Yield once for a task of the flow's own, so that sharing a context always shows."""
        if self._lane.task not in (None, asyncio.current_task()):
            await asyncio.sleep(0)
            self._lane.check_not_halted()

    async def _delegate(self, tool: Tool, agent: Agent[Any], input: Json) -> Result:
        lane, refused = self._lane, None
        with lane:
            while (asked := await seek_approval(lane, tool, input, False, bool(refused))) and (
                asked.verdict == "refused"
            ):
                refused = refusal(lane, tool)
                if not await await_retry(lane, refused.event):
                    await lane.commit_result()
                    lane.expect_examined([refused])
                    return Result(error=refused, before_upgrade=lane.before_upgrade)
        task = input["input"] if isinstance(input, dict) and set(input) == {"input"} else input
        answer = await self.run(agent, task)
        output = agent.output.dump(answer) if agent.output else to_json(answer)
        return Result(output, before_upgrade=lane.before_upgrade)

    async def _observe(self, kind: type[Any], field: str, read: Callable[[], Json]) -> Json:
        lane = self._lane
        with lane:
            observed = {} if await lane.peek_recorded() else {field: read()}
            return (await lane.record(kind, observed, {})).payload[field]

    def _find(self, find: Callable[[str], T], name: str) -> T:
        try:
            return find(name)
        except SalvorError as error:  # What is installed is not recorded, so it cannot be caught.
            raise self._lane.halt(error) from None

    async def _wait(
        self, kind: str, reason: str, schema: Json, timeout: Duration | None, **shown: Json
    ) -> Json:
        lane, seconds = self._lane, None if timeout is None else seconds_in(timeout)
        with lane:
            return await self._answer(await open_wait(lane, kind, reason, schema, seconds, **shown))

    async def _answer(self, wait: Opening) -> Json:
        answer = await await_answer(self._lane, wait)
        await self._lane.commit_result()
        if answer.kind != "Resumed":
            deadline, reason = wait.payload.get("deadline"), wait.payload.get("reason")
            raise Expired(f"nothing came by {deadline}: {reason}")
        return clone(answer.payload["input"])

    async def _mark(self, kind: type[Any], fields: dict[str, Json], scope: str | None) -> None:
        lane = self._lane
        if scope is not None:
            fields["scope"] = scope
        with lane:
            if lane.scope.batched and lane.live:  # Twice for each node, so it skips a coroutine.
                lane.emit(kind, fields)
            else:
                await lane.record(kind, fields)

    async def _begin(
        self,
        kind: type[Any],
        program: dict[str, Json],
        input: object,
        labels: Mapping[str, str] | None,
    ) -> Json:
        lane = self._lane
        if lane.head is not None:
            raise lane.misuse("the run was begun twice")
        with lane:
            if await lane.peek_recorded():
                head = lane.take(kind, program)
            else:
                fields = present(labels=None if labels is None else validate_labels(labels))
                head = lane.emit(kind, {**program, "input": to_json(input), **fields}, urgent=True)
            budgets = budgets_of(head)
            meters = (BudgetMeter(budgets, fails=False, whole_run=True),) if budgets else ()
            allowance, runs = allowance_of(head), lane.services.child_runs
            if runs is not None and runs.funds is not None:
                runs.funds.begin(head, allowance, meters)
            lane.begin(head, (allowance, *meters) if allowance else meters)
            await lane.commit_result()
        return clone(head.payload["input"])

    async def _end(self, kind: type[Any], payload: dict[str, Json]) -> None:
        lane = self._lane
        if lane.name:
            raise lane.misuse("a branch tried to end the whole run")
        if not lane.scope.batched:
            await asyncio.sleep(0)  # So that a task which the flow left behind shows itself.
        with lane:
            if kind is kinds.RunCompleted:
                await await_children(lane)
            worded_earlier = kind is kinds.RunFailed and lane.before_upgrade
            await lane.record(kind, payload, {} if worded_earlier else None)
            if lane.live:
                await lane.commit()
        lane.halt()


def typed_problem(typed: Typed[Any], value: Json) -> str | None:
    """Why `value` does not make the type, or None if it does."""
    try:
        typed.check_names(value, False, "the answer")
        typed.parse(value)
    except SchemaViolation as error:
        return "; ".join(map(str, error.violations))
    return None


class _Scope:
    """`RunCtx.scope`. A graph enters one for each node, so it is no generator."""

    __slots__ = ("_lane", "_name", "_outer")

    def __init__(self, lane: Lane, name: str) -> None:
        self._lane, self._name = lane, name

    def __enter__(self) -> None:
        self._outer = self._lane.position
        self._lane.move_to(self._outer.enter(self._name))

    def __exit__(self, *_: object) -> None:
        self._lane.move_to(self._outer)
