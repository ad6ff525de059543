import asyncio
import json
import shlex
from datetime import UTC, datetime

import pytest
from commands import printed_commands

from salvor_core import Graph, Runtime
from salvor_core.runtime import run_uuid
from salvor_plugins.mock_model import load_script, serve

DESK = ("--plugin", "desk.py")


def payloads(salvor, run_id, kind):
    events = (envelope["event"] for envelope in salvor.json("history", run_id))
    return [event["payload"] for event in events if event["kind"] == kind]


def test_a_parked_run_prints_the_command_that_finishes_it(salvor, ticket):
    assert ticket.stdout.startswith(f"run {run_uuid('ticket')}\n")
    assert "We have refunded $87.00" in ticket.stdout
    [command] = printed_commands(ticket.stdout)
    assert "--wait" in command
    resumed = salvor.paste(command)
    assert json.loads(resumed.stdout)["to"] == "customer@example.com"
    assert ticket.stderr + resumed.stderr == salvor("history", "ticket").stdout
    assert payloads(salvor, "ticket", "Resumed")[0]["by"] == "operator"
    assert "answered already" in salvor.paste(command, code=1).stderr
    assert "had already completed" in salvor("resume", "ticket").stdout
    assert len(salvor.lines("ledger.jsonl")) == 4


def test_an_output_that_has_a_type_is_printed_as_json(salvor):
    source = """
from pydantic import BaseModel
from salvor_core import flow, hookimpl

class Receipt(BaseModel):
    cents: int

@flow
async def receipt(ctx) -> Receipt:
    return Receipt(cents=5)

@hookimpl
def salvor_flows():
    return [receipt]
"""
    done = salvor("run", "--flow", "receipt", "--plugin", salvor.write("typed.py", source))
    assert json.loads(done.stdout.partition("\n")[2]) == {"cents": 5}


def test_the_example_graph_refunds_nothing_on_its_other_branch(salvor):
    run = salvor.json("graph", "run", "refund.graph.json", "--input", "@question.json")
    assert run["waits"][0]["value"] == "We could not find anything to refund."
    assert salvor.lines("ledger.jsonl") == []


def test_a_wrong_answer_or_graph_records_nothing(salvor, ticket):
    document = json.loads((salvor.folder / "refund.graph.json").read_text())
    document["nodes"][5]["payload"]["prompt"] = "Really?"
    answer = ("resume", "ticket", "--input", '{"approved": true}', "--graph")
    assert "other.json is sha256:" in salvor.refusal(*answer, salvor.write("other.json", document))
    assert "approved" in salvor.refusal("resume", "ticket", "--input", '{"approved": "yes"}')
    assert "needs an answer" in salvor.refusal("resume", "ticket")
    assert salvor("history", "ticket").stdout == ticket.stderr
    assert salvor.json(*answer, "refund.graph.json")["status"]["state"] == "completed"


def test_printed_commands_survive_awkward_paths(salvor):
    store = "it's a $(touch oops) \x1b[2J.db"
    (salvor.folder / "desk.py").rename(salvor.folder / "my desk.py")
    parked = salvor(
        *("--store", store, "run", "--flow", "ask_each", "--input", '["One?", "Two?"]'),
        *("--plugin", "my desk.py"),
    )
    assert "\x1b" not in parked.stdout
    first, second = printed_commands(parked.stdout)
    salvor.paste(second.replace("--input true", "--input false"))
    assert json.loads(salvor.paste(first).stdout) == [True, False]
    assert not (salvor.folder / "oops").exists()


@pytest.mark.parametrize("url", ["vault://user:hunter2@host/db", "vault://host?password=hunter2"])
def test_a_stores_password_is_never_printed(salvor, url):
    salvor.write(
        "vault.py",
        "from salvor_core import hookimpl\n"
        "from salvor_plugins.sqlite import SqliteStore\n"
        "@hookimpl\n"
        "def salvor_open_store(url):\n"
        "    return SqliteStore('vault.db') if url.startswith('vault:') else None\n",
    )
    flags = (*DESK, "--plugin", "vault.py", "--store", url)
    assert "hunter2" not in salvor.refusal("history", "nothing", *flags)
    parked = salvor("run", "--flow", "ask_each", "--input", '["One?"]', *flags)
    assert "hunter2" not in parked.stdout + parked.stderr
    salvor.env["SALVOR_STORE"] = url
    assert json.loads(salvor.paste(printed_commands(parked.stdout)[0]).stdout) == [True]


def test_a_failed_call_exits_1_and_is_retried_by_the_printed_command(salvor):
    salvor.write("declined", "")
    parked = salvor("run", "--flow", "pay_twice", *DESK, code=1)
    assert "the card was declined" in parked.stdout
    (salvor.folder / "declined").unlink()
    assert json.loads(salvor.paste(*printed_commands(parked.stdout)).stdout) == ["paid 1", "paid 2"]


def test_a_failed_run_exits_1_then_and_on_resume(salvor):
    case = {"name": "never", "when": {"kind": "expression", "value": "false"}}
    nodes = [{"kind": "branch", "payload": {"id": "pick", "cases": [case]}}]
    salvor.write("g.json", {"schema_version": 1, "nodes": nodes, "edges": []})
    assert "failed" in salvor("graph", "run", "g.json", "--run-id", "r", code=1).stdout
    assert "`pick`" in salvor("resume", "r", code=1).stdout


def test_a_budget_parks_the_run_and_the_printed_command_extends_it(salvor):
    parked = salvor("run", "--agent", "payer", "--input", '"Pay."', "--max-steps", 1, *DESK)
    assert "budget-exceeded" in parked.stdout
    assert salvor.paste(*printed_commands(parked.stdout)).stdout == '"Paid."\n'


def test_a_bug_in_a_flow_shows_its_traceback_and_leaves_the_run_recoverable(salvor):
    crashed = salvor("run", "--flow", "fragile", *DESK, code=1)
    assert "Traceback" in crashed.stderr and "in fragile" in crashed.stderr
    assert "ZeroDivisionError" in salvor("list").stdout
    salvor.write("fixed", "")
    assert "Every unfinished run" in salvor("check", *DESK).stdout
    salvor.write("deployed", "")
    [problem] = salvor.json("check", *DESK, code=1)
    assert problem["position"] == 1
    assert "unknown_flow" in salvor("check", code=1).stdout
    (salvor.folder / "deployed").unlink()
    assert salvor.paste(*printed_commands(crashed.stderr)).stdout == "1\n"


def test_a_conversation_continues_after_an_earlier_run(salvor):
    digest = salvor("agent", "hash", "chat", *DESK).stdout.strip()
    salvor("run", "--agent", digest, "--input", '"Hi"', "--run-id", "a", "--label", "k=v", *DESK)
    run = salvor.json("run", "--agent", "chat", "--input", '"More"', "--after", "a", *DESK)
    assert run["status"]["output"].startswith("Heard 3.") and run["labels"] == {"k": "v"}


def test_starting_the_same_id_again_repeats_nothing(salvor):
    first, second = (salvor("run", "--flow", "pay_twice", "--run-id", "r", *DESK) for _ in "12")
    assert first.stdout == second.stdout and second.stderr == ""
    assert salvor.lines("paid") == ["1", "2"]


def test_detached_runs_wait_for_a_worker_with_their_label(salvor):
    for desk in ("eu", "us"):
        start = ("run", "--flow", "pay_twice", "--run-id", desk, "--label", f"desk={desk}")
        assert "ready for a worker" in salvor(*start, "--detach", *DESK).stdout
    assert salvor.lines("paid") == []
    worked = salvor("worker", "--once", "--label", "desk=eu", *DESK)
    assert f"{run_uuid('eu')}  " in worked.stderr
    assert [run["status"]["state"] for run in salvor.json("list")] == ["completed", "running"]


def test_a_signal_wakes_the_run_that_waits_for_it(salvor):
    [command] = printed_commands(salvor("run", "--flow", "shipped", *DESK).stdout)
    assert salvor.paste(f"{command} --input 7").stdout == "7\n"


def test_a_sleeping_run_stays_parked_until_it_is_abandoned(salvor):
    [command] = printed_commands(salvor("run", "--flow", "nap", "--run-id", "r", *DESK).stdout)
    assert "sleeping" in salvor.paste(command).stdout
    assert "no use" in salvor("abandon", "r", "--reason", "no use", "--by", "desk").stdout
    assert payloads(salvor, "r", "RunAbandoned") == [{"reason": "no use", "by": "desk"}]
    assert "abandoned" in salvor("resume", "r").stdout


def test_a_fork_is_refused_until_its_writes_are_acknowledged(salvor, ticket):
    fork = ("fork", "ticket", "--from-node", "refunds")
    plan = salvor.json(*fork, "--dry-run")
    assert [write["tool"] for write in plan["writes"]] == ["refund_item"] * 3
    refused = salvor(*fork, "--acknowledge-writes", plan["writes"][0]["seq"], code=1)
    assert len(salvor.json("list")) == 1 and len(salvor.lines("ledger.jsonl")) == 3
    replacing, _ = printed_commands(refused.stdout)
    forked = salvor.paste(replacing)
    assert f"(forked from {run_uuid('ticket')} at node `refunds`)" in forked.stdout
    assert len(salvor.lines("ledger.jsonl")) == 6


def test_a_flow_is_forked_at_a_call(salvor):
    salvor("run", "--flow", "pay_twice", "--run-id", "r", *DESK)
    salvor("fork", "r", "--at", 3, "--acknowledge-writes", "all", *DESK)
    assert salvor.lines("paid") == ["1", "2", "2"]


def test_a_fixture_runs_and_resumes_with_no_key(salvor):
    def turn(messages, reason, block):
        usage = {"input_tokens": 1, "output_tokens": 1}
        response = {"content": [block], "stop_reason": reason, "usage": usage}
        message = {"id": "m", "model": "scripted", "role": "assistant", **response}
        return {"messages": messages, "response": message}

    use = {"type": "tool_use", "id": "t1", "name": "pay", "input": {"cents": 9}}
    turns = [turn(1, "tool_use", use), turn(3, "end_turn", {"type": "text", "text": "Done."})]
    salvor.write("fx/agent.toml", 'model = "claude-sonnet-5-6"\ntools = ["pay"]')
    salvor.write("fx/input.json", '"Pay."')
    salvor.write("fx/model.json", {"turns": turns})
    parked = salvor("run", "--fixture", "fx", "--max-steps", 1, *DESK)
    assert salvor.paste(*printed_commands(parked.stdout)).stdout == '"Done."\n'
    assert salvor.lines("paid") == ["9"]


def test_an_agent_file_runs_and_its_printed_command_names_it(salvor):
    usage = {"input_tokens": 1, "output_tokens": 1}
    reply = {
        "content": [{"type": "text", "text": "Hi."}],
        "stop_reason": "end_turn",
        "usage": usage,
    }
    salvor.env["ANTHROPIC_API_KEY"] = "scripted"
    with serve(load_script(salvor.folder / salvor.write("script.json", [reply]))) as url:
        salvor.write("a.toml", f'model = "claude-sonnet-5-6"\n[llm]\nbase_url = "{url}"')
        parked = salvor("run", "--agent", "a.toml", "--input", '"Hi"', "--max-steps", 0)
        [command] = printed_commands(parked.stdout)
        assert shlex.split(command)[-2:] == ["--agent", "a.toml"]
        assert salvor.paste(command).stdout == '"Hi."\n'


@pytest.mark.parametrize("factory", ["unopened", "opened", "managed", "managed_unopened"])
def test_every_form_of_app_gives_its_own_runtime(salvor, factory):
    parked = salvor("--app", f"desk:{factory}", "run", "--flow", "with_deps")
    assert salvor.paste(*printed_commands(parked.stdout)).stdout == '"the pool"\n'
    assert not (salvor.folder / "salvor.db").exists()
    assert len(salvor.lines("closed")) == (2 if factory == "managed" else 0)


def test_settings_come_from_salvor_toml_or_the_named_file(salvor):
    (salvor.folder / "salvor.toml").write_bytes(b'\xef\xbb\xbf[refund_tools]\r\nledger = "a"\r\n')
    salvor.write("other.toml", '[refund_tools]\nledger = "b"')
    start = ("graph", "run", "refund.graph.json", "--input", "@broken-items.json")
    salvor(*start)
    salvor.paste(*printed_commands(salvor("graph", "--config", "other.toml", *start[1:]).stdout))
    assert (len(salvor.lines("a")), len(salvor.lines("b"))) == (3, 4)


def park_long_ago(salvor, nodes):
    async def start():
        then = datetime(2020, 1, 1, tzinfo=UTC)
        async with Runtime.open(salvor.folder / "salvor.db", clock=lambda: then) as runtime:
            graph = Graph.parse({"schema_version": 1, "nodes": nodes, "edges": []})
            return await runtime.start(graph, run_id="r")

    return asyncio.run(start())


def test_resume_records_a_deadline_that_has_passed(salvor):
    gate = {"kind": "gate", "payload": {"id": "ok", "approval_schema": {}, "timeout_seconds": 60}}
    park_long_ago(salvor, [gate])
    resumed = salvor("resume", "r")
    assert "WaitExpired" in resumed.stderr and "RunCompleted" in resumed.stderr


def test_resume_wakes_a_timer_that_is_due(salvor):
    nodes = [{"kind": "delay", "payload": {"id": "pause", "seconds": 60}}]
    park_long_ago(salvor, nodes)
    assert salvor("resume", "r").stdout == "null\n"


def test_the_refusal_that_a_gate_prints_is_accepted(salvor, ticket):
    [refusal] = shlex.split(ticket.stdout.partition("refuse with ")[2].partition(":\n")[0])
    run = salvor.json("resume", "ticket", "--input", refusal)
    assert run["status"]["output"] == {"approved": False}


def test_a_refused_resume_says_what_to_give(salvor, ticket):
    assert '"required":["approved"]' in salvor("resume", "ticket", code=1).stderr
    assert "`salvor list`" in salvor("resume", "tciket", code=1).stderr


def test_a_sweep_warns_of_a_ledger_that_nothing_writes_to(salvor):
    sweep = ("sweep", "--graph", "refund.graph.json", "--input", "@broken-items.json")
    assert "added nothing" in salvor(*sweep, "--sample", "1", "--ledger", "ledgr.jsonl").stderr
    assert "added nothing" not in salvor(*sweep, "--sample", "1", "--ledger", "ledger.jsonl").stderr
