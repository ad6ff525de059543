import asyncio
import logging
import os
import signal

import pytest
from mcp_tools.servers import call, connect, is_running, wait_until

from salvor_core import ToolError
from salvor_core.specs import Unconfirmed
from salvor_plugins.mcp import McpCallError, McpUnavailable, stop_servers

KEY = "sk-made-up-4f9a"


def failing(*texts):
    content = [{"type": "text", "text": text} for text in texts]
    return {"cents": 1, "reply": {"result": {"content": content, "isError": True}}}


async def test_an_error_gives_the_servers_own_words(small):
    with pytest.raises(Unconfirmed, match=r"^card declined\ntry later$"):
        await call(small.tools()["pay"], failing("card declined", "try later"))
    with pytest.raises(ToolError, match=r"^the MCP tool reported an error with no message$"):
        await call(small.tools()["look"], failing())


async def test_final_errors_mean_that_nothing_happened_but_a_lost_reply_does_not(small):
    pay = small.tools(errors_final=True)["pay"]
    refusal = {"cents": 1, "reply": {"error": {"code": -32602, "message": "card declined"}}}
    for input in (failing("card declined"), refusal):
        with pytest.raises(ToolError, match=r"^card declined") as caught:
            await call(pay, input)
        assert not caught.value.retry
    with pytest.raises(McpCallError, match="may have happened"):
        await call(pay, {"cents": 1, "then": "exit"})


async def test_a_server_that_exits_in_a_call_is_quoted_and_started_again(small):
    tools = small.tools()
    with pytest.raises(McpCallError, match=r"exited.*out of \\u001b\[31mmemory.*exit status 3"):
        await call(tools["pay"], {"cents": 1, "then": "exit"})
    await call(tools["look"])
    assert (small.ledger, len(small.starts)) == (["pay", "look"], 2)


async def test_a_server_that_hangs_is_replaced(small):
    with pytest.raises(McpCallError, match=r"did not answer within 1 s"):
        await call(small.tools(timeout_seconds=1)["pay"], {"cents": 1, "then": "hang"})
    await call(small.tools()["look"])
    assert (small.ledger, len(small.starts)) == (["pay", "look"], 2)
    assert not is_running(small.starts[0])


async def test_a_server_that_drops_one_call_keeps_its_state(small):
    look = small.tools()["look"]
    dropped = asyncio.create_task(call(look, {"then": "ignore"}))
    await asyncio.to_thread(wait_until, lambda: small.ledger)
    dropped.cancel()
    await call(look)
    assert len(small.starts) == 1


async def test_a_write_to_a_server_that_cannot_start_again_did_not_happen(small):
    pay = small.tools()["pay"]
    stop_servers()
    (small.folder / "broken").touch()
    with pytest.raises(ToolError, match="cannot log in"):
        await call(pay, {"cents": 1})
    assert small.ledger == []


async def test_a_server_that_died_while_idle_is_started_again_before_a_write(small):
    pay = small.tools()["pay"]
    os.kill(small.starts[0], signal.SIGKILL)
    wait_until(lambda: small.tools() and len(small.starts) == 2)
    await call(pay, {"cents": 1})
    assert small.ledger == ["pay"]


def test_a_server_that_never_becomes_ready_is_given_up_and_stopped(small):
    with pytest.raises(McpUnavailable, match=r"not ready within 1 s \(`startup_timeout_seconds`"):
        small.tools("mute", startup_timeout_seconds=1)
    wait_until(lambda: not any(map(is_running, small.starts)))


def test_a_list_without_end_is_refused(small):
    with pytest.raises(McpUnavailable, match="repeats a page"):
        small.tools("endless")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"command": "no-such-server"}, "not found on the PATH"),
        ({"command": "python server.py"}, "put arguments in `args`"),
        ({"command": __file__}, "not executable"),
        ({"command": "sh", "cwd": __file__}, "is not a directory"),
    ],
)
def test_a_command_that_cannot_run_says_why(options, message):
    with pytest.raises(McpUnavailable, match=message):
        connect(**options)


async def test_environment_values_reach_no_error_and_no_log(small, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    pay = small.tools(env={"API_KEY": KEY})["pay"]
    messages = []
    for then in ("leak", "exit", "start"):
        if then == "start":
            (small.folder / "broken").touch()
        with pytest.raises((McpCallError, ToolError, Unconfirmed)) as caught:
            await call(pay, {"cents": 1, "then": then})
        assert caught.value.__cause__ is None
        messages.append(str(caught.value))

    assert all("[hidden]" in message for message in messages)
    assert "cannot log in with [hidden]" in caplog.text
    assert KEY not in "".join([*messages, caplog.text, *capfd.readouterr()])


def test_a_secret_is_hidden_however_it_is_escaped():
    from salvor_plugins.mcp.errors import Redactor

    redactor = Redactor()
    redactor.hide('p@ss/"word')
    assert redactor.clean(r"p%40ss%2F%22word p@ss/\"word") == "[hidden] [hidden]"
