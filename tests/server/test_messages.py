"""Conversations over HTTP."""

import pytest

from salvor_core import Agent, tool
from salvor_core.testing import ScriptedModel, calls


@tool(approval=True)
def pay():
    return "paid"


@tool
def lost():
    raise ConnectionResetError


def answer(request):
    said = request["messages"][-1]["content"]
    return calls(said) if said in ("pay", "lost") else f"Heard {len(request['messages'])}."


@pytest.fixture
def send(site):
    site.runtime.catalog.client = ScriptedModel(answer)
    site.runtime.catalog.add(Agent("m", name="desk", tools=[pay, lost]))

    def send(message, status=201, **more):
        body = {"agent": "desk", "conversation": "c", "message": message, **more}
        response = site.http.post("/v1/messages", json=body)
        assert response.status_code == status, response.text
        return response.json()

    return send


def read(site, name="c"):
    return site.http.get("/v1/messages", params={"conversation": name}).json()


def output(site, sent):
    return site.call(site.runtime.wait(sent["run"], until_ended=True)).output


@pytest.mark.usefixtures("store_url")
def test_any_name_is_a_conversation_of_its_own(site, send):
    for name in ("a", "a/", "a/../b", "..", "a%2F", "é ?#&=+\n", "a\0"):
        assert read(site, name) == {
            "messages": [],
            "run": None,
            "open_runs": [],
            "waits": [],
            "doubts": [],
        }
        sent = send(f"to {name}", conversation=name)
        assert output(site, sent) == "Heard 1."
        found = read(site, name)
        assert (found["messages"][0]["content"], found["run"]) == (f"to {name}", sent["run"])


def test_a_message_is_queued_rejected_or_interrupts(site, send):
    first = send("pay", message_id="1", labels={"who": "ada"})
    site.rest(first["run"])
    assert send("pay", message_id="1")["run"] == first["run"]
    assert send("other", 409, message_id="1")["error"]["code"] == "run_exists"
    assert "is busy" in send("no", 409, if_busy="reject")["error"]["message"]
    queued = send("yes")
    wait = queued["waits"][0]
    assert (wait["kind"], wait["run_id"], read(site)["waits"][0]) == (
        "approval",
        first["run"],
        wait,
    )
    site.http.post(
        f"/v1/runs/{first['run']}/waits/{wait['id']}", json={"input": {"approved": True}}
    )
    assert output(site, queued) == "Heard 5."
    parked = site.rest(send("pay")["run"])
    assert output(site, send("never mind", if_busy="interrupt")) == "Heard 9."
    assert site.rest(parked.id).state == "abandoned"


def test_a_budget_and_a_write_in_doubt_are_named(site, send):
    [wait] = site.rest(send("hi", conversation="d", budgets={"max_steps": 0})["run"]).waits
    assert wait.kind == "budget"
    stuck = site.rest(send("lost")["run"])
    [doubt] = send("well?")["doubts"]
    assert (doubt["run_id"], doubt["tool"], read(site)["doubts"]) == (stuck.id, "lost", [doubt])


def test_a_bad_message_makes_no_run(site, send):
    first = send("hi", labels={"who": "ada"})
    bad = [{"conversation": " "}, {"conversation": "x" * 257}, {"if_busy": "wait"}]
    for more in (*bad, {"labels": {"who": "bo"}}, {"budgets": {"max_steps": -1}}):
        send("hi", 400, **more)
    send(None, 400)
    send("hi", 404, agent="nobody")
    assert [run.id for run in site.call(site.runtime.list())] == [first["run"]]


def test_a_run_starts_from_messages(site, send):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    body = {"agent": "desk", "input": "c", "messages": messages}
    assert output(site, site.http.post("/v1/runs", json=body).json()) == "Heard 3."
    refused = site.http.post("/v1/runs", json=body | {"messages": [{"role": "system"}]})
    assert refused.status_code == 400 and "system prompt" in refused.text


def test_a_mistyped_key_is_refused_and_starts_nothing(site, send):
    for key in ("messageId", "label", "ifbusy", "anything"):
        send("hi", 400, **{key: "x"})
    for key in ("runId", "lables", "budget"):
        response = site.http.post("/v1/runs", json={"agent": "desk", "input": "hi", key: "x"})
        assert (response.status_code, "Did you mean" in response.text) == (400, True)
    assert site.call(site.runtime.list()) == []


def test_the_first_message_may_bring_a_history(site, send):
    earlier = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert output(site, send("hi", messages=earlier)) == "Heard 3."
