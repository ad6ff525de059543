"""Loans: code that a caller passed for one run, and that no other run may use.

The runtime holds a loan until the run has ended and has no write left to reconcile. The run may end
in another process, so a slow sweep of the store looks for such runs.

After that, only weak references remain, for the most recent runs. A fork or a replay of an ended
run therefore finds its code as long as the application still holds that code, or holds the `Run`
that the last drive returned. The runtime itself never keeps a tenant's tools or client alive.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any
from weakref import WeakKeyDictionary, ref

from ...graph import Graph
from ...journal import Summary, end_tasks
from ...log import State
from ...specs import Agent, RunQuery, Store, Tool
from ...values import SalvorError, Typed
from ..bounded_cache import BoundedCache
from .program import Target, output_type_of

_ENDED_RUNS = 10_000
_SWEEP_SECONDS = 1.0
_SWEEP_RUNS = 16  # Open runs that each sweep looks at, and two more for each new program lent.


class Loans:
    """The code that is lent to each run of this process."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._open: OrderedDict[str, Target] = OrderedDict()  # The next to sweep comes first.
        self._starting: dict[str, tuple[Target, Callable[[], object]]] = {}
        self._ended: BoundedCache[_Remains] = BoundedCache(_ENDED_RUNS)
        self._kept: WeakKeyDictionary[object, list[object]] = WeakKeyDictionary()
        self._new_programs: set[int] = set()
        self._sweeper: asyncio.Task[None] | None = None

    def starting(
        self, run_id: str, target: Target | None, created: Callable[[], object]
    ) -> AbstractContextManager[None]:
        """Lend code to a run that is being created inside this block.

        The loan counts only once `created()` is true, because the id may belong to another run.
        """
        return nullcontext() if target is None else self._lend_if_created(run_id, target, created)

    def lend(self, run_id: str, target: Target, *, replace: bool) -> None:
        if replace or self._lent(run_id) is None:
            self._open[run_id] = target
            self._new_programs.add(id(target))
            if self._sweeper is None or self._sweeper.done():
                self._sweeper = asyncio.create_task(self._sweep(), context=contextvars.Context())

    def get(self, run_id: str, *, whole: bool) -> Target | None:
        """What was lent to a run. Unless it must be `whole`, some of its code may be gone."""
        if (target := self._lent(run_id)) is not None:
            return target
        remains = self._ended.get(run_id)
        return remains.revive(whole) if remains else None

    def knows(self, run_id: str) -> bool:
        return self._lent(run_id) is not None or self._ended.get(run_id) is not None

    def output_type(self, run_id: str) -> Typed[Any] | None:
        if (target := self._lent(run_id)) is None and (remains := self._ended.get(run_id)):
            return remains.output_type
        return output_type_of(target)

    def release_if_over(self, run_id: str, summary: Summary) -> None:
        target = self._lent(run_id)
        if target is not None and State(summary.state).terminal and not summary.writing:
            self._ended.put(run_id, _Remains(target))
            self._open.pop(run_id, None)
            self._starting.pop(run_id, None)

    def keep_with(self, result: object, target: Target) -> None:
        """Keep an ended run's code alive for as long as its caller holds the result."""
        self._kept[result] = [*_code_in(target)]

    async def close(self) -> None:
        self._open.clear()
        self._kept.clear()
        await end_tasks([self._sweeper] if self._sweeper else [])

    @contextmanager
    def _lend_if_created(
        self, run_id: str, target: Target, created: Callable[[], object]
    ) -> Iterator[None]:
        self._starting[run_id] = target, created
        try:
            yield
        finally:
            if self._starting.pop(run_id, None) and created():
                self.lend(run_id, target, replace=True)

    def _lent(self, run_id: str) -> Target | None:
        if (target := self._open.get(run_id)) is None and (entry := self._starting.get(run_id)):
            return entry[0] if entry[1]() else None
        return target

    async def _sweep(self) -> None:
        """Check the open loans in turn, faster than new ones are made, so that none piles up."""
        while self._open:
            await asyncio.sleep(_SWEEP_SECONDS)
            left = min(len(self._open), _SWEEP_RUNS + 2 * len(self._new_programs))
            self._new_programs.clear()
            while left and self._open:
                self._open.move_to_end(run_id := next(iter(self._open)))
                with suppress(SalvorError):  # A later sweep will try this run again.
                    await self._look_at(run_id)
                left -= run_id in self._open

    async def _look_at(self, run_id: str) -> None:
        if rows := await self._store.runs(RunQuery(run_id=run_id)):
            self.release_if_over(run_id, Summary.of(rows[0]))
        else:  # It was deleted.
            self._open.pop(run_id, None)


def _code_in(piece: object) -> Iterator[object]:
    """All that `_Remains` needs to put a program together again."""
    if isinstance(piece, Agent):
        yield from (piece.client, *piece.tools.values())
    elif isinstance(piece, Graph):
        for each in piece.attached:
            yield from _code_in(each)
    else:
        yield piece


class _Remains:
    """What is left of a loan after its run: a weak reference to the program and to each piece.

    An agent or a graph that was built in the call to `start` is gone when the call returns, though
    its tools and client often live on. It is put together again from those.
    """

    __slots__ = ("_client", "_pieces", "_shell", "_target", "output_type")

    def __init__(self, target: Target) -> None:
        self._target = ref(target)
        self.output_type = output_type_of(target)
        self._pieces: list[tuple[ref[Any], _Remains | None, str, bool]] = []
        self._shell: tuple[str, str | None, Any] | None = None
        self._client = None
        if isinstance(target, Agent):
            self._shell = target.model, target.name, target.output_schema
            self._client = None if target.client is None else ref(target.client)
        pieces = target.tools.values() if isinstance(target, Agent) else ()
        for piece in target.attached if isinstance(target, Graph) else pieces:
            if isinstance(piece, Tool):
                inner = None if piece.agent is None else _Remains(piece.agent)
                self._pieces.append((ref(piece), inner, piece.name, piece.asks_approval))
            elif isinstance(piece, Agent):
                self._pieces.append((ref(piece), _Remains(piece), "", False))

    def revive(self, whole: bool) -> Target | None:
        """Rebuild the program from the pieces still alive. With `whole`, only if all are."""
        if (target := self._target()) is not None:
            return target
        pieces: list[Any] = []
        for reference, inner, tool_name, approval in self._pieces:
            piece = reference()
            if piece is None and inner and isinstance(piece := inner.revive(whole), Agent):
                piece = piece.as_tool(tool_name, approval=approval) if tool_name else piece
            if piece is not None:
                pieces.append(piece)
        client = None if self._client is None else self._client()
        if whole and (len(pieces) < len(self._pieces) or (self._client and client is None)):
            return None
        if self._shell is None:  # A graph's document is in the store, and only its code is needed.
            return Graph({}, pieces) if pieces else None
        model, name, output_schema = self._shell
        agent: Agent[Any] = Agent(model, name=name, tools=pieces, client=client)
        agent.output, agent.output_schema = self.output_type, output_schema
        return agent
