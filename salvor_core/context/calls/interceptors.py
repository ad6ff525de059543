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
    OnText,
    Tool,
    ToolCall,
    ToolError,
    UnusableOutput,
)
from ...values import InvalidValue, Json, clone, describe_exception, to_json
from ..errors import ContextError
from ..scheduling.lane import Lane
from ..services import Services
from ..tracebacks import report_error

Work = Callable[[], Awaitable[Any]]


def intercept(
    services: Services, call: LiveCall, work: Work, hold_text: Callable[[], object] = bool
) -> Awaitable[Any]:
    work = partial(_as_json, work)
    for interceptor in reversed(services.interceptors):
        work = partial(_around, interceptor, call, work, hold_text)
    return work()


async def intercept_model(
    lane: Lane, call: LiveCall, complete: Callable[[OnText], Awaitable[Json]], show: OnText
) -> Json:
    """A reply's text is shown as it comes only if no interceptor may still change it."""
    held: list[bool] = []
    usage: Json = None

    async def ask() -> Json:
        nonlocal usage
        lane.check_not_halted()
        reply = await complete(lambda text: None if held else show(text))
        usage = clone(reply.get("usage"))
        return reply

    response = await intercept(lane.services, call, ask, partial(held.append, True))
    with suppress(TypeError, KeyError):  # The caller reports a reply of the wrong shape.
        response["usage"] = usage  # What it cost is not an interceptor's to change.
        for block in response["content"] if held else ():
            if block["type"] == "text":
                show(block["text"])
    return response


def live_call(kind: Any, tool: Tool, input: Json, seq: int, call: ToolCall) -> LiveCall:
    """A guard must see the defaults too, since they are what the tool will act on."""
    with suppress(Exception):  # The attempt reports an input that no longer fits.
        input = tool.arguments(input)
    return LiveCall(kind, tool.name, input, call.run_id, seq, call.labels, call.idempotency_key)


async def _as_json(work: Work) -> Any:
    """An interceptor sees what would be recorded, so a scrubber of dicts misses no dataclass."""
    output = await work()
    with suppress(InvalidValue):  # The caller reports it.
        return output if _is_verdict(output) else to_json(output)
    return output


def _is_verdict(output: object) -> bool:
    return output is NOT_PERFORMED or isinstance(output, Suspend)


async def _around(
    interceptor: Interceptor, call: LiveCall, work: Work, hold_text: Callable[[], object]
) -> Any:
    started = over = False
    outputs: list[Any] = []
    errors: list[Exception] = []

    async def proceed(stream: bool = False) -> Any:
        nonlocal started
        if started or over:
            raise ContextError("an interceptor may await proceed() only once, before it returns")
        started = True
        if not stream:
            hold_text()
        try:
            outputs.append(await work())
        except Exception as error:
            errors.append(error)
            raise
        return outputs[0]

    try:
        output = await interceptor(
            call._replace(input=clone(call.input), labels=dict(call.labels)), proceed
        )
        if not (outputs or errors):
            raise ContextError("an interceptor returned before it had awaited proceed()")
        if _is_verdict(output) and outputs and output is not outputs[0]:
            raise ContextError(f"an interceptor cannot return {output!r} for a call that was made")
    except Exception as error:
        if outputs and _is_verdict(outputs[0]):
            report_error(call.run_id, "an interceptor", error)
        elif not errors:
            raise _objection(call, error, started, bool(outputs)) from error
    finally:
        over = True
    if errors:
        raise errors[0]
    return outputs[0] if _is_verdict(outputs[0]) or output is None else output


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
