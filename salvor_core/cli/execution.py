"""Running a command's coroutine, with Ctrl-C and SIGTERM as cancellation."""

import asyncio
import os
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import click

T = TypeVar("T")

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_async(work: Coroutine[Any, Any, T]) -> T:
    """The first signal cancels `work`, which may clean up. A second ends the process at once.

    If the cancellation comes all the way out, the exit code is 128 plus the signal's number.
    """
    received: list[int] = []
    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        task = loop.create_task(work)

        # Not loop.add_signal_handler, whose handlers cannot run while user code blocks the loop.
        def stop(number: int, _frame: object) -> None:
            if received:
                with suppress(OSError):
                    os.write(2, b"\nsalvor: Stopped at once. Unfinished runs are recoverable.\n")
                os._exit(128 + number)
            received.append(number)
            loop.call_soon_threadsafe(task.cancel)

        before = {number: signal.signal(number, stop) for number in _SIGNALS}
        try:
            return loop.run_until_complete(task)
        except asyncio.CancelledError:
            if not received:
                raise
            raise click.exceptions.Exit(128 + received[0]) from None
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
