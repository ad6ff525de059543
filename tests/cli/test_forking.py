"""`salvor fork` prints the choices that it needs, as commands."""

import pytest
from commands import printed_commands

FORK = ("fork", "ticket", "--from-node", "refunds", "--acknowledge-writes", "all")


def states(salvor):
    return [run["status"]["state"] for run in salvor.json("list")]


def test_an_open_run_is_replaced_or_kept_by_the_printed_commands(salvor, ticket):
    assert salvor.json(*FORK, "--dry-run")["needs_choice"]
    replacing, keeping = printed_commands(salvor(*FORK, code=1).stdout)
    assert "--replace" in replacing and states(salvor) == ["suspended"]
    salvor.paste(keeping)
    assert states(salvor) == ["suspended", "suspended"]
    [again] = printed_commands(salvor.paste(replacing, code=1).stdout)
    assert salvor.json("list")[1]["run"] in again and len(salvor.lines("ledger.jsonl")) == 6
    salvor.paste(again)
    assert states(salvor) == ["abandoned", "suspended", "suspended"]
    assert f"replaced by run {salvor.json('list')[2]['run']}" in salvor("history", "ticket").stdout


@pytest.mark.parametrize("more", [(), ("--alongside", "all")])
def test_the_same_fork_command_does_not_pay_again(salvor, ticket, more):
    def answer_last():
        salvor("resume", salvor.json("list")[-1]["run"], "--input", '{"approved": true}')

    answer_last()
    salvor(*FORK, *more)
    answer_last()
    paid = salvor.lines("ledger.jsonl")
    [knowingly] = printed_commands(salvor(*FORK, *more, code=1).stdout)
    assert salvor.json("list")[1]["run"] in knowingly and salvor.lines("ledger.jsonl") == paid
    salvor.paste(knowingly)
    assert len(states(salvor)) == 3


def test_a_moved_run_is_refused_with_no_id_for_its_fork(salvor, ticket):
    salvor("export", "runs.jsonl", "--move")
    refused = salvor(*FORK, "--replace", code=1)
    assert (refused.stdout, "was moved" in refused.stderr) == ("", True)
