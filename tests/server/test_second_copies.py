"""Forks and internal text over HTTP."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from salvor_core import Agent
from salvor_core.testing import ScriptedModel, calls


def test_an_open_run_is_forked_only_with_a_choice_and_only_once(site):
    run = site.refund().id

    def fork(**body):
        return site.http.post(f"/v1/runs/{run}/fork", json={"from_node": "lookup", **body})

    assert fork(dry_run=True).json()["needs_choice"]
    refused = fork()
    assert (refused.status_code, refused.json()["error"]["code"]) == (409, "origin_still_open")
    assert fork(replace="no").status_code == 400
    with ThreadPoolExecutor() as clicks:
        replies = list(clicks.map(lambda _: fork(replace=True), range(2)))
    made, second = (reply.json() for reply in sorted(replies, key=lambda reply: reply.status_code))
    assert site.rest(run).status["reason"] == f"replaced by run {made['run']}"
    assert [other["run"] for other in second["error"]["details"]["runs"]] == [made["run"]]
    assert fork(alongside=[made["run"]], run_id="third").status_code == 201
    assert site.rest("third").state == "suspended"


def test_the_live_route_has_a_sub_agents_text_only_when_asked(site):
    async def play(request):
        if request["system"] == "fraud":
            await site.shop.open.wait()
            return "ZZZZZZZZ"
        return calls("fraud", input="x") if len(request["messages"]) == 1 else "Sorry."

    site.runtime.catalog.client = ScriptedModel(play)
    desk = Agent("m", "desk", name="desk", tools=[Agent("m", "fraud", name="fraud").as_tool()])
    site.hold_calls()
    path = f"/v1/runs/{site.start(desk, 'Hi.', detach=True).id}/live"
    with (
        site.http.stream("GET", path) as public,
        site.http.stream("GET", path, params={"sub_agents": True}) as everything,
    ):
        streams = [public.iter_lines(), everything.iter_lines()]
        assert all(map(next, streams))
        site.release_calls()
        texts = ["".join(line for line in lines if '"offset"' in line) for lines in streams]
    assert [('"desk"' in text, "Z" in text) for text in texts] == [(True, False), (True, True)]


def test_a_start_that_is_sent_again_gives_the_same_run(site):
    body = {"agent": "clerk", "input": "Hi.", "run_id": "r"}
    first, again = (site.http.post("/v1/runs", json=body) for _ in range(2))
    assert (again.status_code, again.json()) == (201, first.json())
    assert site.http.post("/v1/runs", json=body | {"input": "Bye."}).status_code == 409
    assert len(site.http.get("/v1/runs").json()["runs"]) == 1
    site.rest("r")
    site.http.post("/v1/runs/r/abandon")
    site.call(site.runtime.delete("r"))
    assert site.http.post("/v1/runs", json=body).status_code == 409


@pytest.mark.parametrize("prefix", ["", "/inside"])
def test_a_runs_name_may_hold_a_slash(open_site, prefix):
    site = open_site(prefix=prefix)
    run = site.refund(run_id="t/1 é/graph")
    path = "/v1/runs/t%2F1%20%C3%A9%2fgraph"
    assert site.http.get(path).json()["run"] == run.id
    assert site.http.post(f"{path}/abandon").json()["abandoned"]
