"""The routes that go beyond the published client."""

import asyncio
import json
import sqlite3
from contextlib import closing

import pytest
from fastapi import HTTPException
from postgres_server import execute
from starlette.testclient import TestClient

from salvor_core import Runtime, flow
from salvor_plugins.server import create_app


def frames(response):
    name = "event"
    for line in response.iter_lines():
        if line.startswith("event: "):
            name = line.removeprefix("event: ")
        elif line.startswith("data: "):
            yield name, json.loads(line.removeprefix("data: "))
            name = "event"


def ids(response):
    return [row["run"] for row in response.json()["runs"]]


@pytest.mark.usefixtures("store_url")
def test_runs_are_filtered_and_paged(site):
    parked = [site.refund(labels={"desk": desk}).id for desk in ("eu", "us", "eu")]
    done = site.start("clerk", labels={"desk": "eu"}).id

    def listed(**params):
        return site.http.get("/v1/runs", params=params)

    assert ids(listed()) == [*parked, done]
    assert ids(listed(label="desk=eu", state="suspended")) == parked[::2]
    assert ids(listed(waiting=True, after=parked[0])) == parked[1:]
    first = listed(limit=3, order="newest")
    second = listed(limit=3, order="newest", after=first.json()["next"])
    assert ids(first) + ids(second) == [done, *reversed(parked)] and "next" not in second.json()
    assert listed(brief=True).json()["runs"][-1]["status"] == {"state": "completed"}
    for bad in ({"state": "done"}, {"label": "desk"}, {"limit": 0}):
        assert listed(**bad).json()["error"]["code"] == "bad_request"


def hold(site):
    site.shop.trouble["fragile"] = "a bug"
    with pytest.raises(KeyError):
        site.start("fragile")
    return site.call(site.runtime.list(newest_first=True, limit=1))[0].id


@pytest.mark.usefixtures("store_url")
def test_no_run_is_left_out_of_a_long_list_or_hidden_from_the_inbox_by_one(open_site):
    site = open_site(work=0)

    async def start_many():
        runs = [site.runtime.start("fragile", n, detach=True) for n in range(1005)]
        return {run.id for run in await asyncio.gather(*runs)}

    queued, held = site.call(start_many()), hold(site)
    for params in ({}, {"order": "newest"}, {"state": "running"}):
        assert sorted(ids(site.http.get("/v1/runs", params=params))) == sorted({*queued, held})
    assert ids(site.http.get("/v1/runs", params={"after": held})) == []
    assert ids(site.http.get("/v1/waits")) == [held]


def test_pages_of_the_inbox_have_each_stuck_and_waiting_run_once(site):
    stuck = [site.refund().id]
    site.shop.trouble["refund"] = "reset"
    site.call(site.runtime.resume(stuck[0], {"approved": True}))
    stuck += [hold(site), hold(site)]
    waiting = [site.refund().id, site.refund().id]
    for limit in (1, 2, 3, 5):
        pages = [site.http.get("/v1/waits", params={"limit": limit})]
        while after := pages[-1].json().get("next"):
            pages.append(site.http.get("/v1/waits", params={"limit": limit, "after": after}))
        assert [run for page in pages for run in ids(page)] == stuck + waiting
        assert all(0 < len(ids(page)) <= limit for page in pages)


@pytest.mark.usefixtures("store_url")
def test_waits_are_listed_across_runs_and_each_is_answered_once(site):
    poll, gate = site.start("poll", ["a", "b"]), site.refund()
    site.start("await_pickup")
    first = site.http.get("/v1/waits", params={"limit": 1}).json()
    assert [wait["reason"] for wait in first["waits"]] == ["Invite a?", "Invite b?"]
    rest = site.http.get("/v1/waits", params={"after": first["next"], "kind": "gate"}).json()
    assert [(w["run_id"], w["value"]["order"]) for w in rest["waits"]] == [(gate.id, "A1")]

    assert site.http.post(f"/v1/runs/{poll.id}/resume", json={"input": True}).status_code == 409
    a, b = (f"/v1/runs/{poll.id}/waits/{wait['id']}" for wait in first["waits"])
    assert site.http.post(b, json={"input": False}).status_code == 202
    assert site.http.post(b, json={"input": True}).json()["error"]["code"] == "wrong_state"
    assert site.http.post(a, json={"input": True}).status_code == 202
    assert site.rest(poll.id).output == [True, False]


def test_a_flow_is_started_by_name_and_signalled(site):
    assert {"flow": "await_pickup"} in site.http.get("/v1/flows").json()["flows"]
    assert "refund" in [tool["name"] for tool in site.http.get("/v1/tools").json()["tools"]]
    started = site.http.post("/v1/flow-runs", json={"flow": "await_pickup", "run_id": "ticket-7"})
    site.http.post("/v1/runs/ticket-7/signals", json={"name": "picked_up", "payload": 9})
    assert site.rest(started.json()["run"]).output == 9
    assert site.http.post("/v1/flow-runs", json={"flow": "absent"}).status_code == 404


def test_a_run_starts_under_a_budget_that_an_answer_extends(site):
    body = {"agent": "clerk", "budgets": {"max_steps": 1}}
    run = site.http.post("/v1/runs", json=body).json()["run"]
    assert site.rest(run).state == "budget_exceeded"
    site.client.resume(run, {"extend": {"steps": 1}})
    assert site.rest(run).state == "completed"
    messages = site.http.get(f"/v1/runs/{run}/messages").json()["messages"]
    assert [message["role"] for message in messages] == ["user", "assistant"] * 2


def test_reply_text_comes_on_the_live_route_only(site):
    site.hold_calls()
    run = site.client.start_run("clerk")
    with (
        site.http.stream("GET", f"/v1/runs/{run}/live") as live,
        site.http.stream("GET", f"/v1/runs/{run}/events") as plain,
    ):
        live, plain = frames(live), frames(plain)
        next(live), next(plain)
        site.release_calls()
        assert "".join(data["text"] for name, data in live if name == "text") == "It is on its way."
        assert {name for name, _ in plain} == {"event", "end"}


def test_last_event_id_wins_over_from_seq(site):
    path = f"/v1/runs/{site.refund().id}/events?from_seq=1"
    for header, first in (("3", 4), ("-3", 1)):
        assert (
            next(frames(site.http.get(path, headers={"Last-Event-ID": header})))[1]["seq"] == first
        )


def test_a_damaged_log_hides_no_other_run(site, store_url):
    damaged, whole = site.refund().id, site.refund().id
    change = f"SET next_seq = next_seq + 1 WHERE id = '{damaged}'"
    if store_url.startswith("postgresql:"):
        execute(store_url, f"UPDATE salvor.runs {change}")
    else:
        with closing(sqlite3.connect(store_url.removeprefix("sqlite:///"), timeout=60)) as db, db:
            db.execute(f"UPDATE runs {change}")
    assert ids(site.http.get("/v1/runs")) == [damaged, whole]
    assert ids(site.http.get("/v1/waits")) == [whole]
    name, end = list(frames(site.http.get(f"/v1/runs/{damaged}/events")))[-1]
    assert name == "end" and "damaged" in end["error"]


def test_a_bad_body_is_explained_and_starts_nothing(site):
    for body, complaint in [
        (b'{"agent": "clerk",}', "trailing comma"),
        (b'{"agent": "a", "agent": "b"}', "duplicate key"),
        (b"[]", "object"),
        (b"", "`agent`"),
        (b'{"agent": "clerk", "labels": {"n": 1}}', "`labels.n`"),
        (b'{"agent": "clerk", "budgets": {"max_steps": -1}}', "max_steps"),
        (b'{"agent": "clerk", "input": ' + b"[" * 200 + b"]" * 200 + b"}", "nested"),
    ]:
        response = site.http.post("/v1/runs", content=body)
        assert response.status_code == 400 and complaint in response.json()["error"]["message"]
    assert site.client.list_runs() == []


def test_a_wrong_method_is_told_every_right_one(site):
    assert {"GET", "POST"} <= set(site.http.delete("/v1/runs").headers["Allow"].split(", "))


def test_a_mounted_app_is_under_the_hosts_login_and_records_who_answered(open_site):
    async def login(request):
        if request.cookies.get("user") == "visitor":
            raise HTTPException(303, headers={"Location": "/login"})
        return request.cookies.get("user")

    site = open_site(prefix="/ops", auth=login)
    run = site.refund()
    assert [site.http.get(path).status_code for path in ("/", "/v1/runs")] == [401, 401]
    assert site.http.get("/health").json() == {"status": "ok"}
    site.http.cookies["user"] = "visitor"
    assert site.http.get("/").headers["location"] == "/login"
    site.http.cookies["user"] = "reviewer"
    site.http.post(f"/v1/runs/{run.id}/resume", json={"input": {"approved": True}})
    assert site.rest(run.id).state == "completed"
    events = site.call(site.runtime.history(run.id))
    assert [event.payload["by"] for event in events if event.kind == "Resumed"] == ["reviewer"]
    assert site.http.get("/openapi.json").json()["servers"] == [{"url": "/ops"}]


def test_an_app_that_is_served_by_itself_opens_and_closes_its_runtime():
    runtime = Runtime.open("memory://")
    with TestClient(create_app(runtime, auth=lambda request: True)) as client:
        assert client.get("/v1/runs").json() == {"runs": []}
    assert not runtime.is_open


async def test_background_work_is_started_once_and_ends_with_the_runtime():
    before = asyncio.all_tasks()
    async with Runtime.open("memory://") as runtime:
        runtime.work_in_background()
        started = asyncio.all_tasks() - before
        runtime.work_in_background()
        assert asyncio.all_tasks() - before == started and len(started) == 1
    await asyncio.wait(started)


def test_a_parent_and_its_child_name_each_other(site):
    @flow
    async def child(ctx):
        return await ctx.ask("Go on?")

    @flow
    async def main(ctx):
        return await ctx.join(await ctx.start(child))

    run = site.start(main)
    [row] = site.http.get("/v1/runs", params={"parent": run.id}).json()["runs"]
    parent = site.http.get(f"/v1/runs/{run.id}").json()
    assert (row["parent"], parent["child_count"], parent["open_children"]) == (run.id, 1, 1)
    assert parent["waits"][0]["value"] == {"run_id": row["run"]}
    [wait] = site.http.get("/v1/waits").json()["waits"]
    site.http.post(f"/v1/runs/{wait['run_id']}/waits/{wait['id']}", json={"input": "yes"})
    assert site.rest(run.id).output == "yes"
