import json
import os
import signal

import pytest
from commands import printed_commands

from salvor_core.runtime import run_uuid

DESK = ("--plugin", "desk.py")
START = ("run", "--flow", "pay_twice", "--run-id", "r", *DESK)


@pytest.fixture
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


def paying(salvor, *arguments):
    """A process that is in the middle of its first payment, and stays there."""
    salvor.write("hold", "")
    process = salvor.launch(*arguments)
    salvor.await_file("paid", process)
    return process


def signal_and_await_stopping(process, number):
    process.send_signal(number)
    assert any("Stopping" in line for line in process.stderr)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_records_its_write_and_says_how_to_go_on(salvor, number):
    process = paying(salvor, *START)
    signal_and_await_stopping(process, number)
    (salvor.folder / "hold").unlink()
    message = process.stderr.read()
    assert process.wait() == 128 + number
    assert "recoverable" in message and "Traceback" not in message
    assert salvor.lines("paid") == ["1"]
    assert json.loads(salvor.paste(*printed_commands(message)).stdout) == ["paid 1", "paid 2"]
    assert salvor.lines("paid") == ["1", "2"]


def test_a_second_ctrl_c_does_not_wait(salvor):
    process = paying(salvor, *START)
    signal_and_await_stopping(process, signal.SIGINT)
    process.send_signal(signal.SIGINT)
    assert "Stopped at once" in process.stderr.read()
    assert salvor.json("replay", "r")["status"]["state"] == "needs_reconciliation"


@pytest.mark.parametrize(("choice", "paid"), [(0, ["1", "2"]), (1, ["1", "1", "2"])])
def test_a_killed_write_is_settled_by_either_printed_command(salvor, choice, paid):
    process = paying(salvor, *START)
    process.kill()
    assert process.communicate()[0] == f"run {run_uuid('r')}\n"
    (salvor.folder / "hold").unlink()
    report = salvor("resume", "r", *DESK, code=1).stdout
    assert '{"cents":1}' in report
    command = printed_commands(report)[choice]
    if "<json>" in command:
        salvor.paste(command, code=1)
    receipt = salvor.paste(command.replace("<json>", '"paid 1"')).stdout
    assert json.loads(salvor.paste(*printed_commands(receipt)).stdout) == ["paid 1", "paid 2"]
    assert salvor.lines("paid") == paid


def test_a_worker_finishes_its_call_on_sigterm_and_starts_no_other(salvor):
    salvor(*START, "--detach")
    process = paying(salvor, "worker", *DESK)
    signal_and_await_stopping(process, signal.SIGTERM)
    (salvor.folder / "hold").unlink()
    assert "ToolCallCompleted" in process.stderr.read()
    assert process.wait() == 0
    assert salvor.lines("paid") == ["1"]
    salvor("worker", "--once", *DESK)
    assert salvor.lines("paid") == ["1", "2"]


def test_follow_prints_another_process_s_events_until_the_run_ends(salvor):
    paying(salvor, *START)
    follower = salvor.launch("history", "r", "--follow", "--json")
    lines = [follower.stdout.readline() for _ in range(2)]
    (salvor.folder / "hold").unlink()
    lines += follower.stdout
    assert follower.wait() == 0
    assert list(map(json.loads, lines)) == salvor.json("history", "r")
    saved = salvor.write("saved.jsonl", "".join(lines))
    assert salvor.json("replay", saved)["status"]["output"] == ["paid 1", "paid 2"]


def test_a_closed_pipe_ends_a_report_quietly(salvor, ticket, closed_pipe):
    process = salvor.launch("history", "ticket", stdout=closed_pipe)
    assert (process.stderr.read(), process.wait()) == ("", 141)


def test_a_run_goes_on_when_nobody_reads_its_progress(salvor, closed_pipe):
    process = salvor.launch(*START, stderr=closed_pipe)
    assert "paid 2" in process.stdout.read()
    assert process.wait() == 0


def test_resuming_a_run_that_has_a_driver_says_why_it_waits(salvor):
    paying(salvor, *START)
    second = salvor.launch("resume", "r", *DESK)
    assert "Another process is driving" in second.stderr.readline()
    (salvor.folder / "hold").unlink()
    assert json.loads(second.stdout.read()) == ["paid 1", "paid 2"]
