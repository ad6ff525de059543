"""Running a live call through its interceptors, so that none of them can hide what happened.

An interceptor may refuse a call before it is made, and replace or reject its output afterwards. It
cannot make the call twice, pass a call that was not made off as made, or change the call's own
error. So "nothing happened" and "it may have happened" mean the same as without interceptors.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ...log import Suspend
from ...specs import (
    NOT_PERFORMED,
    Interceptor,
    LiveCall,
    ModelError,
    Tool,
    ToolCall,
    ToolError,
    UnusableOutput,
)
from ...values import Json, clone, describe_exception
from ..errors import ContextError
from ..services import Services
from ..tracebacks import report_error

Work = Callable[[], Awaitable[Any]]


def intercept(services: Services, call: LiveCall, work: Work) -> Awaitable[Any]:
    for interceptor in reversed(services.interceptors):
        work = partial(_around, interceptor, call, work)
    return work()


def live_call(kind: Any, tool: Tool, input: Json, seq: int, call: ToolCall) -> LiveCall:
    """A guard must see the defaults too, since they are what the tool will act on."""
    with suppress(Exception):  # The attempt reports an input that no longer fits.
        input = tool.arguments(input)
    return LiveCall(
        kind, tool.name, clone(input), call.run_id, seq, call.labels, call.idempotency_key
    )


async def _around(interceptor: Interceptor, call: LiveCall, work: Work) -> Any:
    started = over = False
    outputs: list[Any] = []
    errors: list[Exception] = []

    async def proceed() -> Any:
        nonlocal started
        if started or over:
            raise ContextError("an interceptor may await proceed() only once, before it returns")
        started = True
        try:
            outputs.append(await work())
        except Exception as error:
            errors.append(error)
            raise
        return outputs[0]

    try:
        output = await interceptor(call, proceed)
        if not (outputs or errors):
            raise ContextError("an interceptor returned before it had awaited proceed()")
    except Exception as error:
        if not errors:
            raise _objection(call, error, started, bool(outputs)) from error
    finally:
        over = True
    if errors:
        raise errors[0]
    is_verdict = outputs[0] is NOT_PERFORMED or isinstance(outputs[0], Suspend)
    return outputs[0] if output is None or is_verdict else output


def _objection(call: LiveCall, error: Exception, started: bool, finished: bool) -> Exception:
    """The error that says truly how far the call got before an interceptor raised."""
    cause = describe_exception(error)
    if call.kind == "model":
        if not isinstance(error, ToolError | ModelError):
            report_error(call.run_id, "an interceptor", error)
        return ModelError(f"an interceptor stopped it: {cause}", billed=started)
    if not started:
        return ToolError(cause, retry=False)
    if finished:
        return UnusableOutput(f"an interceptor rejected it: {cause}")
    return RuntimeError(f"an interceptor gave up on it while it was running: {cause}")
