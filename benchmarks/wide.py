"""Time each feature through Python, the command line and HTTP, at one size and at ten times that.

    .venv-bench/bin/python benchmarks/wide.py [CASE ...]

Each case and size runs in a process of its own, on a fresh SQLite store. Results are checked.
"""

import asyncio
import itertools
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import common
import httpx
from salvor_peer import FakeModel, line, lookup, node, stepper

from salvor_core import Agent, Budgets, Graph, RunCtx, Runtime, flow, tool
from salvor_core.testing import ScriptedModel

STORE = "salvor.db"
SALVOR = str(Path(sys.executable).with_name("salvor"))
CASES: dict[str, tuple[int, Callable[[Runtime, int], Awaitable[None]]]] = {}
FIGURES: dict[str, float] = {}


def case(large: int) -> Callable[[Any], Any]:
    return lambda function: CASES.setdefault(function.__name__, (large, function))


@contextmanager
def timed(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    FIGURES[name] = time.perf_counter() - start


def command(name: str, *arguments: str, **options: Any) -> str:
    with timed(f"CLI {name}"):
        done = subprocess.run([SALVOR, *arguments], capture_output=True, text=True, **options)
    common.check(done.returncode and done.stderr, 0)
    return str(done.stdout)


@contextmanager
def server(*arguments: str) -> Iterator[str]:
    with subprocess.Popen(
        [SALVOR, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        try:
            assert process.stdout is not None
            yield next(m[0] for x in process.stdout if (m := re.search(r"http://[\d.:]+", x)))
        finally:
            process.terminate()


@contextmanager
def http() -> Iterator[Callable[..., httpx.Response]]:
    serve = ("serve", "--no-auth", "--no-work", "--bind", "127.0.0.1:0")
    with server(*serve) as url, httpx.Client(base_url=url, timeout=300, trust_env=False) as client:

        def request(name: str, path: str, body: object = None) -> httpx.Response:
            with timed(f"HTTP {name}"):
                reply = client.request("GET" if body is None else "POST", path, json=body)
            return reply.raise_for_status()

        client.get("/v1/capabilities").raise_for_status()
        yield request


async def in_batches(start: Callable[[int], Awaitable[Any]], count: int) -> None:
    for first in range(0, count, 500):
        await asyncio.gather(*map(start, range(first, min(first + 500, count))))


@flow
async def maybe_ask(ctx: RunCtx, index: int) -> None:
    if index % 10 == 0:
        await ctx.ask("Approve?", {"type": "boolean"})


@case(100_000)
async def runs(runtime: Runtime, n: int) -> None:
    """One run in ten waits for a person."""
    await in_batches(lambda i: runtime.start(maybe_ask, i, labels={"desk": str(i % 7)}), n)
    with timed("list, a page of 100"):
        page = await runtime.list(labels={"desk": "3"}, state="suspended", limit=100)
    with timed("list, all"):
        common.check((len(page), len(await runtime.list())), (100, n))
    with timed("inbox, a page of 100"):
        await runtime.waits(limit=100)
    with timed("inbox, all"):
        common.check(len(await runtime.waits()), n // 10)
    command("list --limit 100", "list", "--limit", "100")
    common.check(command("list, all", "list").count("\n"), n + 1)
    with http() as request:
        common.check(len(request("list, a page", "/v1/runs?limit=100").json()["runs"]), 100)
        request("inbox, a page", "/v1/waits?limit=100")


@case(100_000)
async def events(runtime: Runtime, n: int) -> None:
    steps = n // 4
    runtime.catalog.add(stepper("read"))
    run = await runtime.start(line(steps), common.payload())
    with timed("history"):
        common.check(len(await runtime.history(run.id)), n + 2)
    with timed("fork at the last node"):
        common.check((await runtime.fork(run.id, f"s{steps - 1}")).output, common.payload(steps))
    common.check(command("history", "history", run.id).count("\n"), n + 2)
    command("history --json", "history", run.id, "--json")
    command("fork --dry-run", "fork", run.id, "--from-node", "s1", "--dry-run")
    with http() as request:
        common.check(request("events", f"/v1/runs/{run.id}/events").text.count("\nid: "), n + 1)
        request("graph", f"/v1/runs/{run.id}/graph")


@case(10_000)
async def nodes(runtime: Runtime, n: int) -> None:
    """Each node reads from the one before it and from one far behind."""
    line(1)
    listed = [
        node("tool", f"n{i}", tool="t", input={"a": f"n{i - 1}.x", "b": f"n{i // 2}.y"})
        for i in range(1, n)
    ]
    edges = [{"from": f"n{a}", "to": f"n{b}"} for a, b in itertools.pairwise(range(n))]
    document = {
        "schema_version": 1,
        "nodes": [node("tool", "n0", tool="t"), *listed],
        "edges": edges,
    }
    Path("graph.json").write_text(json.dumps(document))
    with timed("validate"):
        Graph.parse(document)
    command("validate", "graph", "validate", "graph.json")
    with http() as request:
        common.check(request("validate", "/v1/graphs/validate", document).json()["valid"], True)


@case(20_000_000)
async def result_bytes(runtime: Runtime, n: int) -> None:
    rows = [{"id": i, "text": common.noise(i, 180)} for i in range(n // 200)]
    fetch = tool(name="fetch")(lambda: rows)

    @flow
    async def main(ctx: RunCtx) -> int:
        return len((await ctx.tool_call(fetch)).output)

    with timed("record"):
        run = await runtime.start(main)
    with timed("replay"):
        common.check((await runtime.recover(run.id)).output, len(rows))
    command("history", "history", run.id)
    with http() as request:
        request("events", f"/v1/runs/{run.id}/events")


@case(10_000)
async def runs_in_flight(runtime: Runtime, n: int) -> None:
    """Every run is inside a write at the same moment."""
    everyone = asyncio.Barrier(n)

    @tool
    async def meet() -> None:
        await everyone.wait()

    graph = Graph.parse({"schema_version": 1, "nodes": [node("tool", "a", tool="meet")]})
    runtime.catalog.add(meet)
    with timed("start to end"):
        finished = await asyncio.gather(*(runtime.start(graph) for _ in range(n)))
    common.check({run.state for run in finished}, {"completed"})


@case(100_000)
async def map_items(runtime: Runtime, n: int) -> None:
    @tool
    async def double(item: int, /) -> int:
        return item * 2

    body = {"kind": "node", "value": "work"}
    each = node("map", "each", over="$", concurrency=100, body=body)
    document = {"schema_version": 1, "nodes": [each, node("tool", "work", tool="double")]}
    graph, before = Graph.parse(document, attached=[double]), common.store_size(STORE)
    with timed("run"):
        run = await runtime.start(graph, list(range(n)))
    common.check(run.output, common.expected("fanout", n))
    FIGURES["stored MB"] = (common.store_size(STORE) - before) / 1e6
    with timed("replay"):
        await runtime.recover(run.id)


@case(5_000)
async def agent_turns(runtime: Runtime, n: int) -> None:
    agent = Agent("fake", tools=[lookup], client=FakeModel(n), budgets=Budgets(max_steps=n + 1))
    with timed("run"):
        run = await runtime.start(agent, "go")
    asked = [e.at for e in await runtime.history(run.id) if e.kind == "ModelCallRequested"]
    common.check((run.output, len(asked)), ("done", n + 1))
    turns = [(later - earlier) / 1e6 for earlier, later in itertools.pairwise(asked)]
    FIGURES["ms a turn near turn 50"] = sorted(turns[:100])[50]
    FIGURES["ms a turn at the end"] = sorted(turns[-100:])[50]


@case(1_000)
async def chat_messages(runtime: Runtime, n: int) -> None:
    agent, last = Agent("m", client=ScriptedModel(lambda _: common.noise(1, 400))), None
    with timed("whole chat"):
        for turn in range(n // 2):
            last = (await runtime.start(agent, common.noise(turn, 200), after=last)).id
    async with Runtime.open(STORE) as cold:
        with timed("one more, in a new runtime"):
            await cold.start(agent, "And?", after=last)


@case(1_000)
async def sync_steps(runtime: Runtime, n: int) -> None:
    @tool
    def step(count: int, text: str) -> common.Payload:
        return common.advance({"count": count, "text": text})

    graph = line(n)
    runtime.catalog.add(step)
    await runtime.start(line(1), common.payload())
    with timed("chain"):
        common.check((await runtime.start(graph, common.payload())).output, common.payload(n))


@case(100)
async def streaming_calls(runtime: Runtime, n: int) -> None:
    """Against `salvor mock-model`, which takes half a second over each."""
    from salvor_plugins.providers import client_for

    usage = {"input_tokens": 1, "output_tokens": 1}
    reply = {
        "id": "m",
        "model": "m",
        "role": "assistant",
        "stop_reason": "end_turn",
        "usage": usage,
    }
    text = "word " * 400
    Path("script.json").write_text(
        json.dumps([reply | {"content": [{"type": "text", "text": text}]}])
    )
    with server("mock-model", "--script", "script.json", "--port", "0", "--delay-ms", "500") as url:
        agent = Agent("m", client=client_for("m", base_url=url))
        await runtime.start(agent, "Warm up.")
        with timed("all at once"):
            finished = await asyncio.gather(*(runtime.start(agent, "Hi") for _ in range(n)))
    common.check({run.output for run in finished}, {text})


@case(50)
async def plugins(runtime: Runtime, n: int) -> None:
    source = (
        "from salvor_core import hookimpl, tool\n@tool(name=__name__)\ndef f(n: int): ...\n"
        "@hookimpl\ndef salvor_tools(): return [f]\n"
    )
    for name in (f"pack{index}" for index in range(n)):
        Path(f"{name}.py").write_text(source)
        (info := Path(f"{name}-1.dist-info")).mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[salvor]\n{name} = {name}\n")
    environment = os.environ | {"PYTHONPATH": "."}
    command("list", "list", env=environment)
    common.check(f"pack{n - 1}" in command("tool list", "tool", "list", env=environment), True)


async def run_case(name: str, n: int) -> None:
    async with Runtime.open(STORE) as runtime:
        await CASES[name][1](runtime, n)
    rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    FIGURES["peak MB"] = rss / (2**20 if sys.platform == "darwin" else 2**10)
    print(json.dumps(FIGURES))


def in_a_process(name: str, n: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        child = [sys.executable, str(Path(__file__).resolve()), "--child", name, str(n)]
        return dict(json.loads(subprocess.check_output(child, cwd=folder)))


def main() -> None:
    if sys.argv[1:2] == ["--child"]:
        asyncio.run(run_case(sys.argv[2], int(sys.argv[3])))
        return
    print("| Case | Seconds, unless stated | A tenth | Full size | Growth |\n|---|---|--:|--:|--:|")
    for name in sys.argv[1:] or CASES:
        n = CASES[name][0]
        small, large = in_a_process(name, n // 10), in_a_process(name, n)
        title = f"{n:,} {name.replace('_', ' ')}"
        for what, figure in large.items():
            growth = f"{figure / small[what]:.1f}x"
            print(f"| {title} | {what} | {small[what]:.3g} | {figure:.3g} | {growth} |", flush=True)
            title = ""


if __name__ == "__main__":
    main()
