"""OAuth against a real authorization server. The browser is a script that follows redirects."""

import json
import logging
import os
import pty
import socket
import stat
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from commands import Salvor
from documents import call as step
from documents import document
from mcp_tools.servers import Http, call, connect

from salvor_core import InvalidValue, ToolError
from salvor_core.specs import Unconfirmed
from salvor_plugins.mcp import McpUnavailable, sign_in, stop_servers

BROWSER = """#!{python}
import sys, urllib.request
urllib.request.urlopen(sys.argv[1])
"""


@pytest.fixture(scope="module")
def desk():
    with Http(script=str(Path(__file__).with_name("oauth_server.py"))) as server:
        server.origin = server.url.removesuffix("/mcp")
        yield server
        stop_servers()


@pytest.fixture
def grants(desk):
    """The grants that were made since the test began."""
    before = len(httpx.get(f"{desk.origin}/grants", timeout=60).json())
    return lambda: httpx.get(f"{desk.origin}/grants").json()[before:]


@pytest.fixture
def salvor(tmp_path):
    salvor = Salvor(tmp_path)
    salvor.write("browser", BROWSER.format(python=sys.executable))
    (tmp_path / "browser").chmod(0o755)
    salvor.env |= {"BROWSER": str(tmp_path / "browser"), "XDG_CONFIG_HOME": str(tmp_path)}
    salvor.env["HOME"] = str(tmp_path)
    yield salvor
    salvor.close()


def service(desk, **changes):
    oauth = {"grant": "client_credentials", "issuer": desk.origin, "client_id": "worker"}
    return {"url": desk.url, "oauth": oauth | {"client_secret": "${DESK_SECRET}"} | changes}


async def test_a_service_gets_and_renews_its_own_tokens(desk, grants, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("DESK_SECRET", "made-up-secret")
    tools = connect(**service(desk))
    first = (await call(tools["pay"]))["structuredContent"]["result"]
    httpx.post(f"{desk.origin}/expire")
    assert (await call(tools["pay"]))["structuredContent"]["result"] == first + 1
    assert grants() == ["client_credentials"] * 2
    with pytest.raises(Unconfirmed, match=r"bad token \[hidden\]"):
        await call(tools["leak"])
    assert "tok-" not in caplog.text and "made-up" not in caplog.text


def test_a_wrong_secret_is_reported_and_not_shown(desk, monkeypatch, caplog):
    monkeypatch.setenv("DESK_SECRET", "made-up-typo")
    with pytest.raises(McpUnavailable, match="invalid_client") as caught:
        connect(**service(desk))
    assert "made-up" not in str(caught.value) + caplog.text


def test_a_secret_needs_the_issuer_that_may_see_it(desk):
    with pytest.raises(InvalidValue, match=r"`oauth\.issuer` is missing"):
        connect(**service(desk, issuer=None))
    with pytest.raises(InvalidValue, match="only one of `bearer_token_env`, `oauth` and"):
        connect(url=desk.url, oauth=True, headers={"authorization": "Bearer x"})


def test_one_login_serves_later_processes_with_no_browser(desk, grants, salvor, tmp_path):
    salvor.write(".mcp.json", {"mcpServers": {"desk": {"type": "http", "url": desk.url}}})
    salvor.write("salvor.toml", '[[mcp_servers]]\nfile = ".mcp.json"')
    run = ("graph", "run", salvor.write("pay.json", document(step("step", "pay"))), "--input", "{}")
    assert "salvor mcp login" in salvor(*run, code=1).stderr
    assert grants() == []

    assert "Signed in to MCP server `desk`" in salvor("mcp", "login").stdout
    (tmp_path / "browser").unlink()
    [tokens] = tmp_path.rglob("oauth.sqlite3")
    assert stat.S_IMODE(tokens.stat().st_mode) == 0o600
    httpx.post(f"{desk.origin}/expire")
    salvor(*run)
    assert grants() == ["authorization_code", "refresh_token"]
    assert not any(b"tok-" in file.read_bytes() for file in tmp_path.glob("salvor.db*"))

    salvor("mcp", "logout", ".mcp.json", "--name", "desk")
    assert "salvor mcp login" in salvor(*run, code=1).stderr


def test_at_a_terminal_connecting_signs_in(desk, grants, salvor):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    entry = {"url": desk.url, "oauth": {"clientId": f"public-{port}", "callbackPort": port}}
    program = f"""
from salvor_plugins.mcp import mcp_tools
print(*[tool.name for tool in mcp_tools(mcpServers={json.dumps({"desk": entry})})])
"""
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stderr": theirs, "stdout": subprocess.PIPE}
    done = subprocess.run([sys.executable, "-c", program], env=salvor.env, **streams)
    os.close(theirs)
    os.close(ours)
    assert (done.stdout, grants()) == (b"pay leak\n", ["authorization_code"])


async def test_a_write_after_the_tokens_are_gone_did_not_happen(
    desk, tmp_path, monkeypatch, salvor
):
    monkeypatch.setattr("webbrowser.open", lambda url: httpx.get(url, follow_redirects=True))
    options = {"url": desk.url, "oauth": {"token_dir": tmp_path / "tokens"}}
    sign_in(**options)
    pay = connect(**options)["pay"]
    first = (await call(pay))["structuredContent"]["result"]
    (tmp_path / "tokens" / "oauth.sqlite3").unlink()
    with pytest.raises(ToolError, match="salvor mcp login"):
        await call(pay)
    sign_in(**options)
    assert (await call(pay))["structuredContent"]["result"] == first + 1
