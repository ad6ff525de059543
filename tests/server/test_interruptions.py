"""Clients that leave, and a store that goes away."""

import asyncio
import gc
import socket
from contextlib import contextmanager

import httpx
import psycopg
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


def send(site, line, *headers):
    client = socket.create_connection(("127.0.0.1", httpx.URL(site.url).port))
    lines = [f"{line} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {site.token}", *headers]
    client.sendall("\r\n".join([*lines, "", ""]).encode())
    return client


@pytest.mark.usefixtures("store_url")
def test_clients_that_leave_cause_no_warning_and_leave_no_task(open_site, caplog):
    site = open_site(work=0)
    run = site.refund().id
    site.http.get("/health")
    gc.collect()  # What earlier tests left behind may log as it goes.
    caplog.clear()
    before = site.tasks()
    for request in 5 * [
        (f"GET /v1/runs/{run}/live?until_ended=true",),
        ("GET /v1/runs",),
        ("POST /v1/runs", "Content-Length: 9", "Expect: 100-continue"),
    ]:
        send(site, *request).close()
        with send(site, *request) as client:
            assert client.recv(1)
    while left := site.tasks() - before:
        site.call(asyncio.wait(left))
    assert not caplog.records


def test_a_list_that_waits_for_the_store_is_given_up_when_its_client_leaves(
    open_site, postgres_url
):
    site = open_site(work=0)
    blocked = "SELECT 1 FROM pg_stat_activity WHERE datname = current_catalog AND wait_event = %s"
    with psycopg.connect(postgres_url) as locker:
        locker.execute("LOCK salvor.runs")
        for path in ("/v1/runs", "/v1/runs?limit=1", "/v1/waits"):
            with send(site, f"GET {path}"):
                while not execute(postgres_url, blocked, "relation"):
                    pass
            while execute(postgres_url, blocked, "relation"):
                pass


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
