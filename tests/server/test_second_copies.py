"""Forks and internal text over HTTP."""

from concurrent.futures import ThreadPoolExecutor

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
