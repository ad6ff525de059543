"""`ctx.start` and `ctx.join`.

A start records `ChildRunRequested`, commits, makes the child's log, and records `ChildRunStarted`.
The child's id follows from its place in the program, so a drive that finds only the first event
makes the same run, and the store refuses it if it exists.

A child's end comes by mail, at any time. A join waits for it if need be, and records the outcome
in its own lane, so that a replay needs nothing but that lane's events.
"""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic

from typing_extensions import TypeVar

from ..log import Failure, State, kinds, present
from ..specs import Budgets
from ..values import InvalidValue, Json, SalvorError, Typed, brief, clone, validate_labels
from .errors import ChildFailed
from .funds import allowance_under
from .scheduling.lane import Lane
from .waits import await_answer, open_wait

T = TypeVar("T", default=Any, covariant=True)

_NAMESPACE = uuid.UUID("c41d7e52-93b6-4f0e-8a17-2d5b6c90e3f4")


@dataclass(frozen=True)
class Child(Generic[T]):
    """A run that `ctx.start` began. Pass it, or its `id`, to `ctx.join`."""

    id: str
    output_type: Typed[Any] | None = field(default=None, repr=False, compare=False)


async def start_child(
    lane: Lane,
    target: object,
    input: object,
    labels: Mapping[str, str] | None,
    budgets: Budgets | None,
) -> Child[Any]:
    if budgets is not None and not isinstance(budgets, Budgets):
        raise InvalidValue("budgets must be a Budgets")
    if (runs := lane.services.child_runs) is None or lane.head is None:
        raise lane.misuse("ctx.start needs a Runtime, which makes and drives the child")
    labels = validate_labels(labels) if labels else None
    try:
        program = runs.prepare(target)
    except SalvorError as error:  # What is installed is not recorded, so it cannot be caught.
        raise lane.halt(error) from None
    compared = {"program": program.label, "input": program.accept(input), "labels": labels}
    all_labels = validate_labels(lane.labels | labels) if labels else lane.labels
    place = lane.position.next_call()
    blocks = [meter for meter in lane.scope.meters if not meter.whole_run]
    if await lane.peek_recorded():
        request = lane.take(kinds.ChildRunRequested, compared).payload
    else:
        try:
            program.check(compared["input"])
        except SalvorError as error:
            raise lane.halt(error) from None
        child = _derive(lane.run_id, place)
        accounts = [meter.account or f"{child}:{n}" for n, meter in enumerate(blocks)]
        fields = present(**compared, budgets=budgets and budgets.to_dict())
        fields |= present(accounts=accounts or None) | {"child": child, "input": compared["input"]}
        request = lane.emit(kinds.ChildRunRequested, fields).payload
    child = request["child"]
    if runs.funds is not None:
        for meter, account in zip(blocks, request.get("accounts", ()), strict=False):
            runs.funds.share(meter, account)
    if not await lane.peek_recorded():
        lineage = lane.head.payload.get("lineage")
        head = {"input": request["input"], "parent": lane.run_id} | present(
            labels=all_labels or None,
            budgets=request.get("budgets"),
            allowance=allowance_under(lane.scope.meters),
            # A fork's children present the idempotency keys that its origin's did.
            lineage=lineage and _derive(lineage, place),
        )
        lane.yield_turn()
        await lane.commit()
        lane.check_not_halted()
        try:
            await runs.create(child, program, head)
        except SalvorError as error:
            raise lane.halt(error) from None
    else:
        runs.lend(child, program)
    await lane.record(kinds.ChildRunStarted, {"child": child})
    return Child(child, program.output_type)


async def join_child(lane: Lane, child: object) -> Any:
    if not isinstance(handle := Child(child) if isinstance(child, str) else child, Child):
        raise InvalidValue(f"ctx.join takes what ctx.start returned, or its id, not {child!r}")
    child, recorded = handle.id, await lane.peek_recorded()
    if recorded.kind == "Suspended" if recorded else child in lane.journal.state.children.open:
        reason = f"waiting for child run {child}"
        wait = await open_wait(lane, "child", reason, True, value={"run_id": child})
        await await_answer(lane, wait)
    if await lane.peek_recorded():
        end = lane.take(kinds.ChildRunJoined, {"child": child}).payload
    else:
        end = lane.emit(kinds.ChildRunJoined, await _end_of(lane, child)).payload
    await lane.await_turn()  # The end is in the child's log too, so it need not be committed yet.
    if end["state"] != State.COMPLETED:
        how = "failed" if end["state"] == State.FAILED else "was abandoned"
        why = f": {end['error']}" if end.get("error") else ""
        raise ChildFailed(Failure("child", f"child run {child} {how}{why}"), child, end["state"])
    if handle.output_type is None:
        return clone(end.get("output"))
    return handle.output_type.parse(end.get("output"), f"the output of child run {child}")


async def await_children(lane: Lane) -> None:
    """Hold a run that is about to complete until it has no open child."""
    if recorded := await lane.peek_recorded():
        waits = recorded.kind == "Suspended" and recorded.payload.get("kind") == "child"
    else:
        waits = bool(lane.journal.state.children.open)
    if waits:
        reason = "waiting for its child runs to end"
        await await_answer(lane, await open_wait(lane, "child", reason, True, value={}))


async def _end_of(lane: Lane, child: str) -> dict[str, Json]:
    end: Mapping[str, Json] | None = lane.journal.state.children.ended.get(child)
    if end is None and (runs := lane.services.child_runs):  # It was joined before, and forgotten.
        lane.yield_turn()
        try:
            end = await runs.end_of(child)
        except SalvorError as error:
            raise lane.halt(error) from None
    if end is None:
        raise lane.misuse(f"ctx.join was given `{brief(child)}`, which is not one of its children")
    return {name: value for name, value in end.items() if name != "spent"}


def _derive(run_id: str, place: str) -> str:
    return str(uuid.uuid5(_NAMESPACE, ascii((run_id, place))))
