"""Clients that leave, and a store that goes away."""

import asyncio
import gc
import socket
from contextlib import contextmanager

import httpx
import pytest
from postgres_server import execute


@contextmanager
def outage(server, url):
    """To its clients the database is as good as stopped, and other tests keep the cluster."""
    name = url.rpartition("/")[2]
    execute(server.url(), f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
    end_sessions = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s"
    while execute(server.url(), end_sessions, name):
        pass
    yield
    execute(server.url(), f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")


@pytest.mark.usefixtures("store_url")
def test_clients_that_leave_cause_no_warning_and_leave_no_task(open_site, caplog):
    site = open_site(work=0)
    run = site.refund().id
    site.http.get("/health")
    gc.collect()  # What earlier tests left behind may log as it goes.
    caplog.clear()
    before = site.tasks()
    headers = f"HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {site.token}\r\n"
    unfinished = "Content-Length: 9\r\nExpect: 100-continue\r\n\r\n{"
    for request in 5 * [
        f"GET /v1/runs/{run}/live?until_ended=true {headers}\r\n",
        f"GET /v1/runs {headers}\r\n",
        f"POST /v1/runs {headers}{unfinished}",
    ]:
        for awaits_reply in (False, True):
            with socket.create_connection(("127.0.0.1", httpx.URL(site.url).port)) as client:
                client.sendall(request.encode())
                assert not awaits_reply or client.recv(1)
    while left := site.tasks() - before:
        site.call(asyncio.wait(left))
    assert not caplog.records


def test_a_stream_and_its_run_go_on_after_a_restart_of_the_store(
    site, postgres_server, postgres_url
):
    site.hold_calls()
    stream = site.client.stream_events(site.client.start_run("clerk"))
    seen = [next(stream)]
    with outage(postgres_server, postgres_url):
        site.release_calls()
    seen += stream
    assert [event.seq for event in seen] == list(range(len(seen)))
    assert stream.end.status.output == "It is on its way."


def test_a_long_outage_is_reported_and_ends_no_stream(open_site, postgres_server, postgres_url):
    site = open_site(work=0, config={"postgres": {"retry_seconds": 0.01}})
    run = site.refund().id
    paths = ["/health", "/v1/runs", "/v1/runs?brief=true", "/v1/waits", f"/v1/runs/{run}/events"]
    with (
        site.http.stream("GET", f"/v1/runs/{run}/events?until_ended=true") as stream,
        outage(postgres_server, postgres_url),
    ):
        assert b"event: end" not in stream.read()
        for response in map(site.http.get, paths):
            assert (response.status_code, response.json()["error"]["code"]) == (503, "unavailable")
    assert {site.http.get(path).status_code for path in paths} == {200}
