"""Running one program from code that is not async: a script, or a notebook."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from ..context import refuse_in_flow
from ..graph import Graph
from ..specs import Agent
from .code.flow import Flow
from .runtime import Runtime
from .validation import UNSET
from .views import Run

T = TypeVar("T")


def run_sync(
    program: Agent[T] | Flow[T] | Graph | str, input: object = None, **options: Any
) -> Run[T]:
    """Open a runtime, start the program, and close it. Options are those of `open` and `start`."""
    refuse_in_flow("run_sync", "ctx.run(program, input)")
    start = _take(options, "labels", "budgets", "after", "messages")
    run_id = str(uuid.uuid4()) if (chosen := options.pop("run_id", None)) is None else chosen
    return _drive(
        lambda runtime: runtime.start(program, input, run_id=run_id, **start), run_id, options
    )


def resume_sync(
    program: Agent[T] | Flow[T] | Graph, run_id: str, input: object = UNSET, **options: Any
) -> Run[T]:
    """Go on with a run of this program. Options are those of `open` and `resume`."""
    resume = _take(options, "wait", "by")

    async def go_on(runtime: Runtime) -> Run[Any]:
        await runtime.lend(run_id, program)
        return await runtime.resume(run_id, input, **resume)

    return _drive(go_on, run_id, options)


def _take(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _drive(
    verb: Callable[[Runtime], Awaitable[Run[Any]]], run_id: str, options: dict[str, Any]
) -> Run[Any]:
    async def main() -> Run[Any]:
        async with Runtime.open(**options) as runtime:
            return await verb(runtime)

    try:
        return block_on(main())
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"To go on with the run, give resume_sync its id, {run_id!r}.")
        raise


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
