"""A map: the body runs on each item, in this lane or on lanes of their own."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from ..context import MAX_ITEMS, CallFailed, Result, RunCtx
from ..graph import MISSING, Step, quote
from ..log import Failure, present
from ..specs import Budgets
from ..values import Json, brief_json
from .downstream import Downstream
from .errors import MapOverNotAList, MapTooLong, NodeError
from .routing import Refusal, Visit, gravest
from .snapshots import load_refusal

if TYPE_CHECKING:
    from .walk import Walk


def prepare(ctx: RunCtx, walk: Walk, step: Step, value: Json) -> list[Json]:
    items = walk.bindings.items(step, value)
    if not isinstance(items, list):
        found = f"is not in {brief_json(value)}" if items is MISSING else f"is {brief_json(items)}"
        problem = f"`over` needs a list, but {quote(step.spec['over'])} {found}"
        raise MapOverNotAList(step.id, walk.scope, problem)
    if len(items) > MAX_ITEMS:
        problem = f"it has {len(items):,} items; the limit is {MAX_ITEMS:,} items per map"
        raise MapTooLong(step.id, walk.scope, problem)
    return items


async def run(ctx: RunCtx, walk: Walk, step: Step, items: list[Json]) -> Visit:
    await ctx.map_fanned_out(step.id, items, walk.scope)
    fan = _Items(walk, step, items)
    outputs = await (fan.in_line(ctx) if step.spec["concurrency"] == 1 else fan.on_lanes(ctx))
    visit = Visit(outputs, gravest(fan.outcomes))
    every_item = bool(items) and len(fan.refusals) == len(items)
    if visit.exit is None and every_item and not fan.contained and not ctx.before_upgrade:
        visit.exit = gravest(refusal.outcome for refusal in fan.refusals.values())
    unguarded = visit.exit is None and fan.unspent
    if unguarded and await ctx.objection("refusal", partial(_unheeded, walk, step)):
        visit.exit = gravest(fan.unspent)
    if visit.exit is None:
        walk.enforce(step, "output_schema", outputs)
    if visit.exit is not None or every_item:
        first = fan.refusals[min(fan.refusals)]
        visit.refusal = first._replace(outcome=visit.exit or first.outcome, value=outputs)
    else:
        visit.approved, visit.data = fan.approved, fan.data
    return visit


def _unheeded(walk: Walk, step: Step) -> str | None:
    """Why a write after the map would act on the refused items as well, if one would."""
    ahead = Downstream(walk, step, ())
    blind = next((write for write in ahead.writes if write.blind and not write.informed), None)
    return blind and f"an item was refused, and {quote(blind.step.id)} does not read which"


class _Items:
    """Runs the items of one map, and gathers their refusals and approvals."""

    def __init__(self, walk: Walk, step: Step, items: list[Json]) -> None:
        spec = step.spec
        self.outcomes: set[str | None] = set()
        self.refusals: dict[int, Refusal] = {}
        self.approved = False
        self.data: Json = MISSING
        self.unspent: set[str] = set()  # The outcomes of refusals that stopped no write.
        # Whether the body dealt with a refusal, or had a write for it to stop. Otherwise the gate
        # can only have been meant to guard what follows the map.
        self.contained = False
        self._walk, self._step, self._items = walk, step, items
        self._collects = spec.get("on_error") == "collect"
        self._notes: dict[int, Json] = {}  # What each item adds to the above, if it adds anything.
        self._failures: dict[int, Failure] = {}
        self._failures_left: int = spec.get("max_failures", len(items)) if self._collects else 0
        self._budgets = Budgets(**spec["budgets"]) if "budgets" in spec else None
        self._on_budget = spec.get("on_budget", "park")

    async def in_line(self, ctx: RunCtx) -> list[Json]:
        outputs: list[Json] = []
        loop = ctx.loop("map")
        if (saved := loop.saved) is not None:
            outputs, self._failures_left = [*saved["outputs"]], saved["failures_left"]
            for index, note in saved["notes"]:
                self._note(index, note)
        for index in range(len(outputs), len(self._items)):
            if loop.due():
                loop.save(partial(self._dump_first, index, outputs, self._failures_left))
            try:
                with (
                    ctx.limit(self._budgets, on_budget=self._on_budget),
                    ctx.catching(lambda: self._failures_left > 0),
                ):
                    result = Result(await self._item(ctx, index))
            except (CallFailed, NodeError) as error:
                if error.failure.performed or not self._failures_left:
                    raise
                self._failures_left -= 1
                result = Result(error=CallFailed(error.failure))
            ctx.item_finished(index, result)
            outputs.append(await self._join(ctx, index, result))
        return outputs

    async def on_lanes(self, ctx: RunCtx) -> list[Json]:
        results = await ctx.map(
            self._item,
            range(len(self._items)),
            concurrency=self._step.spec["concurrency"],
            on_error="collect" if self._collects else "park",
            max_failures=self._failures_left,
            budgets=self._budgets,
            on_budget=self._on_budget,
            snapshots=self,
        )
        return [
            await self._join(ctx, index, result if self._collects else Result(result))
            for index, result in enumerate(results)
        ]

    def dump(self, index: int, output: Json) -> Json:
        return [output, self._notes[index]] if index in self._notes else [output]

    def load(self, index: int, state: Json) -> Json:
        if len(state) > 1:
            self._note(index, state[1])
        return state[0]

    def _dump_first(self, count: int, outputs: list[Json], failures_left: int) -> Json:
        notes = [[index, note] for index, note in self._notes.items() if index < count]
        return {"outputs": outputs[:count], "notes": notes, "failures_left": failures_left}

    async def _item(self, ctx: RunCtx, index: int) -> Json:
        walk, step = self._walk, self._step
        await ctx.map_iteration_started(step.id, index, walk.scope)
        try:
            ending = await walk.run_body(ctx, step, index, self._items[index])
        except NodeError as error:
            if error.refusal is not None:
                self._note(index, {"refusal": list(error.refusal), "unspent": True})
            raise
        note = {} if ending.data is MISSING else {"data": ending.data}
        if ending.exit or ending.approved or ending.failure:
            failure = ending.failure and ending.failure.to_dict()
            note |= present(exit=ending.exit, approved=ending.approved or None, failure=failure)
        if ending.refusal is not None:
            if ending.exit is not None or not ending.appealed:
                note["refusal"] = list(ending.refusal)
                note["unspent"] = not any(map(walk.writes, (*ending.refusers, *ending.stopped)))
            note["contained"] = not ending.unhandled or any(map(walk.writes, ending.stopped))
        if note:
            self._note(index, note)
        return ending.value if ending.refusal is None or ctx.before_upgrade else ending.reported

    def _note(self, index: int, note: Json) -> None:
        self._notes[index] = note
        self.outcomes.add(note.get("exit"))
        self.approved |= "approved" in note
        self.contained |= note.get("contained", False)
        self.data = note.get("data", self.data)
        if "failure" in note:
            self._failures[index] = Failure.from_dict(note["failure"])
        if "refusal" in note:
            self.refusals[index] = refusal = load_refusal(note["refusal"])
            if note["unspent"]:
                self.unspent.add(refusal.outcome)

    async def _join(self, ctx: RunCtx, index: int, result: Result) -> Json:
        await ctx.map_iteration_joined(self._step.id, index, self._walk.scope)
        if not self._collects:
            return result.output
        failure = self._failures.get(index, result.failure)
        return {"output": result.output} if failure is None else {"failure": failure.to_dict()}
