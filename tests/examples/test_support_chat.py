import asyncio
import json
import signal
import socket
import sqlite3
from contextlib import closing, suppress
from uuid import uuid4

import httpx
import pytest

from salvor_core import Runtime

SERVE = """
import socket, sys, uvicorn, support_chat
server = uvicorn.Server(uvicorn.Config(support_chat.app, log_level="warning"))
server.run([socket.socket(fileno=int(sys.argv[1]))])
"""

# The shop has committed the refund, and Salvor has not heard of it yet.
DIE_AFTER_A_REFUND = """
import os, signal, sqlite3, sqlalchemy

@sqlalchemy.event.listens_for(sqlalchemy.Pool, "checkin")
def die(*_):
    if sqlite3.connect("shop.db").execute("SELECT * FROM refunds").fetchall():
        os.kill(os.getpid(), signal.SIGKILL)
"""

# The model writes its first words, and the rest once the test says so.
HOLD_THE_MODEL = """
import asyncio, os
from salvor_core.testing import ScriptedModel

async def complete(self, request, on_text, whole=ScriptedModel.complete):
    pieces = []
    response = await whole(self, request, pieces.append)
    for piece in pieces:
        on_text(piece)
        while not os.path.exists("go-on"):
            await asyncio.sleep(0.005)
    return response

ScriptedModel.complete = complete
"""


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture
def serve(python, listener):
    descriptor = listener.fileno()
    return lambda before="": python(
        "-c", before + SERVE, descriptor, pass_fds=[descriptor], stdout=None, stderr=None
    )


@pytest.fixture
async def http(listener):
    async with httpx.AsyncClient(
        base_url=f"http://127.0.0.1:{listener.getsockname()[1]}",
        limits=httpx.Limits(max_keepalive_connections=0),
        timeout=60,
        trust_env=False,
    ) as client:
        yield client


@pytest.fixture
def refunds(tmp_path):
    def read():
        with closing(sqlite3.connect(tmp_path / "shop.db")) as db:
            return db.execute("SELECT order_id, cents FROM refunds").fetchall()

    return read


async def say(http, message, customer="c1", id=None):
    response = await http.put(f"/chats/{customer}/{id or uuid4()}", json={"message": message})
    return response.raise_for_status().json()


async def pieces(response):
    async for line in response.aiter_lines():
        if line.startswith("data: "):
            yield json.loads(line.removeprefix("data: "))


async def reply(http, run_id, **headers):
    response = await http.get(f"/replies/{run_id}", headers=headers)
    *text, state = [piece async for piece in pieces(response)]
    return "".join(text), state


async def test_an_approved_refund_is_paid_once_though_the_server_is_killed(
    serve, http, refunds, tmp_path
):
    server = serve(DIE_AFTER_A_REFUND)
    orders = await reply(http, await say(http, "What did I order?"))
    assert orders == ('Done: {"A1":1900,"B2":24000}', "completed")
    large = await say(http, "Refund B2.")
    small = await say(http, "And A1.")  # It waits its turn.
    while not (waits := (await http.get("/approvals")).json()):
        await asyncio.sleep(0.01)
    [wait] = waits
    assert (wait["value"]["input"], refunds()) == ({"order_id": "B2", "cents": 24000}, [])
    decision = f"/approvals/{wait['run_id']}/{wait['id']}?approved=true&manager=m1"
    # The answer is recorded first, but the response is in a race with the kill.
    with suppress(httpx.TransportError):
        await http.post(decision)
    assert (server.wait(), refunds()) == (-signal.SIGKILL, [("B2", 24000)])

    serve()
    assert await reply(http, large) == ("I will refund B2. Done: refunded", "completed")
    assert (await http.post(decision)).status_code == 409
    assert await reply(http, small) == ("I will refund A1. Done: refunded", "completed")
    assert "Sorry" in (await reply(http, await say(http, "Refund A1.", customer="c2")))[0]
    assert refunds() == [("B2", 24000), ("A1", 1900)]
    async with Runtime.open(tmp_path / "salvor.db") as runtime:
        said = [message["content"] for message in await runtime.conversation("c1")]
        [answer] = [event for event in await runtime.history(large) if event.kind == "Resumed"]
    assert (said[::4], answer.payload["by"]) == (
        ["What did I order?", "Refund B2.", "And A1."],
        "m1",
    )


async def test_a_client_that_hangs_up_harms_no_run(serve, http, refunds, tmp_path):
    serve(HOLD_THE_MODEL)
    assert (await http.get("/replies/unknown")).status_code == 404
    run_id = await say(http, "Refund A1.")
    for _ in range(2):  # The second reader comes in the middle of the reply.
        async with http.stream("GET", f"/replies/{run_id}") as response:
            lines = response.aiter_lines()
            frame = dict([(await anext(lines)).split(": ") for _ in range(2)])
            assert frame["data"] == '"I will"'
    (tmp_path / "go-on").touch()
    rest = await reply(http, run_id, **{"Last-Event-ID": frame["id"]})
    assert rest == (" refund A1. Done: refunded", "completed")
    assert await reply(http, run_id) == ("I will refund A1. Done: refunded", "completed")
    assert refunds() == [("A1", 1900)]


async def test_a_double_click_is_one_message_and_two_quick_ones_get_an_answer_each(
    serve, http, refunds, tmp_path
):
    serve(HOLD_THE_MODEL)
    first, again = await asyncio.gather(*(say(http, "Refund A1.", id="m1") for _ in range(2)))
    second = await say(http, "What did I order?")
    assert first == again != second
    for id, message, status in [("m1", "Refund B2.", 409), ("m3", " ", 400)]:
        assert (await http.put(f"/chats/c1/{id}", json={"message": message})).status_code == status
    (tmp_path / "go-on").touch()
    assert await reply(http, second) == ('Done: {"A1":1900,"B2":24000}', "completed")
    assert await reply(http, first) == ("I will refund A1. Done: refunded", "completed")
    assert refunds() == [("A1", 1900)]


async def test_the_command_line_can_use_the_applications_runtime(python, refunds):
    command = ("-m", "salvor_core", "--app", "support_chat:open_runtime", "run", "--agent")
    process = python(*command, "support", "--input", '"Refund A1."', "--label", "customer=c1")
    assert "Done: refunded" in process.communicate()[0]
    assert refunds() == [("A1", 1900)]
