"""Running a live call through its interceptors, so that none of them can hide what happened.

An interceptor may refuse a call before it is made, and replace or reject its output afterwards. It
cannot make the call twice, pass a call that was not made off as made, or change the call's own
error. So "nothing happened" and "it may have happened" mean the same as without interceptors.
"""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from ...log import Intent, Suspend
from ...specs import NOT_PERFORMED, Interceptor, LiveCall, ModelError, ToolError, UnusableOutput
from ...values import Json, clone, describe_exception
from ..errors import ContextError
from ..services import Services
from ..tracebacks import report_error

Work = Callable[[], Awaitable[Any]]


def intercept(
    services: Services,
    kind: Any,
    intent: Intent,
    labels: Mapping[str, str],
    work: Work,
    request: Json = None,
) -> Awaitable[Any]:
    if intent.kind == "ToolCallRequested":
        name, key = intent.payload["tool"], intent.payload["idempotency_key"] or ""
        input = intent.payload.get("filled", intent.payload["input"])
    else:
        name, key, input = request["model"], "", request
    call = LiveCall(kind, name, clone(input), intent.run_id, intent.seq, labels, key)
    for interceptor in reversed(services.interceptors):
        work = partial(_around, interceptor, call, work)
    return work()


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
