"""Salvor (Rust) ends a run with `RunFailed` straight after a model call's intent."""

import pytest
from log_samples import log

from salvor_core import Agent, Runtime
from salvor_core.journal.summary import summarize
from salvor_core.log import GENESIS, Event, MalformedLog, State, check_log, seal
from salvor_core.runtime import run_uuid
from salvor_core.specs import Commit, Listing
from salvor_core.testing import ScriptedModel


def test_only_a_model_call_may_be_left_open_by_a_failure():
    assert check_log(log("ModelCallRequested", "RunFailed")).status() is State.FAILED
    for steps in (("ToolCallRequested", "RunFailed"), ("ModelCallRequested", "RunCompleted")):
        with pytest.raises(MalformedLog):
            check_log(log(*steps))


async def test_such_a_log_replays():
    async with Runtime.open("memory://") as runtime:
        whole = await runtime.start(Agent("m", client=ScriptedModel(["Hello."])), "Hi.")
        run_id, start = run_uuid("r"), (await runtime.history(whole.id))[:3]
        events = [Event(run_id, e.seq, e.at, e.kind, e.payload) for e in start]
        events.append(Event(run_id, 3, start[-1].at, "RunFailed", {"error": "no key"}))
        record = seal(events, GENESIS)
        summary = summarize(check_log(events), 1, record[:32], None)
        listing = Listing("failed", None, False)
        await runtime.store.append([Commit(run_id, 0, 0, 4, record, summary, listing, {})])
        assert await runtime.messages("r") == [{"role": "user", "content": "Hi."}]
        assert (await runtime.request("r", 2))["model"] == "m"
