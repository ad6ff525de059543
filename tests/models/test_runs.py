"""Whole runs against the stand-ins, with real crashes."""

import asyncio
import logging
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
from models import programs
from models.programs import RUN, payer, runtime_for
from models.standin import Raw, StandIn, failure, sse
from models.vendors import KEY, Chat, Messages, Responses

from salvor_core import Agent, Budgets, Runtime, tool
from salvor_core.specs import AttemptRestarted, ConfigError, TextDelta
from salvor_core.testing import ManualClock
from salvor_plugins.providers.catalog import BUILT_IN
from salvor_plugins.providers.limits import limiter_for


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("MODEL_KEY", KEY)


def paying(*names):
    return [("pay", f'{{"to": "{name}"}}') for name in names]


def ledger(folder):
    return (folder / "ledger").read_text().split()


def payloads(history, kind):
    return [event.payload for event in history if event.kind == kind]


async def answers_recorded(runtime):
    return len(payloads(await runtime.history(RUN), "ModelCallCompleted"))


async def kill_with_calls_in_flight(server, folder, name, answered, in_flight):
    """Start a program in another process, answer its first calls, and SIGKILL it in the next."""
    killed, answers, held = threading.Event(), threading.Semaphore(answered), []

    def hold(body):
        if not answers.acquire(blocking=False):
            held.append(body)
            killed.wait()

    server.before_answer = hold
    command = [sys.executable, programs.__file__, server.vendor.model, server.url, folder, name]
    with subprocess.Popen(command) as child:
        try:
            async with runtime_for(server.vendor.model, server.url, folder) as runtime:
                while len(held) < in_flight or await answers_recorded(runtime) < answered:
                    assert child.poll() is None, server.rejections
                    await asyncio.sleep(0.02)
        finally:
            child.kill()
    killed.set()


async def test_signed_and_unknown_blocks_go_back_unchanged_after_sigkill(vendor, tmp_path):
    with StandIn(vendor(paying("ann", "bo"), paying("cy"), "All paid.")) as server:
        await kill_with_calls_in_flight(server, tmp_path, "payer", answered=1, in_flight=1)
        async with runtime_for(vendor.model, server.url, tmp_path) as runtime:
            run = await runtime.recover(RUN)
    assert (run.output, server.rejections) == ("All paid.", [])
    _, before_the_kill, after_the_kill, _ = server.requests
    assert after_the_kill == before_the_kill
    assert "Hm" in str(after_the_kill)
    assert ledger(tmp_path) == ["ann", "bo", "cy"]


async def test_the_providers_bill_stays_under_the_cap_across_a_crash(tmp_path):
    vendor = Messages("Done.")
    vendor.usage = (20, 1000)  # Each call costs its worst case, ten cents.
    with StandIn(vendor) as server:
        await kill_with_calls_in_flight(server, tmp_path, "fan_out", answered=2, in_flight=3)
        async with runtime_for(vendor.model, server.url, tmp_path) as runtime:
            run = await runtime.recover(RUN)
            assert (run.state, len(server.requests)) == ("budget_exceeded", 5)
            assert run.cost_usd == pytest.approx(0.5)
            assert len(await runtime.items(RUN)) == 2
            run = await runtime.resume(RUN, {"extend": {"cost_usd": 2}})
    assert run.output == ["Done."] * 20
    assert len(server.requests) == 23
    assert run.cost_usd == pytest.approx(2.3)


async def test_a_key_is_stored_nowhere_and_a_rotated_one_resumes_the_run(
    vendor, tmp_path, monkeypatch, caplog
):
    caplog.set_level(logging.DEBUG)
    rotated = "sk-made-up-rotated"
    with StandIn(vendor(paying("ann"), "Paid.")) as server:
        # The key is revoked after one call, and the server's refusal quotes it.
        server.before_answer = lambda body: setattr(server.vendor, "key", rotated)
        async with runtime_for(vendor.model, server.url, tmp_path) as runtime:
            run = await runtime.start(payer(vendor.model), "Pay.")
            assert "invalid key: [redacted]" in run.waits[0].reason
            monkeypatch.setenv("MODEL_KEY", rotated)
            run = await runtime.resume(run.id)
            kept = repr([event.payload for event in await runtime.history(run.id)]) + caplog.text
            files = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert (run.output, ledger(tmp_path)) == ("Paid.", ["ann"])
    assert "sk-made-up" not in kept and b"sk-made-up" not in files


async def test_a_conversation_stopped_in_mid_turn_gives_each_call_one_true_result(vendor, tmp_path):
    with StandIn(vendor(paying("ann", "lost", "cy"), "Understood.")) as server:
        async with runtime_for(vendor.model, server.url, tmp_path) as runtime:
            first = await runtime.start(payer(vendor.model), "Pay.")
            assert first.state == "needs_reconciliation"
            await runtime.abandon(first.id)
            await runtime.resolve(first.id, "paid lost")
            second = await runtime.start(payer(vendor.model), "Where are we?", after=first.id)
            done, settled, not_run, question = (await runtime.messages(second.id))[2]["content"]
    assert (second.output, server.rejections) == ("Understood.", [])
    assert (done["content"], question["text"]) == ("paid ann", "Where are we?")
    assert settled["content"] == "paid lost" and "not run" in not_run["content"]
    assert ledger(tmp_path) == ["ann", "lost"]


@pytest.mark.parametrize(("first", "second"), [(Responses, Messages), (Chat, Responses)])
async def test_a_conversation_goes_on_with_another_providers_model(first, second, tmp_path):
    with StandIn(first(paying("ann"), "Paid.")) as one, StandIn(second("Yes.")) as two:
        async with runtime_for(first.model, one.url, tmp_path) as runtime:
            run = await runtime.start(payer(first.model), "Pay.")
        async with runtime_for(second.model, two.url, tmp_path) as runtime:
            run = await runtime.start(payer(second.model), "Sure?", after=run.id)
    assert (run.output, two.rejections) == ("Yes.", [])
    assert "paid ann" in str(two.requests)


async def test_broken_arguments_run_no_tool_and_the_run_goes_on(vendor, tmp_path):
    with StandIn(vendor([("pay", '{"to": "an')], paying("ann"), "Paid.")) as server:
        async with runtime_for(vendor.model, server.url, tmp_path) as runtime:
            run = await runtime.start(payer(vendor.model), "Pay.")
    assert (run.output, ledger(tmp_path)) == ("Paid.", ["ann"])
    assert "not valid JSON" in str(server.requests[1])


async def test_each_attempt_is_recorded_and_only_a_cut_one_is_charged(tmp_path):
    agent, live = Agent(Messages.model, budgets=Budgets(max_cost_usd=1)), []
    with StandIn(Messages("Hello.")) as server:
        events = list(server.vendor.events({"model": "m", "messages": []}))
        server.queued += [failure(429, headers={"retry-after": "20"}), Raw(sse(events[:-1]))]
        clock = limiter_for(server.url).clock = ManualClock()
        async with runtime_for(Messages.model, server.url, tmp_path, clock=clock) as runtime:
            runtime.observe(on_text=live.append)
            run = await runtime.start(agent, "Hi")
            history = await runtime.history(run.id)
    refused, cut = payloads(history, "ModelCallFailed")
    (completed,) = payloads(history, "ModelCallCompleted")
    assert not refused.get("cost_usd")
    assert cut["cost_usd"] == payloads(history, "ModelCallRequested")[1]["reserved_usd"]
    # claude-sonnet-5-6 lists $2, $10 and $0.10 a million for input, output and cache reads.
    assert completed["cost_usd"] == pytest.approx((20 * 2 + 7 * 10 + 100 * 0.1) / 1e6)
    assert run.cost_usd == pytest.approx(cut["cost_usd"] + completed["cost_usd"])
    shown = "".join(item.text if isinstance(item, TextDelta) else "|" for item in live)
    assert shown == "|Hello.|Hello." and isinstance(live[0], AttemptRestarted)


async def test_an_image_from_a_tool_reaches_the_model(vendor, tmp_path):
    @tool(effect="read")
    def look() -> dict:
        source = {"type": "base64", "media_type": "image/png", "data": "UE5HIQ=="}
        return {"type": "image", "source": source}

    with StandIn(vendor([("look", "{}")], "A cat.")) as server:
        async with runtime_for(vendor.model, server.url, tmp_path) as runtime:
            run = await runtime.start(Agent(vendor.model, tools=[look]), "What is it?")
    assert run.output == "A cat."
    as_media = "'data': 'UE5HIQ=='" if vendor is Messages else "data:image/png;base64,UE5HIQ=="
    assert as_media in str(server.requests[1])


async def test_a_missing_key_is_reported_before_the_run_is_recorded(monkeypatch):
    with StandIn(Messages()) as server:
        vendors_own = replace(BUILT_IN["anthropic"], base_url=server.url)
        monkeypatch.setitem(BUILT_IN, "anthropic", vendors_own)
        async with Runtime.open("memory://") as runtime:
            with pytest.raises(ConfigError, match="set ANTHROPIC_API_KEY"):
                await runtime.start(Agent("claude-sonnet-5-6"), "Hi")
            assert await runtime.list() == server.requests == []
