"""Running one program from code that is not async: a script, or a notebook."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from .runs import Run
from .runtime import Runtime

T = TypeVar("T")

_START_OPTIONS = ("run_id", "labels", "budgets", "after")


def run_sync(program: Any, input: object = None, **options: Any) -> Run[Any]:
    """Open a runtime, start the program, and close it. Options are those of `open` and `start`."""
    start = {name: options.pop(name) for name in _START_OPTIONS if name in options}

    async def main() -> Run[Any]:
        async with Runtime.open(**options) as runtime:
            return await runtime.start(program, input, **start)

    return block_on(main())


def block_on(work: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, also on a thread that has a loop running."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _beside_a_loop(work)
    return asyncio.run(work)


def _beside_a_loop(work: Coroutine[Any, Any, T]) -> T:
    """A notebook's thread has a loop running already, so the run gets a thread of its own."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)

    def run() -> T:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(asyncio.wait_for(task, None))

    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(run).result()
        except KeyboardInterrupt:
            with suppress(RuntimeError):  # The loop has closed if the run ended just now.
                loop.call_soon_threadsafe(task.cancel)
            raise
