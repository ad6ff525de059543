"""Real processes, killed at random, against a provider with a small window, and a ledger."""

import json
import random
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from strict_model import blocks, broken_rule, is_summary, last_result, tokens_in

from salvor_core import Runtime

WINDOW, TURNS = 6000, 2000

PROGRAM = """
import asyncio, sys
from pathlib import Path
from salvor_core import NOT_PERFORMED, Agent, Budgets, Pricing, Runtime, ToolCall, tool
from salvor_plugins.providers import client_for

store, url, ledger, job = sys.argv[1:]
ledger = Path(ledger)

@tool(settle_after=0)
async def pay(n: int, call: ToolCall):
    with ledger.open("a") as file:
        print(n, call.idempotency_key, file=file)
    return f"paid {n}"

@pay.reconcile
def find(n: int, call: ToolCall):
    return f"paid {n}" if call.idempotency_key in ledger.read_text() else NOT_PERFORMED

agent = Agent(
    "small", name="payer", tools=[pay],
    client=client_for("anthropic:small", base_url=url, api_key="k"),
    budgets=Budgets(max_steps=5000, max_cost_usd=100), pricing=Pricing(1, 5),
)

async def chat(runtime, name):
    for n in range(int(job)):
        await runtime.send(agent, "c", f"order {name}{n:03}", message_id=f"{name}-{n}")

async def main():
    async with Runtime.open(store, agents=[agent]) as runtime:
        if job == "long":
            run = await runtime.start(agent, "Pay them all.", run_id="long")
            assert run.state == "completed", run
        else:
            await asyncio.gather(*(chat(runtime, name) for name in (1, 2, 3)))

asyncio.run(main())
"""


def reply_to(request):
    """It knows only what the request holds, and every 100 turns tries the first payment again."""
    if is_summary(request):
        return {"type": "text", "text": "Payments are under way."}
    last, messages = last_result(request), request["messages"]
    if last.startswith("order"):
        n = int(last.split()[1])
    elif "Pay them all." not in json.dumps(messages[0]):
        return {"type": "text", "text": f"done: {last}"}
    else:
        n = max(map(int, re.findall(r"paid (\d+)", json.dumps(messages))), default=0) + 1
        can_see_first = re.search(r'"n": 1\}', json.dumps(messages[1:]))
        if n % 100 == 0 and last == f"paid {n - 1}" and not can_see_first:
            n = 1
    if n > TURNS and not last.startswith("order"):
        return {"type": "text", "text": "All paid."}
    return {
        "type": "tool_use",
        "id": f"t{random.getrandbits(40)}",
        "name": "pay",
        "input": {"n": n},
    }


class Provider(BaseHTTPRequestHandler):
    """It tells nobody its window until a request is too long."""

    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["content-length"]))
        request = json.loads(body)
        tokens = tokens_in(request)
        if (total := tokens + request["max_tokens"]) > WINDOW:
            problem = f"prompt is too long: {total} tokens > {WINDOW} maximum"
        elif problem := broken_rule(request["messages"]):
            server.broken.append(problem)
        if problem:
            answer = {"error": {"type": "invalid_request_error", "message": problem}}
        else:
            server.warned += last_result(request).startswith("This call was not run")
            block = reply_to(request)
            stop = "tool_use" if block["type"] == "tool_use" else "end_turn"
            usage = {"input_tokens": tokens, "output_tokens": 20}
            answer = {"role": "assistant", "content": [block], "stop_reason": stop, "usage": usage}
        server.seen.release()
        data = json.dumps(answer).encode()
        self.send_response(400 if problem else 200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def provider():
    with ThreadingHTTPServer(("127.0.0.1", 0), Provider) as server:
        server.broken, server.warned, server.seen = [], 0, threading.Semaphore(0)
        server.handle_error = lambda *_: None  # A killed client leaves its request unfinished.
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
    assert server.broken == []


def through_kills(provider, store_url, tmp_path, job, kills, requests):
    """Run the program again after each kill, until it ends by itself. Returns the ledger."""
    (ledger := tmp_path / "ledger").touch()
    url = f"http://127.0.0.1:{provider.server_port}"
    command = [sys.executable, "-c", PROGRAM, store_url, url, ledger, job]
    for _ in range(kills):
        with subprocess.Popen(command) as process:
            for _ in range(random.randint(*requests)):
                assert provider.seen.acquire(timeout=60)
            threading.Event().wait(random.uniform(0, 0.01))
            process.kill()
        assert process.returncode == -9
    subprocess.run(command, check=True, timeout=300)
    return [int(line.split()[0]) for line in ledger.read_text().splitlines()]


async def test_two_thousand_turns_in_a_small_window_make_each_write_once_through_kills(
    provider, tmp_path
):
    store = f"sqlite:///{tmp_path}/salvor.db"
    ledger = through_kills(provider, store, tmp_path, "long", 10, (20, 150))
    assert ledger == list(range(1, TURNS + 1))
    assert provider.warned >= 15
    async with Runtime.open(store) as runtime:
        kinds = [event.kind for event in await runtime.history("long")]
    assert kinds.count("HistoryShortened") > 20


async def test_no_message_is_lost_or_answered_twice_through_kills(provider, store_url, tmp_path):
    ledger = through_kills(provider, store_url, tmp_path, "20", 8, (3, 9))
    sent = [name * 1000 + n for name in (1, 2, 3) for n in range(20)]
    assert sorted(ledger) == sent
    async with Runtime.open(store_url) as runtime:
        messages = await runtime.conversation("c")
    said = [block["text"] for each in messages for block in blocks(each) if "text" in block]
    assert said == [text for n in ledger for text in (f"order {n}", f"done: paid {n}")]
