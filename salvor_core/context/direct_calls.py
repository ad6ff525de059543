"""Who may call a tool as a plain function, which skips the log and any approval.

A test may, and so may another tool that is at least as guarded. Flow code may not: it runs again
on every drive, and so would the tool.
"""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass
from inspect import iscoroutine
from typing import Any
from weakref import ref

from ..specs import Tool
from .errors import ContextError
from .scheduling.lane import Lane


@dataclass(slots=True)
class InCall:
    """Code that runs inside a recorded call."""

    tool: Tool
    attempt: Hashable  # What `threads` knows the attempt by.
    role: str | None = None  # Set for the tool's approval rule or `reconcile` function.
    wrote: bool = False  # Whether a write tool that it called directly has returned.

    def note_write(self, output: object) -> object:
        self.wrote = True
        return output

    async def await_write(self, output: Awaitable[object]) -> object:
        return self.note_write(await output)

    def check(self, tool: Tool) -> None:
        if tool.effect != "read" and (self.role or self.tool.effect == "read"):
            problem = "changes things, and its caller is a read that may be repeated"
        elif tool.asks_approval and not self.tool.asks_approval:
            problem = "needs approval, which a plain call would skip"
        elif tool.declares_key and not self.tool.declares_key:
            problem = "has an idempotency key, which a plain call would ignore"
        else:
            return
        name = f"{self.role} of {self.tool.name}" if self.role else self.tool.name
        raise ContextError(
            f"`{name}` called tool `{tool.name}` directly, but that tool {problem}. Call it"
            f" from a flow, with `await ctx.call({tool.name}, ...)`."
        )


class FlowCode:
    """Marks a block as a flow's own code.

    Tasks inherit the mark and may outlive the run, so the lane is held weakly.
    """

    __slots__ = ("_lane", "_outer", "_thread")

    def __init__(self, lane: Lane) -> None:
        self._lane, self._thread = ref(lane), threading.get_ident()

    def __enter__(self) -> None:
        self._outer = CALLER.get()
        CALLER.set(self)

    def __exit__(self, *_: object) -> None:
        CALLER.set(self._outer)

    def check(self, tool: Tool) -> None:
        lane, name = self._lane(), getattr(tool, "__name__", tool.name)
        if not (lane and lane.before_upgrade and tool.effect == "read"):  # It was allowed then.
            self.refuse(f"tool `{tool.name}`", f"ctx.call({name}, ...)")

    def refuse(self, what: str, instead: str) -> None:
        lane = self._lane()
        if lane is not None and lane.busy:
            return  # Salvor is calling out, to a validator or a model client.
        problem = (
            f"flow code called {what} directly, which would run it unrecorded and again on every"
            f" drive. Write `await {instead}`"
        )
        if lane is not None and not lane.live:
            problem += ', under `if await ctx.patched("...")` for runs that are past that line'
        if lane is not None and self._thread == threading.get_ident():
            raise lane.misuse(problem)
        raise ContextError(f"In a run, {problem}.")


CALLER: ContextVar[InCall | FlowCode | None] = ContextVar("salvor caller", default=None)


def call_directly(tool: Tool, call: Callable[[], Any]) -> Any:
    """Call a tool as a plain function, or raise if the code that is running may not."""
    if (caller := CALLER.get()) is not None:
        caller.check(tool)
    output = call()
    if not isinstance(caller, InCall) or tool.effect != "write":
        return output
    return caller.await_write(output) if iscoroutine(output) else caller.note_write(output)


def refuse_in_flow(what: str, instead: str) -> None:
    """Raise if the code that is running is a flow's own."""
    if isinstance(caller := CALLER.get(), FlowCode):
        caller.refuse(what, instead)
