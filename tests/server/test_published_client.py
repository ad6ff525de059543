"""The client that was published for Salvor (Rust), unchanged."""

import json
import uuid

import pytest
from salvor import NeedsReconciliationError, SalvorAPIError

DEFINITION = 'model = "claude-sonnet-5-6"\nname = "helper"\ntools = ["lookup"]\n'


def refusal(call, *arguments, **options):
    with pytest.raises(SalvorAPIError) as caught:
        call(*arguments, **options)
    return caught.value.status, caught.value.code, caught.value.details


def follow(site, run, from_seq=None):
    stream = site.client.stream_events(run, from_seq)
    return list(stream), stream.end


def test_a_registered_agent_runs_and_is_listed(site):
    client = site.client
    agent = client.register_agent(DEFINITION)
    as_json = {"model": "claude-sonnet-5-6", "name": "helper", "tools": ["lookup"]}
    assert client.get_agent(agent)["definition"] == DEFINITION
    assert client.register_agent(as_json) == agent
    assert json.loads(client.get_agent(agent)["definition"]) == as_json
    assert client.list_agents() == sorted([agent, site.shop.agent.hash])

    run = client.start_run(agent, "Where is it?", labels={"desk": "eu"})
    events, end = follow(site, run)
    assert [event.seq for event in events] == list(range(len(events)))
    assert end.status.output == "It is on its way." and not end.detached
    state = client.get_run(run)
    assert (state.event_count, state.usage.input_tokens, state.driver) == (len(events), 20, None)
    assert client.replay(run).next_seq == len(events)
    (row,) = client.list_runs()
    assert (row.agent_def_hash, row.labels, row.step_count) == (agent, {"desk": "eu"}, 2)
    assert row.status.output == "It is on its way."
    assert client.resume(run).outcome == "completed"
    assert follow(site, run, 999)[0] == []


@pytest.mark.usefixtures("store_url")
def test_a_graph_waits_at_its_gate_and_goes_on_when_answered(site):
    client, document = site.client, site.shop.graph.to_dict()
    assert client.validate_graph(document).shape.entry_nodes == ["lookup"]
    assert client.list_graphs() == []
    graph = client.submit_graph(document)
    assert graph.created and not client.submit_graph(document).created
    assert client.get_graph(graph.graph).document == document
    assert [each.shape.node_count for each in client.list_graphs()] == [3]

    run = client.start_graph_run(graph.graph, {"order": "A1"})
    seen, end = follow(site, run)
    assert end.status.reason == client.list_runs()[0].status.reason == "Refund this order?"
    assert client.get_run_graph(run).current_node == "review"
    assert refusal(client.resume, run)[:2] == (400, "bad_request")
    status, code, details = refusal(client.resume, run, {"approved": "yes"})
    assert (status, code, details["node"]) == (400, "approval_schema_violation", "review")
    assert details["violations"][0].keys() == {"path", "message"}

    assert client.resume(run, {"approved": True}).outcome == "driving"
    rest, end = follow(site, run, len(seen))
    assert (rest[0].kind, end.status.output) == ("Resumed", {"refunded": "A1"})


@pytest.mark.usefixtures("store_url")
def test_a_stream_stays_open_through_a_slow_write(site):
    run = site.refund().id
    site.hold_calls()
    site.client.resume(run, {"approved": True})
    stream = site.client.stream_events(run)
    next(event for event in stream if event.tool == "refund")
    state = site.client.get_run(run)
    assert (state.status.state, state.pending.tool) == ("awaiting_tool", "refund")
    assert site.client.resume(run).outcome == "driving"
    site.release_calls()
    assert list(stream)[-1].kind == "RunCompleted"
    assert site.shop.ledger == ["A1"]


@pytest.mark.usefixtures("store_url")
def test_a_write_in_doubt_blocks_resume_and_fork_until_it_is_resolved(site):
    client, run = site.client, site.refund().id
    assert refusal(client.resolve, run, None)[:2] == (409, "wrong_state")
    site.shop.trouble["refund"] = "reset"
    client.resume(run, {"approved": True})
    assert follow(site, run)[1].status.state == "needs_reconciliation"
    with pytest.raises(NeedsReconciliationError) as caught:
        client.resume(run)
    assert (caught.value.intent["tool"], caught.value.intent["effect"]) == ("refund", "write")
    status, code, details = refusal(client.fork_run, run, "review")
    assert (status, code) == (409, "origin_needs_reconciliation")
    assert details["intent"]["seq"] == caught.value.intent["seq"]

    client.resolve(run, {"by": "hand"})
    client.resume(run)
    assert follow(site, run)[1].status.output == {"by": "hand"}
    assert site.shop.ledger == []


@pytest.mark.usefixtures("store_url")
def test_a_fork_needs_consent_for_the_writes_that_it_repeats(site):
    client, run = site.client, site.refund().id
    client.resume(run, {"approved": True})
    follow(site, run)
    plan = client.preview_fork(run, "refund")
    assert [write.input for write in plan.writes] == [{"order": "A1"}] and not plan.would_proceed
    status, code, details = refusal(client.fork_run, run, "refund")
    assert (status, code, len(details["writes"])) == (409, "write_replay_hazard", 1)
    assert refusal(client.fork_run, run, "nowhere")[:2] == (409, "invalid_fork_node")

    child = client.fork_run(run, "refund", acknowledge_writes=plan.unacknowledged_writes)
    assert follow(site, child.run)[1].status.is_completed
    assert site.shop.ledger == ["A1", "A1"]
    assert client.get_run_graph(child.run).forked_from.run_id == run
    assert [(f.run, f.from_node) for f in client.list_forks(run).forks] == [(child.run, "refund")]


def test_an_abandoned_run_stays_ended(site):
    run = site.refund()
    receipt = site.client.abandon(run.id, "duplicate")
    assert (receipt.appended_seq, receipt.status.reason) == (run.event_count, "duplicate")
    assert refusal(site.client.abandon, run.id)[:2] == (409, "wrong_state")
    assert site.client.resume(run.id, {"approved": True}).outcome == "abandoned"


def test_refusals_have_the_codes_that_the_client_knows(site):
    client, nobody, no_hash = site.client, str(uuid.uuid4()), "sha256:" + "0" * 64
    run = client.start_run("clerk", run_id=str(uuid.uuid4()))
    broken = site.shop.graph.to_dict()
    broken["nodes"][0]["payload"]["tool"] = "absent"
    lacking = client.submit_graph(broken).graph
    broken["edges"][0]["to"] = "nowhere"
    for expected, call, *arguments in [
        ((404, "unknown_run"), client.get_run, nobody),
        ((404, "unknown_run"), lambda: list(client.stream_events(nobody))),
        ((400, "bad_request"), client.get_run, "not-an-id"),
        ((404, "unknown_agent"), client.start_run, no_hash),
        ((404, "unknown_agent"), client.get_agent, no_hash),
        ((404, "unknown_graph"), client.start_graph_run, no_hash),
        ((404, "unknown_graph"), client.get_graph, "sha256:"),
        ((404, "unknown_tool"), client.start_graph_run, lacking),
        ((400, "invalid_graph"), client.submit_graph, broken),
        ((400, "bad_request"), client.register_agent, "model = "),
        ((400, "bad_request"), lambda: client.start_run(no_hash, labels={"k": "v" * 257})),
        ((409, "run_exists"), lambda: client.start_run("clerk", "other input", run_id=run)),
        ((409, "not_a_graph_run"), client.get_run_graph, run),
        ((501, "not_supported"), client.open_client_run),
    ]:
        assert refusal(call, *arguments)[:2] == expected
    assert not client.validate_graph(broken).valid
    assert client.list_client_tools() == []


def test_values_cross_the_stream_unchanged(site):
    value = {"long": 10**40 + 1, "text": "a\u2028b\x85c\nd"}
    document = {
        "schema_version": 1,
        "nodes": [{"kind": "tool", "payload": {"id": "say", "tool": "echo"}}],
        "edges": [],
    }
    run = site.client.start_graph_run(site.client.submit_graph(document).graph, value)
    events, end = follow(site, run)
    assert events[-1].output == end.status.output == site.client.get_run(run).status.output == value


@pytest.mark.usefixtures("store_url")
def test_agents_graphs_and_unfinished_runs_outlive_the_server(serve):
    with serve(work=0) as site:
        agent = site.client.register_agent(DEFINITION)
        site.client.register_agent(DEFINITION + "# again\n")
        graph = site.client.submit_graph(site.shop.graph.to_dict()).graph
        run = site.client.start_run(agent, "Where is it?")
        assert site.client.get_run(run).event_count == 1
    with serve() as site:
        assert follow(site, run)[1].status.is_completed
        assert site.client.get_agent(agent)["definition"].endswith("# again\n")
        assert site.client.start_graph_run(graph, {"order": "A1"})


def test_a_stream_follows_a_run_that_another_process_drives(open_site):
    front = open_site(work=0)
    run = front.client.start_run(front.client.register_agent(DEFINITION), "Where is it?")
    stream = front.client.stream_events(run)
    assert next(stream).kind == "RunStarted"
    open_site()
    assert list(stream)[-1].kind == "RunCompleted"


@pytest.mark.usefixtures("store_url")
def test_a_server_that_lacks_a_runs_code_says_so(serve):
    with serve(work=0) as site:
        parked = site.refund().id
        queued = site.refund(detach=True).id
    with serve(bare=True) as site:
        assert refusal(site.client.resume, parked, {"approved": True})[:2] == (404, "unknown_tool")
        assert site.client.get_run(parked).status.state == "suspended"
        end = follow(site, queued)[1]
        assert end.detached and "lookup" in end.error
