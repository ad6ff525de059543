import pytest
from log_samples import log, step

from salvor_core import Agent, Budgets, Pricing, Tool
from salvor_core.log import Event, RunState, chain_hash, check_log, ordered_json
from salvor_core.specs import key_at_path
from salvor_core.values import InvalidValue, parse_json


class Declared(Tool):
    description = input_schema = output_schema = None

    def __init__(self, definition):
        vars(self).update(definition)

    def bind(self, input):
        raise NotImplementedError


def test_envelopes_are_written_back_byte_for_byte(log_vectors):
    envelopes = log_vectors["pinned"]["envelopes"]
    for event in envelopes["events"]:
        line = envelopes["prefix"] + event + envelopes["suffix"]
        assert Event.from_json(line).to_json() == line


def test_every_prefix_of_every_fixture_folds_to_the_expected_line(spec):
    paths = sorted((spec / "fixtures/logs").glob("*.json"))
    assert len(paths) == 9
    for path in paths:
        events = [Event.from_dict(envelope) for envelope in parse_json(path.read_bytes())]
        lines = [ordered_json(RunState(events[:n]).to_dict()) for n in range(len(events) + 1)]
        assert lines == (spec / f"fixtures/expected/{path.stem}.jsonl").read_text().splitlines()
        assert check_log(events).next_seq == len(events)


def test_states_are_written_byte_for_byte(log_vectors):
    write = {"tool": "create_ticket", "input": {"title": "bug"}}
    logs = [
        [],
        log(),
        log(step("ToolCallRequested", **write, idempotency_key="idem-1")),
        log(step("BudgetExceeded", budget={"limit": 2.5, "kind": "cost_usd"}, observed=2.500001)),
        log(("RunAbandoned", "", {}, False)),
        log(
            step("ToolCallRequested", **write, idempotency_key=None),
            step(
                "RunAbandoned",
                reason="husk is dead forever",
                unresolved_write={"seq": 1, "tool": "create_ticket"},
            ),
        ),
    ]
    lines = [ordered_json(RunState(events).to_dict()) for events in logs]
    assert lines == log_vectors["pinned"]["state_json"]


def test_the_chain_hash_matches(log_vectors):
    row = log_vectors["pinned"]["chain_row"]
    previous, body = bytes.fromhex(row["prev_hash"]), row["envelope"].encode()
    assert chain_hash(previous, row["run_id"], row["seq"], body).hex() == row["row_hash"]


def test_agent_hashes_match(log_vectors):
    cases = [case for case in log_vectors["pinned"]["hashes"] if case["kind"] == "agent_def_hash"]
    assert cases
    for case in cases:
        value = case["value"]
        agent = Agent(
            value["model"],
            value["system_prompt"],
            tools=[Declared(definition) for definition in reversed(value["tools"])],
            budgets=Budgets(**value["budgets"]),
            pricing=value["pricing"] and Pricing(**value["pricing"]),
            output_schema=value.get("output_schema"),
        )
        assert agent.hash == case["hash"], case["name"]


def test_declared_keys_match(log_vectors):
    for case in log_vectors["pinned"]["declared_keys"]:
        assert key_at_path(case["tool"], case["path"], case["input"]) == case["key"]


@pytest.mark.parametrize("input", [None, {}, {"id": ""}, {"id": True}, {"id": [1]}])
def test_a_key_path_must_reach_a_number_or_text(input):
    with pytest.raises(InvalidValue, match="declares idempotency key path `id`"):
        key_at_path("pay", "id", input)
