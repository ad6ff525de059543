import asyncio
import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from mcp_tools.servers import Http, call, connect

from salvor_core import ToolError
from salvor_core.specs import Unconfirmed
from salvor_plugins.mcp import McpCallError, McpUnavailable, stop_servers

TOKEN = "tok-made-up-77c1"


@pytest.fixture(scope="module")
def guarded():
    with Http(REQUIRED_TOKEN=TOKEN) as server:
        yield server
        stop_servers()


@pytest.mark.parametrize(("mode", "protocol"), [("auto", "2025-11-25"), ("modern", "2026-07-28")])
async def test_calls_go_side_by_side_with_the_token(guarded, monkeypatch, mode, protocol):
    monkeypatch.setenv("DESK_TOKEN", TOKEN + "\n")
    tools = connect(url=guarded.url, bearer_token_env="DESK_TOKEN", mode=mode)

    calls = [call(tools["whoami"], key=f"k-{i}") for i in range(10)]
    seen = [result["structuredContent"] for result in await asyncio.gather(*calls)]
    assert [each["meta"]["salvor/idempotencyKey"] for each in seen] == [f"k-{i}" for i in range(10)]
    assert seen[0]["protocol"] == protocol
    large = await call(tools["large"], {"size": 2_000_000})
    assert len(large["content"][0]["text"]) == 2_000_000


async def test_a_refused_token_is_named_not_shown_and_can_be_rotated(guarded, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(McpUnavailable, match="HTTP 401; set ROTATED"):
        connect(url=guarded.url, bearer_token_env="ROTATED")
    monkeypatch.setenv("ROTATED", TOKEN)
    tools = connect(url=guarded.url, bearer_token_env="ROTATED")

    monkeypatch.setenv("ROTATED", "tok-expired-0000")
    with pytest.raises(ToolError, match="HTTP 401; check the token in ROTATED") as caught:
        await call(tools["refund"], {"order": "A1"})
    monkeypatch.setenv("ROTATED", TOKEN)
    with pytest.raises(Unconfirmed, match=r"no order \[hidden\]"):
        await call(tools["refund"], {"order": TOKEN})
    assert "tok-" not in str(caught.value) + caplog.text


async def test_headers_and_the_url_take_variables_and_never_show_them(guarded, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("DESK_TOKEN", TOKEN)
    headers = {"Authorization": "Bearer ${DESK_TOKEN}", "X-Team": "${TEAM:-billing}"}
    entry = {"type": "http", "url": guarded.url + "?key=${DESK_TOKEN}", "headers": headers}
    tools = connect(mcpServers={"desk": entry})
    assert (await call(tools["headers"]))["structuredContent"]["x-team"] == "billing"
    with pytest.raises(Unconfirmed, match=r"no order \[hidden\]"):
        await call(tools["refund"], {"order": TOKEN})

    monkeypatch.setenv("TEAM", "a\r\nX-Admin: yes")
    with pytest.raises(ToolError, match="`X-Team` holds characters that cannot be part of a"):
        await call(tools["refund"], {"order": "A1"})
    assert "tok-" not in caplog.text


async def test_the_old_transport_works_and_a_restart_costs_it_no_call():
    with Http(SSE="1") as server:
        tools = connect(mcpServers={"desk": {"url": server.url.replace("/mcp", "/sse")}})
        server.kill()
        server.start()
        assert (await call(tools["whoami"]))["structuredContent"]["pid"] == server.process.pid
        with pytest.raises(McpCallError, match="may have happened"):
            await call(tools["crash"])


async def test_a_restart_costs_no_call_and_a_crash_leaves_only_its_own_in_doubt():
    with Http() as server:
        tools = connect(url=server.url)
        server.kill()
        server.start()
        seen = await call(tools["whoami"])
        assert seen["structuredContent"]["pid"] == server.process.pid

        with pytest.raises(McpCallError, match="may have happened"):
            await call(tools["crash"])
    with pytest.raises(ToolError, match="could not connect"):
        await call(tools["crash"])


async def test_a_password_in_the_url_is_sent_unless_there_is_a_token(monkeypatch):
    monkeypatch.setenv("DESK_TOKEN", TOKEN)
    with Http() as server:
        entry = {"url": server.url.replace("//", "//me:pw@")}
        for more, sent in (({}, "Basic bWU6cHc="), ({"bearer_token_env": "DESK_TOKEN"}, TOKEN)):
            seen = await call(connect(mcpServers={"desk": entry | more})["headers"])
            assert seen["structuredContent"]["authorization"].endswith(sent)


class Gateway(BaseHTTPRequestHandler):
    """A small server whose one tool answers with the HTTP status that it is asked for."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        result = {
            "protocolVersion": "2025-03-26",
            "capabilities": {},
            "serverInfo": {"name": "gateway", "version": "1"},
        }
        if request["method"] == "tools/list":
            result = {"tools": [{"name": "pay", "inputSchema": {"type": "object"}}]}
        status = request.get("params", {}).get("arguments", {}).get("status", 200)
        self.send_response(status if "id" in request else 202)
        self.send_header("content-type", "application/json")
        self.end_headers()
        if status == 200 and "id" in request:
            reply = {"jsonrpc": "2.0", "id": request["id"], "result": result}
            self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


async def test_a_gateway_error_is_in_doubt_even_when_the_servers_errors_are_final():
    with ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/secret-path?key=secret"
        pay = connect(url=url, errors_final=True)["pay"]
        with pytest.raises(McpCallError, match="HTTP 504") as caught:
            await call(pay, {"status": 504})
        assert "secret" not in str(caught.value)
        for status in (400, 404):  # The SDK would make up a JSON-RPC error for these.
            with pytest.raises(McpCallError, match=f"HTTP {status}"):
                await call(pay, {"status": status})
        with pytest.raises(ToolError, match="HTTP 429"):
            await call(pay, {"status": 429})
        stop_servers()
        server.shutdown()
