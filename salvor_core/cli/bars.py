"""A progress bar for each long map, shown in place of a line for each of its events."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..log import TERMINALS, AnyEvent, parent_lane
from ..values import brief
from .output import write_aside

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

LONG_MAP = 20

_ALWAYS_SHOWN = {
    *TERMINALS,
    *("Suspended", "Resumed", "BudgetExceeded", "WaitExpired", "SignalReceived"),
    *("LaneFailed", "ModelCallFailed", "ToolCallInDoubt"),
}


@dataclass
class _Map:
    lane: str
    total: int
    node: tuple[str, str | None] | None = None  # A graph's node and scope; None in a flow.
    # For a graph's map, None until the event after the fan-out shows whether items get lanes.
    on_lanes: bool | None = True
    done: int = 0
    task: TaskID | None = None


class Bars:
    def __init__(self, earlier: Iterable[AnyEvent]) -> None:
        self._open: dict[str, _Map] = {}  # By the lane that opened it.
        self._progress: Progress | None = None
        for event in earlier:
            self.follow(event)

    @property
    def active(self) -> bool:
        return bool(self._open)

    def follow(self, event: AnyEvent) -> bool:
        """Update the bars with an event. Returns whether it should be printed as a line too."""
        kind, lane = event.kind, event.lane
        while lane and lane not in self._open:
            lane = parent_lane(lane)
        if (current := self._open.get(lane)) is None:
            if event.kind == "LanesOpened" and event.payload["count"] >= LONG_MAP:
                self._open[event.lane] = _Map(event.lane, event.payload["count"])
            elif event.kind == "MapFannedOut" and len(items := event.payload["items"]) >= LONG_MAP:
                node = event.payload["node"], event.payload.get("scope")
                self._open[event.lane] = _Map(event.lane, len(items), node, None)
            return True
        if kind in _ALWAYS_SHOWN:
            return True
        if event.lane != lane:
            if kind == "LaneFinished" and current.on_lanes and parent_lane(event.lane) == lane:
                current.done += 1
            return event.kind == "LaneFinished" and "failure" in event.payload
        own = False
        if event.kind in ("NodeExited", "MapIterationJoined"):
            own = current.node == (event.payload["node"], event.payload.get("scope"))
        if current.node is None or (own and kind == "NodeExited"):
            self._finish(current)
            return self.follow(event)
        if current.on_lanes is None:
            current.on_lanes = kind == "LanesOpened"
        if own and kind == "MapIterationJoined" and not current.on_lanes:
            current.done += 1
        return False

    def draw(self) -> None:
        for current in self._open.values():
            progress = self._progress = self._progress or _start_display()
            if current.task is None:
                name = brief(current.node[0], 30) if current.node else "map"
                current.task = progress.add_task(name, total=current.total, completed=current.done)
            progress.update(current.task, completed=current.done)

    def write_above(self, safe_text: str) -> None:
        if self._progress is None:
            write_aside(safe_text)
        else:
            self._progress.console.out(safe_text, end="", highlight=False)

    def close(self) -> None:
        for current in list(self._open.values()):
            self._finish(current)

    def _finish(self, current: _Map) -> None:
        del self._open[current.lane]
        if self._progress is not None and current.task is not None:
            self._progress.update(current.task, completed=current.done)
        if self._progress is not None and not self._open:
            self._progress.stop()
            self._progress = None


def _start_display() -> Progress:
    from rich import progress
    from rich.console import Console

    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        refresh_per_second=4,
        redirect_stdout=False,
    )
    display.start()
    display.console.show_cursor(True)  # A killed process would leave it hidden.
    return display
