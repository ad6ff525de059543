import asyncio
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta
from itertools import islice

import pytest
from world import until

from salvor_core import ConfigError, GraphBuilder, Runtime, flow
from salvor_core.log import from_datetime, to_datetime
from salvor_core.runtime.worker.schedules.cron import Cron

HOUR = timedelta(hours=1)


@flow
async def job(ctx):
    return "done"


@flow
async def gated(ctx):
    await ctx.ask("Go on?", {"type": "boolean"})


def hourly(**settings):
    return {"schedules": {"s": {"cron": "0 * * * *", "run": "job", **settings}}}


@pytest.fixture
def fleet(reopen):
    """Opens workers that have the schedule, and gives the first."""

    class Fleet(AsyncExitStack):
        def __init__(self, size=1, **settings):
            super().__init__()
            self.size, self.config = size, hourly(**settings)

        async def __aenter__(self):
            for _ in range(self.size):
                runtime = reopen(flows=[job, gated], config=self.config)
                await (await self.enter_async_context(runtime)).work_in_background()
            await until(lambda: runtime.store.documents("schedule:"))
            return runtime

    return Fleet


async def hours(runtime):
    return [int(run.labels["scheduled_for"][11:13]) for run in await runtime.list()]


async def reaches(runtime, hour, outcome):
    async def reached():
        (info,) = await runtime.schedules()
        return info.last_tick and (info.last_tick.hour, info.outcome) == (hour, outcome)

    await until(reached)
    return (await runtime.schedules())[0]


async def test_a_fleet_starts_each_tick_once_even_if_its_run_is_pruned(fleet, clock):
    async with fleet(3, budgets={"max_steps": 3}, labels={"team": "a"}) as runtime:
        (info,) = await runtime.schedules()
        assert (info.last_tick, info.next_tick) == (None, datetime(2030, 1, 1, 1, tzinfo=UTC))
        for hour in (1, 2):
            clock.advance(HOUR)
            info = await reaches(runtime, hour, "completed")
        assert await hours(runtime) == [1, 2]
        head = (await runtime.history(info.last_run_id))[0].payload
        assert (head["budgets"]["max_steps"], head["labels"]["team"]) == (3, "a")
    async with fleet(catch_up=10) as runtime:
        assert len((await runtime.prune(older_than=0)).deleted) == 2
        await reaches(runtime, 2, "deleted")
        clock.advance(HOUR)
        await reaches(runtime, 3, "completed")
        assert await hours(runtime) == [3]


async def test_a_skipped_tick_stays_skipped_after_a_restart_and_a_prune(fleet, reopen, clock):
    async with fleet(2, run="gated", overlap="skip") as runtime:
        clock.advance(HOUR)
        await reaches(runtime, 1, "suspended")
        clock.advance(HOUR)
        info = await reaches(runtime, 2, "skipped")
    async with reopen(flows=[gated]) as runtime:
        await runtime.resume(info.last_run_id, True)
        await runtime.delete(info.last_run_id)
    async with fleet(2, run="gated", overlap="skip", catch_up=5) as runtime:
        await reaches(runtime, 2, "skipped")
        clock.advance(HOUR)
        await reaches(runtime, 3, "suspended")
        assert await hours(runtime) == [3]


async def test_queued_ticks_start_in_order_one_at_a_time_across_restarts(fleet, clock):
    async with fleet(2, run="gated", overlap="queue") as runtime:
        clock.advance(HOUR)
        await reaches(runtime, 1, "suspended")
        clock.advance(3 * HOUR)
    for hour in (1, 2, 3):
        async with fleet(2, run="gated", overlap="queue") as runtime:
            info = await reaches(runtime, 4, "queued")
            assert (info.queued, await hours(runtime)) == (4 - hour, [1, 2, 3][:hour])
            await runtime.resume(info.last_run_id, True, detach=True)
            await until(lambda: runtime.list(state="suspended", after=info.last_run_id))  # noqa: B023


async def test_runs_overlap_by_default(fleet, clock):
    async with fleet(run="gated") as runtime:
        for hour in (1, 2):
            clock.advance(HOUR)
            await reaches(runtime, hour, "suspended")


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    ("settings", "minutes", "caught_up"),
    [
        ({}, 9, [5]),
        ({}, 11, []),
        ({"catch_up": 0}, 1, []),
        ({"catch_up": 3}, 30, [3, 4, 5]),
        ({"catch_up": 3, "overlap": "skip"}, 30, [3, 4, 5]),
        ({"catch_up": 100}, 30, [1, 2, 3, 4, 5]),
        ({"catch_up": 100, "catch_up_seconds": 7200}, 30, [4, 5]),
    ],
)
async def test_catching_up_is_bounded(fleet, clock, settings, minutes, caught_up):
    async with fleet(**settings):
        pass
    clock.advance(timedelta(hours=5, minutes=minutes))
    async with fleet(2, **settings) as runtime:
        await reaches(runtime, 5, "completed" if caught_up else "missed")
        clock.advance(timedelta(minutes=60 - minutes))
        await reaches(runtime, 6, "completed")
        assert await hours(runtime) == [*caught_up, 6]


async def test_an_upgrade_goes_on_after_the_last_tick_of_release_0_1(fleet, reopen, clock):
    async with reopen(flows=[job]) as runtime:
        tick = "2030-01-01T01:00:00Z"
        labels = {"schedule": "s", "scheduled_for": tick}
        await runtime.start(job, run_id=f"schedule:s:{tick}", labels=labels)
    clock.advance(timedelta(hours=2, minutes=5))
    async with fleet(catch_up=10) as runtime:
        await reaches(runtime, 2, "completed")
        assert await hours(runtime) == [1, 2]


async def test_a_schedule_goes_on_in_the_store_that_its_runs_are_imported_into(
    fleet, clock, tmp_path
):
    async with fleet() as runtime:
        clock.advance(HOUR)
        await reaches(runtime, 1, "completed")
        await runtime.export_runs(tmp_path / "runs")
    async with Runtime.open("memory://", flows=[job], config=hourly(), clock=clock) as runtime:
        await runtime.import_runs(tmp_path / "runs")
        runtime.work_in_background()
        clock.advance(HOUR)
        await reaches(runtime, 2, "completed")
        assert await hours(runtime) == [1, 2]


async def test_a_missing_graph_is_reported_and_stops_nothing_else(reopen, clock, world, caplog):
    builder = GraphBuilder()
    builder.tool(world.pay)
    graph = builder.build()
    config = hourly(run=graph.hash, input={"n": 1})
    async with reopen(tools=[world.pay], flows=[job], config=config) as runtime:
        with pytest.raises(ConfigError, match='"s" cannot run'):
            await runtime.work()
        with pytest.raises(ConfigError, match='"s" cannot run'):
            await runtime.work_in_background()
        await runtime.wait((await runtime.start(job, detach=True)).id, until_ended=True)
        await until(lambda: "Schedule s has stopped" in caplog.text)
        await runtime.save_graph(graph)
        clock.advance(HOUR)
        await reaches(runtime, 1, "completed")
    assert world.ledger == [1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cron": "at noon"}, '"s" cannot run: the cron expression "at noon"'),
        ({"cron": "0 0 30 2 *"}, "names no time"),
        ({"cron": "R * * * *"}, "names no time"),
        ({"run": "jog"}, '"s" cannot run.*jog'),
        ({"inputs": 1}, "inputs"),
        ({"timezone": "Europe/Berln"}, "Did you mean Europe/Berlin"),
        ({"timezone": "../x"}, "no time zone"),
        ({"overlap": "skipp"}, "overlap"),
        ({"catch_up": True}, "catch_up"),
        ({"budgets": {"max_cost": 1}}, "max_cost"),
        ({"budgets": {"max_steps": -1}}, "max_steps must be"),
    ],
)
async def test_a_bad_schedule_stops_the_worker_from_starting(settings, message):
    async with Runtime.open("memory://", flows=[job], config=hourly(**settings)) as runtime:
        with pytest.raises(ConfigError, match=message):
            runtime.work_in_background()
        with pytest.raises(ConfigError, match=message):
            await asyncio.wait_for(runtime.work(), 60)


@pytest.mark.parametrize(
    ("cron", "day", "expected"),
    [
        # Berlin skips 02:00 to 03:00 on 31 March, and repeats it on 27 October. Both at 01:00 UTC.
        ("30 2 * * *", (3, 30), ["30 01:30", "31 01:00", "01 00:30"]),
        ("*/30 2,3 * * *", (3, 31), ["31 01:00", "31 01:30", "01 00:00"]),
        ("30 * * * *", (3, 31), ["31 00:30", "31 01:30", "31 02:30"]),
        ("30 2 * * *", (10, 26), ["26 00:30", "27 00:30", "28 01:30"]),
        ("*/30 2,3 * * *", (10, 27), ["27 00:30", "27 02:00", "27 02:30"]),
        ("*/30 * * * *", (10, 27), ["27 00:30", "27 01:00", "27 01:30", "27 02:00"]),
    ],
)
def test_daylight_saving_neither_loses_nor_repeats_a_tick(cron, day, expected):
    cron, start = Cron(cron, "Europe/Berlin"), from_datetime(datetime(2030, *day, tzinfo=UTC))
    ticks = list(islice(cron.after(start), len(expected)))
    assert [f"{to_datetime(tick):%d %H:%M}" for tick in ticks] == expected
    # Wherever a walk begins, and whichever way it goes, it finds the same ticks.
    for quarter in range(ticks[0], ticks[-1], 900 * 10**9):
        for at in (quarter, quarter + 899 * 10**9):
            assert next(cron.after(at)) == min(tick for tick in ticks if tick > at)
            assert next(cron.until(at)) == max(tick for tick in ticks if tick <= at)
