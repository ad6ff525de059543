"""No fork lets a second copy of some work act unless somebody has said so."""

import asyncio

import pytest
from world import until

from salvor_core import Agent, ForkError, SalvorError, ToolError, WrongState, flow, tool
from salvor_core.log import Divergence
from salvor_core.runtime import RunIdTaken, run_uuid
from salvor_core.testing import ScriptedModel, calls

YES = {"approved": True}


@pytest.fixture
def handle(world):
    """Its read is event 1, and it parks before it pays."""

    @flow
    async def handle(ctx):
        await ctx.call(world.look, 1)
        await ctx.signal("go")
        await ctx.call(world.pay, 5)

    return handle


async def refusal(verb):
    with pytest.raises(ForkError) as refused:
        await verb
    return refused.value


async def calls_of(runtime, run, kind="ToolCallRequested"):
    return [event.seq for event in await runtime.history(run.id) if event.kind == kind]


async def test_an_open_run_is_not_forked_without_a_choice(runtime, handle):
    run = await runtime.start(handle)
    plan = await runtime.fork(run.id, 1, acknowledge_writes="all", dry_run=True)
    assert plan.needs_choice and not plan.would_proceed
    error = await refusal(runtime.fork(run.id, 1, acknowledge_writes="all"))
    assert error.code == "origin_still_open"
    assert "`replace`" in str(error) and "`alongside`" in str(error)
    assert (await runtime.fork(run.id, 1, replace=True, dry_run=True)).would_proceed
    assert [each.state for each in await runtime.list()] == ["suspended"]


async def test_replacing_abandons_the_origin_before_the_fork_acts(runtime, world):
    states = []

    @tool(effect="read")
    async def peek():
        states.append((await runtime.info("r")).state.terminal)

    @flow
    async def main(ctx):
        await ctx.call(peek)
        await ctx.signal("go")
        await ctx.call(world.pay, 5)

    await runtime.start(main, run_id="r")
    fork = await runtime.fork("r", 1, replace=True, by="ann")
    assert states == [False, True]
    end = (await runtime.history("r"))[-1]
    assert end.payload == {"reason": f"replaced by run {fork.id}", "by": "ann"}
    with pytest.raises(WrongState):
        await runtime.signal("r", "go")
    await runtime.signal(fork.id, "go")
    assert world.ledger == [5]


async def test_both_act_when_both_are_kept(runtime, handle, world):
    await runtime.start(handle, run_id="r")
    fork = await runtime.fork("r", 1, alongside=["r"])
    for run_id in ("r", fork.id):
        await runtime.signal(run_id, "go")
    assert world.ledger == [5, 5]


async def test_a_fork_that_would_be_refused_abandons_nothing(runtime, reopen, world):
    def version(n):
        @flow(name="main")
        async def main(ctx):
            await ctx.call(world.look, n)
            await ctx.call(world.pay, 5)
            await ctx.signal("go")

        return main

    await runtime.start(version(1), run_id="r")
    assert (await refusal(runtime.fork("r", 3, replace=True))).code == "write_replay_hazard"
    options = {"replace": True, "acknowledge_writes": [3]}
    with pytest.raises(RunIdTaken):
        await runtime.fork("r", 3, new_id="r", **options)
    async with reopen() as bare:
        with pytest.raises(SalvorError, match="main"):
            await bare.fork("r", 3, **options)
    async with reopen() as changed:
        await changed.lend("r", version(2))
        with pytest.raises(Divergence):
            await changed.fork("r", 3, **options)
    assert [each.state for each in await runtime.list()] == ["suspended"]


async def test_a_write_made_just_before_the_abandonment_still_needs_consent(
    runtime, reopen, world, monkeypatch
):
    release, paying, finish = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @tool(effect="read")
    async def hold():
        await release.wait()

    @tool
    async def pay():
        paying.set()
        await finish.wait()
        world.ledger.append(5)

    @flow
    async def main(ctx):
        await ctx.call(world.look, 1)
        await ctx.call(hold)
        await ctx.call(pay)

    driving = asyncio.create_task(runtime.start(main, run_id="r"))
    await until(lambda: world.reads)
    async with reopen(flows=[main]) as other:

        async def is_committed():
            return (await other.info("r")).event_count >= 3

        await until(is_committed)
        post = other.store.post

        async def post_too_late(*arguments):
            release.set()
            await paying.wait()
            posted = await post(*arguments)
            finish.set()
            return posted

        monkeypatch.setattr(other.store, "post", post_too_late)
        error = await refusal(other.fork("r", 1, replace=True))
        assert (error.code, [w.tool for w in error.writes]) == ("write_replay_hazard", ["pay"])
        assert "has no fork yet" in str(error)
        origin = await driving
        assert (origin.state, world.ledger, len(await other.list())) == ("abandoned", [5], 1)
        fork = await other.fork("r", 1, replace=True, acknowledge_writes=[error.writes[0].seq])
        assert (origin.status["reason"], world.ledger) == (f"replaced by run {fork.id}", [5, 5])


async def test_a_crash_between_the_two_steps_is_finished_by_forking_again(
    runtime, reopen, handle, world, monkeypatch
):
    class Killed(BaseException):
        pass

    await runtime.start(handle, run_id="r")
    async with reopen(flows=[handle]) as dying:
        log = dying.store.read

        async def read(run_id, from_seq=0):
            if (await runtime.info("r")).state.terminal:
                raise Killed
            return await log(run_id, from_seq)

        monkeypatch.setattr(dying.store, "read", read)
        with pytest.raises(Killed):
            await dying.fork("r", 1, replace=True)
    assert [each.state for each in await runtime.list()] == ["abandoned"]
    error = await refusal(runtime.fork("r", 1, replace=True, new_id="another"))
    assert error.code == "replacement_pending"
    fork = await runtime.fork("r", 1, replace=True)
    assert (await runtime.get("r")).status["reason"] == f"replaced by run {fork.id}"


@pytest.mark.parametrize("choice", [{"replace": True}, {"alongside": ["r"]}, {}])
async def test_of_several_forks_at_once_only_one_is_made(runtime, reopen, handle, choice):
    await runtime.start(handle, run_id="r")
    if not choice:
        await runtime.abandon("r")
    async with reopen(flows=[handle]) as other:
        clicks = [each.fork("r", 1, **choice) for each in (runtime, other) * 2]
        results = await asyncio.gather(*clicks, return_exceptions=True)
    [fork] = [result for result in results if not isinstance(result, Exception)]
    refused = [(e.code, [run.run_id for run in e.runs]) for e in results if e is not fork]
    assert refused == [("other_run_hazard", [fork.id])] * 3
    assert len(await runtime.list()) == 2
    if "replace" in choice:
        assert (await runtime.get("r")).status["reason"] == f"replaced by run {fork.id}"


async def test_the_writes_of_earlier_forks_need_consent_anywhere_in_the_family(
    runtime, handle, world
):
    await runtime.start(handle, run_id="r")
    first = await runtime.fork("r", 1, replace=True)
    second = await runtime.fork(first.id, 1, replace=True)
    await runtime.signal(second.id, "go")
    for origin in ("r", first.id):
        [other] = (await refusal(runtime.fork(origin, 1))).runs
        assert (other.run_id, [write.tool for write in other.writes]) == (second.id, ["pay"])
    await runtime.delete(first.id)
    await runtime.delete(second.id)
    assert {run.state for run in (await refusal(runtime.fork("r", 1))).runs} == {"unknown"}
    assert world.ledger == [5]
    third = await runtime.fork("r", 1, alongside=[first.id, second.id])
    await runtime.signal(third.id, "go")
    assert world.ledger == [5, 5]


async def test_a_fork_of_a_fork_needs_consent_for_what_the_first_origin_did_since(
    runtime, handle, world
):
    await runtime.start(handle, run_id="r")
    fork = await runtime.fork("r", 1, alongside=["r"])
    await runtime.abandon(fork.id)
    await runtime.signal("r", "go")
    assert [run.run_id for run in (await refusal(runtime.fork(fork.id, 1))).runs] == [run_uuid("r")]


async def test_forks_that_write_nothing_new_do_not_hinder_each_other(runtime, world):
    @flow
    async def main(ctx):
        await ctx.call(world.pay, 5)
        await ctx.call(world.look, 1)

    run = await runtime.start(main)
    for _ in range(3):
        run = await runtime.fork(run.id, 3)
        assert (await runtime.fork(run.forked_from, 3)).state == "completed"
    assert world.ledger == [5]


@pytest.fixture
def guarded(world):
    @tool(approval=True)
    async def guarded(n: int):
        if n in world.reads:
            world.reads.remove(n)
            raise ToolError("the bank is closed")
        world.ledger.append(n)

    return guarded


@pytest.mark.parametrize("fails_first", [False, True])
async def test_an_approval_is_not_copied_without_its_call(runtime, guarded, world, fails_first):
    @flow
    async def main(ctx):
        await ctx.call(guarded, 5)

    world.reads += [5] * fails_first
    run = await runtime.start(main)
    run = await runtime.resume(run.id, YES, wait=run.waits[0].id)
    if fails_first:
        run = await runtime.resume(run.id)
    call = (await calls_of(runtime, run))[-1]
    assert (await runtime.fork(run.id, call, dry_run=True)).approvals == [1]
    fork = await runtime.fork(run.id, call, acknowledge_writes=[call])
    assert ([wait.kind for wait in fork.waits], world.ledger) == (["approval"], [5])
    fork = await runtime.resume(fork.id, YES, wait=fork.waits[0].id)
    assert (fork.state, world.ledger) == ("completed", [5, 5])


async def test_an_approval_on_another_lane_is_asked_again_only_if_its_call_is(
    runtime, guarded, world
):
    script = ScriptedModel([[calls("guarded", n=n) for n in (1, 2, 3)], "Done."])
    run = await runtime.start(Agent("m", tools=[guarded], client=script), "Pay.")
    for wait in run.waits:
        await runtime.resume(run.id, YES, wait=wait.id, detach=True)
    await runtime.recover(run.id)
    _, *later = await calls_of(runtime, run)
    paid = list(world.ledger)
    fork = await runtime.fork(run.id, later[0], acknowledge_writes=later)
    assert [wait.value["input"]["n"] for wait in fork.waits] == sorted(paid[1:])
    await runtime.resume(fork.id, {"approved": False}, wait=fork.waits[0].id)
    fork = await runtime.resume(fork.id, YES, wait=fork.waits[1].id)
    assert (fork.output, world.ledger) == ("Done.", [*paid, max(paid[1:])])


@pytest.fixture
def chat(guarded):
    script = ScriptedModel(["Hello.", calls("guarded", n=5), "Paid.", "Bye."])
    return Agent("m", name="chat", tools=[guarded], client=script)


async def test_a_fork_needs_consent_for_what_a_follow_up_wrote(runtime, chat):
    first = await runtime.start(chat, "Hi.")
    second = await runtime.start(chat, "Pay.", after=first.id)
    await runtime.resume(second.id, YES)
    [call] = await calls_of(runtime, first, "ModelCallRequested")
    assert [run.run_id for run in (await refusal(runtime.fork(first.id, call))).runs] == [second.id]


async def test_a_conversation_goes_on_from_the_fork_that_replaced_a_turn(runtime, chat, world):
    first = await runtime.start(chat, "Hi.")
    second = await runtime.start(chat, "Pay.", after=first.id)
    [call] = await calls_of(runtime, second, "ModelCallRequested")
    assert (await refusal(runtime.fork(second.id, call))).code == "origin_still_open"
    fork = await runtime.fork(second.id, call, replace=True)
    await runtime.resume(fork.id, YES)
    with pytest.raises(WrongState, match=fork.id):
        await runtime.start(chat, "Pay.", after=second.id)
    await runtime.delete(second.id)
    with pytest.raises(WrongState, match=fork.id):
        await runtime.start(chat, "Pay.", after=first.id)
    assert ((await runtime.start(chat, "Bye.", after=fork.id)).output, world.ledger) == (
        "Bye.",
        [5],
    )
