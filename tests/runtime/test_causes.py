"""What users' code raises is recorded with its traceback, logged once, and kept from the model."""

import asyncio
import logging

import pytest
from world import Crash

from salvor_core import Agent, ToolError, flow, tool
from salvor_core.testing import ScriptedModel, calls


def deep_inside(error):
    raise error


async def tracebacks(runtime, run_id):
    events = await runtime.history(run_id)
    return [event.payload["traceback"] for event in events if "traceback" in event.payload]


ERRORS = [
    KeyError("postcode"),
    ToolError("postcode"),
    SystemExit("postcode"),
    GeneratorExit("postcode"),
    StopIteration("postcode"),
    asyncio.CancelledError("postcode"),
    ExceptionGroup("several", [KeyError("postcode")]),
    BaseExceptionGroup("several", [SystemExit("postcode")]),
]


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
@pytest.mark.parametrize("way", ["read", "write", "thread", "timeout", "approval"])
async def test_an_error_of_any_class_is_recorded_and_logged_once(caplog, clock, error, way):
    from salvor_core import Runtime

    caplog.set_level(logging.INFO, "salvor")

    async def on_the_loop():
        deep_inside(error.with_traceback(None))

    def on_a_thread():
        deep_inside(error.with_traceback(None))

    options = {
        "read": {"effect": "read"},
        "timeout": {"effect": "read", "timeout": 60},
        "approval": {"approval": on_the_loop},
    }
    made = tool(on_a_thread if way == "thread" else on_the_loop, name="t", **options.get(way, {}))
    model = ScriptedModel([calls("t"), "Sorry."])
    async with Runtime.open("memory://", clock=clock) as runtime:
        run = await runtime.start(Agent("m", tools=[made], client=model), "Go.")
        [traceback] = await tracebacks(runtime, run.id)
    assert "deep_inside" in traceback and "postcode" in traceback
    assert (caplog.text.count(traceback), len(caplog.records)) == (1, 1)
    assert "deep_inside" not in str(model.requests)


async def test_an_attempt_that_failed_is_kept_when_the_next_works(runtime):
    errors = [OSError("flaky\x1b[2J")]
    look = tool(lambda: errors and deep_inside(errors.pop()), name="look", effect="read")
    run = await runtime.start(flow(lambda ctx: ctx.call(look), name="main"))
    assert run.state == "completed" and "flaky" in (await tracebacks(runtime, run.id))[0]


async def test_a_logged_traceback_cannot_drive_a_terminal(runtime, caplog):
    look = tool(lambda: deep_inside(OSError("\x1b[2J")), name="look")
    await runtime.start(flow(lambda ctx: ctx.call(look), name="main"))
    assert "\\u001b[2J" in caplog.text and "\x1b" not in logging.Formatter().format(*caplog.records)


async def test_an_error_that_ends_the_drive_is_recorded_and_does_so_only_once(runtime):
    look = tool(lambda: deep_inside(Crash("panic")), name="look", effect="read", retries=0)
    with pytest.raises(Crash):
        await runtime.start(flow(lambda ctx: ctx.call(look), name="main"), run_id="r")
    assert "deep_inside" in (await tracebacks(runtime, "r"))[0]
    assert (await runtime.recover("r")).error == "tool `look` failed: Crash: panic"


@pytest.mark.parametrize("role", ["key", "reconcile", "branch"])
async def test_errors_beside_a_tool_keep_their_place_too(runtime, role):
    def broken():
        deep_inside(KeyError("postcode"))

    @tool(idempotency_key=broken if role == "key" else None)
    async def pay():
        raise ConnectionError

    pay.reconcile(broken)

    async def branch(ctx):
        broken()

    @flow
    async def main(ctx):
        await (ctx.gather(branch, on_error="collect") if role == "branch" else ctx.call(pay))

    assert "deep_inside" in (await tracebacks(runtime, (await runtime.start(main)).id))[-1]
