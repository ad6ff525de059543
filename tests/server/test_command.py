import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import salvor

SHOP = str(Path(__file__).with_name("shop.py"))
MAIN = "from salvor_core.cli import main; main()"


@contextmanager
def command(folder, *arguments, setup="", **variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SALVOR_")} | variables
    line = [sys.executable, "-c", setup + MAIN, "serve", "--bind", "127.0.0.1:0", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(line, cwd=folder, env=environment, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def address(process):
    line = process.stdout.readline()
    assert line.startswith("salvor control plane listening on http://127.0.0.1:"), line
    return line.split()[-1]


def test_serve_makes_a_token_and_stops_cleanly_with_a_stream_open(tmp_path):
    (tmp_path / "a.toml").write_text('model = "claude-sonnet-5-6"\ntools = ["lookup"]')
    variables = {"ANTHROPIC_API_KEY": "", "SALVOR_PLUGINS": "server,sqlite,agent_files,anthropic"}
    with command(tmp_path, "--plugin", SHOP, "--agent", "a.toml", **variables) as process:
        url = address(process)
        token = process.stdout.readline().strip().removeprefix(f"open {url}/#token=")
        assert httpx.get(f"{url}/v1/runs").status_code == 401
        with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {token}"}) as http:
            (agent,) = salvor.Client(url, token).list_agents()
            assert "ANTHROPIC_API_KEY" in http.post("/v1/runs", json={"agent": agent}).text
            run = http.post("/v1/flow-runs", json={"flow": "ship"}).json()["run"]
            assert "suspended" in http.get(f"/v1/runs/{run}/events").text
            with http.stream("GET", f"/v1/runs/{run}/events?until_ended=true") as stream:
                process.send_signal(signal.SIGTERM)
                assert b"event: end" not in stream.read()
        assert process.communicate() == ("", "") and process.returncode == 0


def test_a_configured_token_is_used_and_never_printed(tmp_path):
    with command(tmp_path, "--auth-token", "SHOP_TOKEN", SHOP_TOKEN="s3cret") as process:
        assert salvor.Client(address(process), "s3cret").list_runs() == []
        process.terminate()
        assert process.communicate() == ("", "")


@pytest.mark.parametrize(
    ("arguments", "setup", "complaint"),
    [
        (["--no-auth", "--bind", "0.0.0.0:0"], "", "loopback"),
        (["--auth-token", "s3cret"], "", "unset or empty"),
        (["--bind", "nowhere"], "", "HOST:PORT"),
        ([], "import sys; sys.modules['fastapi'] = None; ", "salvor-core[server]"),
    ],
)
def test_serve_refuses_in_one_line_and_makes_no_store(tmp_path, arguments, setup, complaint):
    with command(tmp_path, *arguments, setup=setup) as process:
        (line,) = process.communicate()[1].splitlines()
    assert complaint in line and "s3cret" not in line and process.returncode
    assert not list(tmp_path.iterdir())


def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with command(tmp_path, "--bind", f"127.0.0.1:{port}") as process:
            assert f"Cannot listen on 127.0.0.1 port {port}" in process.communicate()[1]
