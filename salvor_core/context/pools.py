"""Following users' code into thread pools.

`ThreadPoolExecutor.submit`, and so `run_in_executor`, passes no context on, and its thread goes on
when the code that awaits it is cancelled. So a flow could call a tool there unnoticed, and a write
that timed out would seem to have stopped. The standard library has no hook for this, so `submit`
is wrapped. Outside a run, the wrapper only passes its arguments on.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, wraps
from typing import Any

from ..journal import track, untrack
from .direct_calls import CALLER, InCall


@cache
def follow_thread_pools() -> None:
    plain_submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit

    @wraps(plain_submit)
    def submit(
        pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Future[Any]:
        if (caller := CALLER.get()) is None:
            return plain_submit(pool, function, *args, **kwargs)

        def as_caller() -> Any:
            token = CALLER.set(caller)
            try:
                return function(*args, **kwargs)
            finally:
                CALLER.reset(token)

        future = plain_submit(pool, as_caller)
        if isinstance(caller, InCall):
            track(future, caller.attempt)
            future.add_done_callback(untrack)
        return future

    ThreadPoolExecutor.submit = submit  # type: ignore[assignment, method-assign]
