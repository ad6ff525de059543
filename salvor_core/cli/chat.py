"""The loop of `salvor chat`: see the open runs through, read a message, and send it.

This runs on the main thread, which has the terminal and the signals. The runtime has a thread of
its own, behind a portal.
"""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import click
from anyio.from_thread import BlockingPortal

from ..runtime import Run, Wait
from .group import show_error
from .keyboard import Keyboard
from .output import note
from .questions import Declined, ask, can_ask
from .reports import describe, run_ahead, went_wrong
from .shell_hints import Invocation
from .turns import Turns

_NEED_NOBODY = ("claim", "timer", "child")


class Chat:
    def __init__(self, portal: BlockingPortal, turns: Turns, invocation: Invocation) -> None:
        self._portal, self._turns, self._runtime = portal, turns, turns.runtime
        self._invocation, self._keyboard = invocation, Keyboard()
        self._replying = self._interrupted = False
        self._explained = ""  # What was last said of why the conversation is held up.
        self._troubled = False

    def run(self, again: str) -> None:
        """Until the input ends. `again` is the command that comes back to this conversation."""
        attended = self._keyboard.attended
        with self._handling_signals():
            self._portal.call(self._turns.recap)
            if attended:
                note("Ctrl-C stops a reply. Ctrl-D leaves.")
            try:
                while attended or not self._interrupted:
                    self._take_turn()
            except EOFError:
                pass
            finally:
                note(f"\nGo on with:\n  {again}")
        if not attended and (self._interrupted or self._troubled):
            raise click.exceptions.Exit(130 if self._interrupted else 1)

    def _take_turn(self) -> None:
        try:
            self._see_through()
            if self._interrupted and not self._keyboard.attended:
                return
            if (message := self._keyboard.message()).strip():
                self._drive(partial(self._turns.send, message))
            elif self._keyboard.attended:
                self._explained = ""
        except KeyboardInterrupt:
            note("\nCtrl-D leaves." if self._keyboard.attended else "")

    def _see_through(self) -> None:
        """Go on with the open runs, until none is left or one needs something from outside."""
        tried = set()
        while runs := self._portal.call(self._turns.open_runs):
            run = runs[0]
            wait = next(filter(can_ask, run.waits), None)
            if wait is not None and self._keyboard.attended and not run.doubts:
                self._answer(wait)
            elif run.id not in tried and all(each.kind in _NEED_NOBODY for each in run.waits):
                tried.add(run.id)
                self._drive(partial(self._runtime.resume, run.id))
            else:
                self._explain(run, len(runs) - 1)
                return

    def _answer(self, wait: Wait) -> None:
        try:
            answer = ask(self._keyboard, wait)
        except (Declined, KeyboardInterrupt):
            self._drive(partial(self._turns.abandon, wait.run_id))
        else:
            self._drive(partial(self._turns.answer, wait, answer))

    def _explain(self, run: Run[Any], queued: int) -> None:
        ahead = self._portal.call(run_ahead, self._runtime, run)
        if (text := describe(run, self._invocation, ahead)) != self._explained:
            self._explained = text
            note(text)
        if queued:
            note(f"  [{queued:,} queued]")
        if self._keyboard.attended:
            note("Press Enter to look again. A message that you send now waits its turn.")
        self._troubled |= went_wrong(ahead or run)

    def _drive(self, verb: Callable[[], Awaitable[Run[Any]]]) -> None:
        try:
            self._replying = True
            run = self._portal.call(self._turns.showing, verb)
        except (click.exceptions.Exit, click.ClickException):
            raise
        except Exception as error:
            if not self._keyboard.attended:
                raise
            show_error(error)
        else:
            if run is not None:
                self._troubled |= went_wrong(run)
                if run.state.terminal and run.doubts:
                    note(describe(run, self._invocation, None))
        finally:
            self._replying = False

    @contextmanager
    def _handling_signals(self) -> Iterator[None]:
        loop = self._portal.call(asyncio.get_running_loop)

        def interrupt(_number: int, _frame: object) -> None:
            self._interrupted = True
            if self._keyboard.reading:
                raise KeyboardInterrupt
            if self._replying:
                loop.call_soon_threadsafe(self._turns.stop)

        def terminate(number: int, _frame: object) -> None:
            signal.signal(number, signal.SIG_DFL)  # A second one ends the process at once.
            raise click.exceptions.Exit(128 + number)

        handlers = {signal.SIGINT: interrupt, signal.SIGTERM: terminate}
        before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
