"""Run an agent against a real llama.cpp server, kill it during its second model call, recover it.

Then hold a conversation that is twice as long as the server's window.

This tests the wire and the recovery, not the answers, so a tiny model will do. CONTRIBUTING.md says
how to get one. The exit status is 0 only if every API passed.
"""

import argparse
import asyncio
import multiprocessing
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import httpx

from salvor_core import Agent, Budgets, Runtime, SalvorError, ToolCall, event_detail, tool
from salvor_plugins.providers import client_for

MODELS = {"chat": "llamacpp:local", "messages": "anthropic:local", "responses": "openai:local"}
RUN = "weather"
PATIENCE_SECONDS = 300
WINDOW, MESSAGES = 2048, 18


def make_agent(model: str, url: str, folder: Path) -> Agent:
    @tool(effect="write")
    def weather(city: Literal["Paris", "Oslo"], call: ToolCall) -> str:
        """Order a weather report."""
        with (folder / "ledger").open("a") as ledger:
            print(call.idempotency_key, file=ledger)
        return f"It is raining in {city}."

    return Agent(
        model,
        tools=[weather],
        client=client_for(model, base_url=url, api_key="unused"),
        budgets=Budgets(max_steps=2),  # A tiny model repeats its call for ever.
        max_response_tokens=200,
        settings={"temperature": 0},
    )


def start(model: str, url: str, folder: Path) -> None:
    async def drive() -> None:
        async with Runtime.open(folder / "salvor.db") as runtime:
            agent = make_agent(model, url, folder)
            await runtime.start(agent, "Call the weather tool for Paris.", run_id=RUN)

    asyncio.run(drive())


async def kinds(runtime: Runtime) -> list[str]:
    with suppress(SalvorError):  # The run may not have begun.
        return [event.kind for event in await runtime.history(RUN)]
    return []


async def trial(model: str, url: str, folder: Path) -> bool:
    agents = [make_agent(model, url, folder)]
    async with Runtime.open(folder / "salvor.db", agents=agents) as runtime:
        child = multiprocessing.get_context("spawn").Process(
            target=start, args=(model, url, folder)
        )
        child.start()
        while child.is_alive() and (await kinds(runtime)).count("ModelCallRequested") < 2:
            await asyncio.sleep(0.05)
        child.kill()
        child.join()
        before = await kinds(runtime)
        run = await runtime.recover(RUN)
        history = await runtime.history(RUN)
    for event in history:
        print(f"  {event.seq:3} {event.kind:20} {event_detail(event)}")
        if event.seq == len(before) - 1:
            print("      -- SIGKILL --")
    after, ledger = [event.kind for event in history], folder / "ledger"
    writes = ledger.read_text().split() if ledger.exists() else []
    checks = {
        "killed inside the second model call": before[-1] == "ModelCallRequested"
        and "ToolCallCompleted" in before,
        "the server accepted the recovered history": after.count("ModelCallCompleted") == 2,
        "each write happened once": len(writes) == len(set(writes))
        and len(writes) == after.count("ToolCallCompleted"),
        f"the run rests as {run.state}": run.state in ("completed", "budget_exceeded"),
    }
    return report(checks)


async def outgrow_window(model: str, url: str) -> bool:
    client = client_for(model, base_url=url, api_key="unused")
    agent = Agent(model, client=client, max_response_tokens=16, settings={"temperature": 0})
    events, states = [], []
    async with Runtime.open("memory://") as runtime:
        for day in range(MESSAGES):
            diary = " ".join(f"On day {day} at {hour}:00 it rained." for hour in range(12))
            run = await runtime.send(agent, "diary", f"{diary} Say OK.", if_busy="interrupt")
            states.append(run.state == "completed" or "cut off at" in str(run.error))
            events += await runtime.history(run.id)
    replies = [event.payload for event in events if event.kind == "ModelCallCompleted"]
    sizes = [sum(reply["usage"].values()) for reply in replies]
    shortenings = sum(event.kind == "HistoryShortened" for event in events)
    summaries = sum("purpose" in event.payload for event in events)
    refusals = sum(event.kind == "ModelCallFailed" for event in events)
    print(f"      {shortenings} shortenings, {summaries} summaries, {refusals} refusals")
    return report(
        {
            f"the model replied to all {MESSAGES} messages": all(states),
            "the history was summarised": summaries > 0,
            f"the largest call had {max(sizes)} of {WINDOW} tokens": max(sizes) <= WINDOW,
        }
    )


def report(checks: dict[str, bool]) -> bool:
    for check, passed in checks.items():
        print(f"  {'ok  ' if passed else 'FAIL'} {check}")
    return all(checks.values())


@contextmanager
def llama_server(options: argparse.Namespace, log: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [options.server, "-m", options.gguf, "--host", "127.0.0.1", "--port", str(port)]
    command += ["-t", str(options.threads), "-c", str(WINDOW), "-np", "1", "--offline", "--jinja"]
    command += ["--chat-template-file", options.template] if options.template else []
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as server:
        try:
            url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + PATIENCE_SECONDS
            while not healthy(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"llama-server did not start:\n{log.read_text()[-2000:]}")
                time.sleep(0.2)
            yield url
        finally:
            server.terminate()


def healthy(url: str) -> bool:
    with suppress(httpx.HTTPError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", help="the model file")
    parser.add_argument("--server", default="llama-server", help="the llama-server program")
    parser.add_argument("--template", help="a chat template, if the model's own has no tools")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--api", choices=MODELS, action="append", help="by default, all three")
    options = parser.parse_args()
    passed = []
    with tempfile.TemporaryDirectory() as root, llama_server(options, Path(root, "log")) as url:
        for api in options.api or MODELS:
            print(f"{api} ({MODELS[api]})")
            (folder := Path(root, api)).mkdir()
            passed.append(asyncio.run(trial(MODELS[api], url, folder)))
            passed.append(asyncio.run(outgrow_window(MODELS[api], url)))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
