"""A long chain on Absurd, on Postgres: see long_lived.py. It works its own task, so none polls."""

import subprocess
import sys
import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import common
import long_lived
import psycopg
from absurd_sdk import Absurd, TaskContext


def chain(steps: int, ctx: TaskContext) -> Any:
    value = common.payload()
    for _ in range(steps):
        value = ctx.step("step", partial(common.advance, value))
    common.check(ctx.await_event("approval"), "yes")
    return ctx.step("step", partial(common.advance, value))


def connect(store: str) -> Absurd:
    app = Absurd(store)
    app.register_task("chain")(chain)
    return app


def sleeping_task(store: str) -> Any:
    with psycopg.connect(store) as connection:
        query = "SELECT task_id FROM absurd.t_default WHERE state = 'sleeping'"
        [(task,)] = connection.execute(query).fetchall()
    return task


def park(args: Namespace) -> None:
    absurdctl = Path(sys.executable).with_name("absurdctl")  # It carries the schema.
    subprocess.run([absurdctl, "init", "-d", args.store], check=True, stdout=subprocess.DEVNULL)
    app = connect(args.store)
    app.create_queue()
    task = app.spawn("chain", args.n)["task_id"]
    app.work_batch()
    common.check(str(sleeping_task(args.store)), str(task))


def resume(args: Namespace) -> None:
    task = sleeping_task(args.store)
    start = long_lived.start_clock()
    app = connect(args.store)
    app.emit_event("approval", "yes")
    app.work_batch()
    seconds = time.perf_counter() - start
    common.check(app.await_task_result(task, timeout=1).result, common.payload(args.n + 1))
    long_lived.report("absurd", args, seconds)


if __name__ == "__main__":
    arguments = long_lived.parse(__doc__, ("park", "resume"), ("chain",))
    (park if arguments.workload == "park" else resume)(arguments)
