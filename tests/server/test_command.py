import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import httpx
import pytest
import salvor

SHOP = str(Path(__file__).with_name("shop.py"))
MAIN = "from salvor_core.cli import main; main()"
SERVE = ("serve", "--bind", "127.0.0.1:0")


@contextmanager
def command(folder, *arguments, verb=SERVE, setup="", **variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SALVOR_")} | variables
    line = [sys.executable, "-c", setup + MAIN, *verb, *arguments]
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


def test_serve_makes_a_token_and_stops_cleanly_with_a_stream_open(tmp_path, store_url):
    (tmp_path / "a.toml").write_text('model = "claude-sonnet-5-6"\ntools = ["lookup"]')
    plugins = "server,sqlite,postgres,agent_files,anthropic"
    variables = {"ANTHROPIC_API_KEY": "", "SALVOR_PLUGINS": plugins, "SALVOR_STORE": store_url}
    with command(tmp_path, "--plugin", SHOP, "--agent", "a.toml", **variables) as process:
        url = address(process)
        token = process.stdout.readline().strip().removeprefix(f"open {url}/#token=")
        with httpx.Client(base_url=url, timeout=60) as http:
            assert http.get("/v1/runs").status_code == 401
            http.headers["Authorization"] = f"Bearer {token}"
            (agent,) = salvor.Client(url, token).list_agents()
            assert "ANTHROPIC_API_KEY" in http.post("/v1/runs", json={"agent": agent}).text
            run = http.post("/v1/flow-runs", json={"flow": "ship"}).json()["run"]
            assert "suspended" in http.get(f"/v1/runs/{run}/events").text
            with http.stream("GET", f"/v1/runs/{run}/events?until_ended=true") as stream:
                process.send_signal(signal.SIGTERM)
                assert b"event: end" not in stream.read()
        assert process.communicate() == ("", "") and process.returncode == 0


def test_a_request_that_outlasts_the_shutdown_is_answered(tmp_path):
    with command(tmp_path, "--no-auth") as process:
        port = httpx.URL(address(process)).port
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            headers = {"Content-Length": "2", "Expect": "100-continue"}
            connection.request("POST", "/v1/runs", headers=headers)
            connection.sock.recv(1, socket.MSG_PEEK)  # The route has asked for the body.
            process.terminate()
            response = connection.getresponse()
            assert (response.status, json.load(response)["error"]["code"]) == (503, "unavailable")
        assert "Traceback" not in process.communicate()[1] and process.returncode == 0


def test_a_worker_drives_what_the_server_only_records(tmp_path, store_url):
    shared = ("--store", store_url, "--plugin", SHOP)
    with (
        command(tmp_path, *shared, "--no-auth", "--no-work") as server,
        command(tmp_path, *shared, verb=["worker"]),
        salvor.Client(url := address(server), timeout=60) as client,
    ):
        body = {"flow": "poll", "input": ["a"]}
        run = httpx.post(f"{url}/v1/flow-runs", json=body, timeout=60).json()["run"]
        seen = list(client.stream_events(run))
        assert client.get_run(run).status.reason == "Invite a?"
        client.resume(run, True)
        assert list(client.stream_events(run, len(seen)))[-1].output == [True]
        server.terminate()
        assert server.communicate() == ("", "")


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
