"""Progress on standard error: a line for each new event, and on a terminal live text and bars."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import click

from ..log import AnyEvent, history_line
from ..runtime import Runtime
from ..specs import AttemptRestarted, TextDelta
from ..values import printable
from .output import in_colour, is_terminal, write_aside


@contextmanager
def showing_progress(runtime: Runtime, run_id: str, earlier: Sequence[AnyEvent]) -> Iterator[None]:
    """Show one run. On a terminal, its `earlier` events say how far its maps have come."""
    terminal = _Terminal(run_id, earlier) if is_terminal(sys.stderr) else None

    def write_lines(events: Sequence[AnyEvent]) -> None:
        if events[0].run_id == run_id:
            write_aside(_lines(events))

    stop = (
        runtime.observe(terminal.on_events, terminal.on_text, sub_agents=True)
        if terminal
        else runtime.observe(write_lines)
    )
    try:
        yield
    finally:
        stop()
        if terminal:
            terminal.close()


def show_with_run_id(events: Sequence[AnyEvent]) -> None:
    """Print each event with its run's id, because a worker's runs are interleaved."""
    write_aside(_lines(events, f"{events[0].run_id}  "))


def _lines(events: Sequence[AnyEvent], prefix: str = "") -> str:
    return "".join([f"{prefix}{history_line(event)}\n" for event in events])


class LiveText:
    """Shows replies on standard error as they are written, one at a time."""

    def __init__(self) -> None:
        self._speaker: int | None = None  # The one model call whose text is being shown.
        # Calls that began while another's text was being shown.
        self._passed_over: set[int] = set()
        self._mid_line = False

    def on_event(self, event: AnyEvent) -> None:
        if event.kind in ("ModelCallCompleted", "ModelCallFailed"):
            self._passed_over.discard(event.payload["seq"])
            self._speaker = None if self._speaker == event.payload["seq"] else self._speaker

    def on_text(self, item: TextDelta | AttemptRestarted, has_room: bool = True) -> None:
        if not has_room or self._speaker not in (None, item.seq):
            self._passed_over.add(item.seq)
        if item.seq in self._passed_over:
            return
        text = item.text if isinstance(item, TextDelta) else " [starting again]\n"
        # Show a sub-agent's text, but not as if it were the answer.
        if item.internal and self._speaker is None:
            text = f"[{item.agent or 'an agent'}, internal] {text}"
        self._speaker = item.seq
        if text := printable(text.replace("\r\n", "\n"), keep="\n\t"):
            self._mid_line = not text.endswith("\n")
            write_aside(click.style(text, fg="cyan") if in_colour(sys.stderr) else text)

    def end_line(self) -> None:
        if self._mid_line:
            self._mid_line = False
            write_aside("\n")


class _Terminal:
    def __init__(self, run_id: str, earlier: Sequence[AnyEvent]) -> None:
        from .bars import Bars  # A command whose output is piped has no use for it.

        self._run_id, self._bars, self._text = run_id, Bars(earlier), LiveText()

    def on_events(self, events: Sequence[AnyEvent]) -> None:
        if events[0].run_id != self._run_id:
            return
        for event in events:
            self._text.on_event(event)
        if shown := [event for event in events if self._bars.follow(event)]:
            self._text.end_line()
            self._bars.write_above(_lines(shown))
        self._bars.draw()

    def on_text(self, item: TextDelta | AttemptRestarted) -> None:
        if item.run_id == self._run_id:
            self._text.on_text(item, has_room=not self._bars.active)

    def close(self) -> None:
        self._text.end_line()
        self._bars.close()
