import asyncio
import itertools
import subprocess
import sys
from collections import Counter
from datetime import datetime
from pathlib import Path

import pytest
from postgres_server import execute
from world import World, until

from salvor_core import Agent, Runtime, flow
from salvor_core.specs import ModelError
from salvor_core.testing import ManualClock, ScriptedModel

NO_POLLING = {"poll_seconds": 3600}  # So that only dispatch can make the worker look.
EVERY_SECOND = "* * * * * *"
OFTEN = {"schedules": {"often": {"cron": EVERY_SECOND, "run": "paying", "input": 7}}}


@pytest.fixture
def world():
    return World()


@pytest.fixture
def paying(world):
    @flow
    async def paying(ctx, n):
        await ctx.tool_call(world.pay, {"n": n})

    return paying


@pytest.fixture
async def client(postgres_url, stack):
    return await stack.enter_async_context(Runtime.open(postgres_url))


async def listening(url, workers=1):
    def count():
        if execute(url, "SELECT to_regclass('salvor_jobs.procrastinate_workers')") == [(None,)]:
            return 0
        return execute(url, "SELECT count(*) FROM salvor_jobs.procrastinate_workers")[0][0]

    await until(lambda: count() >= workers)


def before_each_job(url, body):
    execute(
        url,
        f"""CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body} END $$;
        CREATE TRIGGER meddle BEFORE INSERT ON salvor_jobs.procrastinate_jobs
        FOR EACH ROW WHEN (pg_trigger_depth() = 0) EXECUTE FUNCTION meddle()""",
    )


async def ended(runtime, run):
    return await runtime.wait(run.id, timeout=60, until_ended=True)


@pytest.mark.parametrize("through_pooler", [False, True])
@pytest.mark.parametrize("queue", [None, "default", "é" * 100], ids=["all", "default", "named"])
async def test_jobs_wake_a_worker_for_starts_answers_and_timers(
    start_worker, client, postgres_url, request, through_pooler, queue
):
    @flow
    async def patient(ctx):
        answer = await ctx.ask("Go on?", {"type": "boolean"})
        await ctx.sleep(0.2)
        return answer

    url = request.getfixturevalue("pooled")(postgres_url) if through_pooler else postgres_url
    await start_worker(url, flows=[patient], work={**NO_POLLING, "queues": queue})
    await listening(postgres_url)
    run = await client.start(patient, labels=queue and {"queue": queue}, detach=True)
    assert (await client.wait(run.id, timeout=60)).state == "suspended"
    await client.resume(run.id, True, detach=True)
    assert (await ended(client, run)).output is True


async def test_a_run_driven_in_place_makes_no_job(start_worker, client, postgres_url, paying):
    await start_worker()
    await listening(postgres_url)
    await client.start(paying, 1)
    used = "SELECT is_called FROM salvor_jobs.procrastinate_jobs_id_seq"
    assert execute(postgres_url, used) == [(False,)]


@pytest.mark.parametrize(
    "fault",
    [
        "RETURN NULL;",
        "RAISE 'the queue is broken';",
        "INSERT INTO salvor_jobs.procrastinate_jobs (queue_name, task_name)"
        " SELECT NEW.queue_name, NEW.task_name FROM generate_series(1, 3); RETURN NEW;",
    ],
    ids=["lost", "refused", "repeated"],
)
async def test_a_faulty_job_neither_strands_nor_repeats_a_run(
    start_worker, client, postgres_url, world, paying, fault
):
    for _ in range(3):
        await start_worker(flows=[paying], config={"postgres": {"lease_seconds": 2}})
    await listening(postgres_url, 3)
    before_each_job(postgres_url, fault)
    for run in [await client.start(paying, n, detach=True) for n in range(20)]:
        await ended(client, run)
    assert sorted(world.ledger) == list(range(20))


async def test_dispatch_goes_on_after_its_connections_are_cut(
    proxy, start_worker, client, postgres_url, paying
):
    await start_worker(f"{proxy.url}?application_name=cut", flows=[paying], work=NO_POLLING)
    await listening(postgres_url)
    sessions = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database()"
    for n in range(3):
        proxy.down = True
        proxy.cut()
        # A fetch still under way would take the job with it, which only a poll makes up for.
        await until(lambda: not execute(postgres_url, f"{sessions} AND application_name = 'cut'"))
        proxy.down = False
        await ended(client, await client.start(paying, n, detach=True))


async def test_dispatch_leaves_an_applications_own_jobs_alone(start_worker, postgres_url):
    from procrastinate.schema import SchemaManager

    execute(postgres_url, SchemaManager.get_schema())
    execute(
        postgres_url, "INSERT INTO procrastinate_jobs (queue_name, task_name) VALUES ('a', 'b')"
    )
    await start_worker()
    await listening(postgres_url)
    assert execute(postgres_url, "SELECT status::text FROM procrastinate_jobs") == [("todo",)]
    assert execute(postgres_url, "SELECT * FROM procrastinate_workers") == []


async def test_a_newer_procrastinate_replaces_the_jobs_tables(
    start_worker, client, postgres_url, paying
):
    old = await start_worker()
    await listening(postgres_url)
    await old.stop_working()
    execute(postgres_url, "COMMENT ON TABLE salvor_jobs.procrastinate_jobs IS '1.3.9'")
    table = "SELECT 'salvor_jobs.procrastinate_jobs'::regclass::oid"
    before = execute(postgres_url, table)
    await start_worker(flows=[paying], work=NO_POLLING)
    await listening(postgres_url)
    assert execute(postgres_url, table) != before
    await ended(client, await client.start(paying, 1, detach=True))


@pytest.fixture
def role(postgres_url):
    """A role that may not create schemas, and the URL that acts as it."""
    name = f"app_{postgres_url.rpartition('/')[2]}"
    execute(postgres_url, f"CREATE ROLE {name}; CREATE SCHEMA salvor AUTHORIZATION {name}")
    return name, f"{postgres_url}?options=-crole%3D{name}"


@pytest.mark.parametrize(
    "grant", ["AUTHORIZATION {}", "; GRANT USAGE, CREATE ON SCHEMA salvor_jobs TO {}"]
)
async def test_dispatch_works_in_a_schema_that_an_administrator_made(
    start_worker, postgres_url, role, world, paying, grant
):
    name, url = role
    execute(postgres_url, f"CREATE SCHEMA salvor_jobs {grant.format(name)}")
    await start_worker(url, flows=[paying], config=OFTEN)
    await listening(postgres_url)
    await until(lambda: world.ledger)


async def test_a_worker_without_its_schema_says_so_and_still_drives_runs(
    start_worker, role, stack, paying, caplog
):
    await start_worker(role[1], flows=[paying], config=OFTEN, work=NO_POLLING)
    await until(lambda: "is only polling" in caplog.text)
    assert "permission denied" in caplog.text
    client = await stack.enter_async_context(Runtime.open(role[1]))
    await ended(client, await client.start(paying, 1, detach=True))


async def test_an_idle_worker_does_not_keep_asking(proxy, start_worker, paying):
    def asked(words):
        return sum(words in request for request in proxy.traffic)

    config = {"schedules": {"yearly": {"cron": "@yearly", "run": "paying", "input": 1}}}
    await start_worker(f"{proxy.url}?sslmode=disable", flows=[paying], config=config)
    await until(lambda: asked(b"LISTEN"))
    await asyncio.sleep(0.6)
    proxy.traffic.clear()
    await asyncio.sleep(1.5)
    # Polling made some twenty requests in that time.
    assert asked(b"procrastinate_fetch_job") + asked(b"FROM salvor.runs") <= 2
    assert asked(b"FROM look_ahead") <= 4


async def test_a_run_that_one_worker_leaves_is_found_by_another(
    start_worker, client, postgres_url, paying
):
    for team in "abc":
        await start_worker(flows=[paying], work={**NO_POLLING, "labels": {"team": team}})
    await listening(postgres_url, 3)
    for team in "abc":
        await ended(client, await client.start(paying, 1, labels={"team": team}, detach=True))


@pytest.mark.parametrize("end", ["lapses", "is buried"])
async def test_a_worker_that_does_not_poll_takes_over_from_a_driver(
    start_worker, client, postgres_url, paying, end
):
    run = await client.start(paying, 1, labels={"queue": "mail"}, detach=True)
    lease = "2 s" if end == "lapses" else "1 hour"
    execute(postgres_url, "SELECT salvor.fence(7, 'far:1', NULL, %s, NULL, 1)", lease)
    assert execute(postgres_url, "SELECT salvor.acquire(7, 1, %s, 1)", run.id)
    await start_worker(flows=[paying], work={**NO_POLLING, "queues": "mail"})
    await listening(postgres_url)
    if end == "is buried":
        execute(postgres_url, "SELECT salvor.bury(7)")
        used = "SELECT is_called FROM salvor_jobs.procrastinate_jobs_id_seq"
        assert execute(postgres_url, used) == [(True,)]
    assert (await ended(client, run)).state == "completed"


async def test_a_schedule_starts_one_run_per_tick_however_many_workers(
    start_worker, client, postgres_url, world, paying
):
    for _ in range(3):
        await start_worker(flows=[paying], config=OFTEN)

    async def every_tick_ran_once():
        runs = await client.list(labels={"schedule": "often"}, state="completed")
        ticks = sorted(datetime.fromisoformat(run.labels["scheduled_for"]) for run in runs)
        gaps = [(b - a).total_seconds() for a, b in itertools.pairwise(ticks)]
        return len(gaps) >= 3 and set(gaps) == {1}

    await until(every_tick_ran_once)
    assert world.ledger == [7] * len(world.ledger)
    assert len(world.ledger) <= len(await client.list())


async def test_the_worker_command_keeps_the_schedules_of_its_queues(client, postgres_url, tmp_path):
    (tmp_path / "reports.py").write_text(
        "from salvor_core import flow, hookimpl\n"
        "@flow\nasync def report(ctx): return 'done'\n"
        "@hookimpl\ndef salvor_flows(): return [report]\n"
    )
    (tmp_path / "salvor.toml").write_text(
        f'[schedules.ours]\ncron = "{EVERY_SECOND}"\nrun = "report"\nlabels.queue = "reports"\n'
        f'[schedules.theirs]\ncron = "{EVERY_SECOND}"\nrun = "not installed here"\n'
    )
    command = [Path(sys.executable).with_name("salvor"), "worker", "--store", postgres_url]
    command += ["--plugin", "reports.py", "--queue", "reports"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as worker:
        try:
            await until(lambda: client.list(state="completed"))
        finally:
            worker.terminate()
        assert "Traceback" not in worker.communicate()[1]
    assert worker.returncode == 0
    assert {run.labels["schedule"] for run in await client.list()} == {"ours"}


async def test_a_provider_outage_is_retried_with_growing_pauses(start_worker):
    clock, down = ManualClock(), [True]
    model = ScriptedModel(lambda _: ModelError("overloaded", retryable=True) if down else "Hello")
    agent = Agent(model="scripted", client=model)
    runtime = await start_worker(agents=[agent], clock=clock, work={"poll_seconds": 0.02})
    run, pauses = await runtime.start(agent, "Hi", detach=True), []
    for _ in range(4):
        (wait,) = (await runtime.wait(run.id, timeout=60)).waits
        pauses.append(wait.deadline.timestamp() - clock.now() / 1e9)
        clock.advance(pauses[-1] + 0.001)
    down.clear()
    assert (await ended(runtime, run)).output == "Hello"
    assert 0 < pauses[0] < pauses[-1]


async def test_a_worker_takes_only_its_queues(store_url, world, paying):
    async with Runtime.open(store_url, flows=[paying]) as runtime:
        for n, queue in enumerate([None, "default", "gpu", "mail", "other"]):
            await runtime.start(paying, n, labels=queue and {"queue": queue}, detach=True)
        for queues, done in [(["gpu"], {2}), (["default", "mail"], {0, 1, 3}), (None, {4})]:
            await runtime.work(once=True, queues=queues)
            assert set(world.ledger) == done
            world.ledger.clear()


async def test_a_full_queue_holds_up_no_other(store_url):
    running, most, unlimited_done = Counter(), Counter(), asyncio.Event()

    @flow
    async def counted(ctx, queue):
        running[queue] += 1
        most[queue] = max(most[queue], running[queue])
        if queue == "free":
            await until(lambda: most == {"slow": 2, "default": 1, "free": 5})
            unlimited_done.set()
        await unlimited_done.wait()
        running[queue] -= 1

    config = {"queues": {"slow": {"concurrency": 2}, "free": {}, "default": {"concurrency": 1}}}
    async with Runtime.open(store_url, flows=[counted], config=config) as runtime:
        for n, queue in enumerate(["slow"] * 30 + ["default"] * 4 + ["free"] * 5):
            labels = None if queue == "default" and n % 2 else {"queue": queue}
            await runtime.start(counted, queue, labels=labels, detach=True)
        await runtime.work(8, once=True)
        assert len(await runtime.list(state="completed")) == 39
    assert most == {"slow": 2, "default": 1, "free": 5}
