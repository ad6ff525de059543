"""Making a fork: finding its relatives, replacing its origin, and being the only one to do so.

The claim `forks:RUN` lists a run's forks, and `after:RUN` names its follow-up. A plan reads those
of the whole family, and the commit that creates the fork requires that none has changed. Of two
forks made at once, one therefore has to plan again, and then sees the other.

Replacing takes two steps: the origin is abandoned, in words that name the fork, and only then is
the fork made. A crash in between leaves nothing running, and forking again makes the named run.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ..graph.fork import Alongside, Consent, ForkError, ForkPlan, Offspring, Relative, plan_fork
from ..journal import (
    Abandon,
    Signal,
    UnknownRun,
    WrongState,
    deletion_key,
    follow_up_key,
    head_of,
    require_ours,
)
from ..log import TERMINALS, AnyEvent, Head, RunState, State, TamperEvident
from ..specs import ClaimChange, ClaimTaken, RunQuery
from .create import RunDeleted, RunIdTaken, Starts, run_deleted
from .queries import as_list, info_of
from .relatives import children_in, end_of, lost_end
from .replacing import replacement_of, replacement_reason
from .supervisor import Supervisor
from .validation import Send, View
from .views import Run, run_uuid


def forks_key(run_id: str) -> str:
    """The claim that lists the ids of a run's forks, separated by spaces."""
    return f"forks:{run_id}"


@dataclass
class _Family:
    """The runs that share history with a fork's origin, and the claims that list them."""

    relatives: list[Relative] = field(default_factory=list)
    claims: dict[str, bytes | None] = field(default_factory=dict)  # As they were read.
    children: dict[str, Offspring] = field(default_factory=dict)  # The origin's.


class Fork:
    """One request to fork a run."""

    def __init__(
        self,
        supervisor: Supervisor,
        origin: str,
        at: str | int,
        consent: Consent,
        replaces: bool,
        alongside: Alongside,
    ) -> None:
        self._supervisor, self._starts = supervisor, Starts(supervisor)
        self._store, self._reader = supervisor.store, supervisor.reader
        self._origin, self._replaces = run_uuid(origin), replaces
        if alongside != "all":
            alongside = [run_uuid(run_id) for run_id in as_list(alongside)]
        self._plan_from: Callable[..., ForkPlan] = partial(
            plan_fork,
            at=at,
            acknowledge_writes=consent if consent == "all" else list(consent),
            replace=replaces,
            alongside=alongside,
        )

    async def plan(self) -> ForkPlan:
        return (await self._look())[0]

    async def make(self, new_id: str | None, by: str | None, detach: bool) -> Run[Any]:
        chosen, abandoned = None if new_id is None else run_uuid(new_id), False
        while True:
            if chosen is not None:
                await self._require_unused(chosen)
            await self._let_descendants_end()
            try:
                plan, family, replacement = await self._look()
                plan.check()
            except ForkError as error:
                if not (abandoned and error.writes):
                    raise
                note = f"Run {self._origin} went on before it was abandoned, and has no fork yet."
                raise ForkError(error.code, f"{note} {error}", error.writes, error.runs) from None
            run_id = chosen or plan.new_id or str(uuid.uuid4())
            if plan.new_id not in (None, run_id):
                raise ForkError(
                    "replacement_pending",
                    f"Run {self._origin} was replaced by run {plan.new_id}, which has not been made"
                    " yet. Fork it under that id, or give no id.",
                )
            events = plan.child_log(run_id, self._supervisor.clock.now())
            if self._replaces and plan.origin_open:
                abandoned = await self._abandon_origin(events, family, by, detach)
                continue  # Only now is its log final.
            abandoned = False
            claims = await self._claims_for(head_of(events), family, replacement == run_id)
            signals = await self._unread_signals(plan) if replacement == run_id else []
            with suppress(ClaimTaken):  # The family has grown since the plan was made.
                if run := await self._starts.fork(events, claims, detach, signals):
                    return run

    async def _look(self) -> tuple[ForkPlan, _Family, str | None]:
        """The plan, what it was made from, and the run that has replaced the origin."""
        events = (await self._reader.log(self._origin))[1]
        require_ours(RunState(events))
        family = await self._family_of(head_of(events))
        family.children = await self._offspring_of(events)
        family.relatives = [
            each._replace(children=await self._offspring_of(each.events))
            for each in family.relatives
        ]
        plan = self._plan_from(events, relatives=family.relatives, children=family.children)
        replacement = replacement_of(events)
        if replacement and all(relative.run_id != replacement for relative in family.relatives):
            with suppress(RunIdTaken, RunDeleted):
                await self._require_unused(replacement)
                plan = replace(plan, new_id=replacement)
        return plan, family, replacement

    async def _unread_signals(self, plan: ForkPlan) -> list[Signal]:
        """Those that the origin accepted and will never read. Its replacement owes them."""
        inboxes = (await self._reader.recent(self._origin))[1].state.signals.values()
        copied = {event.seq for event in plan.prefix}
        unread = (event.payload for inbox in inboxes for event in inbox if event.seq not in copied)
        now = self._supervisor.clock.now()
        return [Signal(p["name"], p["payload"], by=p.get("by"), at=now) for p in unread]

    async def _require_unused(self, run_id: str) -> None:
        if rows := await self._store.runs(RunQuery(run_id=run_id)):
            if info_of(rows[0]).forked_from == self._origin:
                raise RunIdTaken(f"Run {run_id} is a fork of this run already. Go on with that.")
            raise RunIdTaken(f"Run {run_id} exists already. Choose another id for the fork.")
        if await self._store.claim(deletion_key(run_id)):
            raise run_deleted(run_id)

    async def _abandon_origin(
        self, child: Sequence[AnyEvent], family: _Family, by: str | None, detach: bool
    ) -> bool:
        """Abandon the origin in favour of its fork. Returns False if it ended by itself first."""
        # All that could refuse or stop the fork is tried while the origin can still go on.
        program = await self._starts.program_of_fork(head_of(child), detach)
        await self._supervisor.replays.replay(child, program)

        def check(view: View) -> None:
            self._plan_from(
                view.events, relatives=family.relatives, children=family.children
            ).check()

        request = Send(Abandon(replacement_reason(child[0].run_id)), check, whole_log=True)
        try:
            run = await self._supervisor.send(self._origin, request, by, False)
        except WrongState:
            if not (await self._reader.info(self._origin)).state.terminal:
                raise
            return False
        if not run.state.terminal or run.driven:  # A write in flight gets to finish.
            await self._supervisor.drive_or_wait(self._origin)
        return True

    async def _let_descendants_end(self) -> None:
        """Finish abandoning those of an origin that has ended. Writes in flight get to finish."""
        origin, family = await self._reader.info(self._origin), self._supervisor.family
        if origin.state is State.COMPLETED or not (origin.state.terminal and origin.child_count):
            return
        await family.abandon_below(origin.id)
        for each in (await self._offspring_of(await self._log_of(origin.id))).values():
            for run_id in each.unsettled:
                await family.attend(run_id)

    async def _claims_for(self, head: Head, family: _Family, takes_over: bool) -> list[ClaimChange]:
        claims = {key: ClaimChange(key, value, True, value) for key, value in family.claims.items()}
        key, own = forks_key(self._origin), head.run_id.encode()
        claims[key] = claims[key]._replace(value=b" ".join(filter(None, [family.claims[key], own])))
        if takes_over and head.kind == "RunStarted" and "after" in head.payload:
            # The fork takes the origin's place in the conversation. Otherwise deleting the origin
            # would let the run before it be followed up a second time.
            key, origin = follow_up_key(head.payload["after"]), self._origin.encode()
            if await self._store.claim(key) == origin:
                claims[key] = ClaimChange(key, own, True, origin)
        return [claims[key] for key in sorted(claims)]

    async def _family_of(self, head: Head) -> _Family:
        link: list[AnyEvent] = [head]
        family, logs, ancestors = _Family(), {head.run_id: link}, []
        while link and (parent := head_of(link).payload.get("forked_from", {}).get("run_id")):
            if parent in logs:
                break
            ancestors.append(parent)
            link = logs[parent] = await self._log_of(parent)
        if (root := head.payload.get("lineage", head.run_id)) not in logs:
            ancestors.append(root)
            logs[root] = await self._log_of(root)
        # The writes of an ancestor that is gone were acknowledged when it was forked.
        family.relatives = [Relative(each, logs[each], True) for each in ancestors if logs[each]]
        unlisted = {} if "format" in head.payload else await self._unlisted_forks()
        keys = (forks_key, follow_up_key) if head.kind == "RunStarted" else (forks_key,)
        members = list(logs)
        for run_id in members:  # It grows as their descendants are found.
            descendants = list(unlisted.get(run_id, ()))
            for key in (key_of(run_id) for key_of in keys):
                family.claims[key] = value = await self._store.claim(key)
                descendants += (value or b"").decode().split()
            for each in descendants:
                if each not in logs:
                    logs[each] = await self._log_of(each)
                    members.append(each)
                    deleted = not logs[each] and bool(await self._store.claim(deletion_key(each)))
                    family.relatives.append(Relative(each, logs[each], deleted=deleted))
        return family

    async def _offspring_of(self, events: Sequence[AnyEvent]) -> dict[str, Offspring]:
        found: dict[str, Offspring] = {}
        made, ended = set(children_in(events)), any(e.kind in TERMINALS for e in events)
        for start in (event for event in events if event.kind == "ChildRunRequested"):
            offspring = found[child := start.payload["child"]] = Offspring()
            for run_id in (members := [child]):  # It grows as their children are found.
                log = await self._log_of(run_id)
                if log or run_id != child or child in made:
                    offspring.add(start, run_id, log)
                members += children_in(log)
                if run_id == child and log and child not in offspring.open:
                    offspring.end = end_of(RunState(log))
                elif run_id == child and ended and not (log or child in made):
                    offspring.end = lost_end(child, "its parent ended before it began")
        return found

    async def _unlisted_forks(self) -> dict[str, list[str]]:
        """Forks by their origins, from the listing: format 1 recorded them in no claim."""
        found: dict[str, list[str]] = {}
        for run in await self._reader.list({}, keep=lambda run: run.forked_from):
            found.setdefault(str(run.forked_from), []).append(run.id)
        return found

    async def _log_of(self, run_id: str) -> list[AnyEvent]:
        try:
            return (await self._reader.log(run_id))[1]
        except (UnknownRun, TamperEvident):
            return []
