"""Commands keep their stored form, apply once, and know when they have lost a race."""

import pytest

from salvor_core import kinds
from salvor_core.journal import (
    Abandon,
    Answer,
    Command,
    GroupCommitter,
    Journal,
    Resolve,
    Signal,
)
from salvor_core.testing import ManualClock
from salvor_plugins.memory import MemoryStore

STORED = [
    (Answer(3, None, at=5), b'{"verb":"answer","wait":3,"input":null,"at":5}'),
    (
        Signal("paid", [1], at=5, by="ann", id="m"),
        b'{"verb":"signal","name":"paid","payload":[1],"at":5,"by":"ann","id":"m"}',
    ),
    (Resolve(2, "resolve", at=5), b'{"verb":"resolve","seq":2,"settled_by":"resolve","at":5}'),
    (
        Resolve(2, "resolve", None, at=5),
        b'{"verb":"resolve","seq":2,"settled_by":"resolve","output":null,"at":5}',
    ),
    (Abandon("late", at=0), b'{"verb":"abandon","reason":"late","at":0}'),
]


@pytest.mark.parametrize(("command", "stored"), STORED)
def test_a_command_has_the_stored_form_of_the_mailbox(command, stored):
    assert (command.to_bytes(), Command.from_bytes(stored)) == (stored, command)


@pytest.fixture
async def journal():
    """A run with a question open at event 1, and a write at event 2."""
    journal = Journal(GroupCommitter(MemoryStore(), ManualClock()), "r")
    journal.record(kinds.FlowRunStarted, {"flow": "main", "input": None})
    journal.record(kinds.Suspended, {"reason": "Pay?", "input_schema": True}, "0.0")
    write = {"tool": "pay", "input": None, "effect": "write", "idempotency_key": "k"}
    journal.record(kinds.ToolCallRequested, write, "0.1")
    return journal


@pytest.mark.parametrize("command", [Answer(1, True), Resolve(2, "resolve", "paid"), Abandon()])
async def test_a_command_that_comes_twice_is_recorded_once(journal, command):
    journal.apply(command)
    journal.apply(command)
    assert (journal.state.next_seq, journal.urgent) == (4, True)


async def test_an_answer_that_no_lane_takes_makes_the_run_runnable(journal):
    journal.apply(Signal("unheard", None))
    assert not journal.release.runnable
    journal.apply(Answer(1, True))
    assert journal.release.runnable


async def test_an_ended_run_takes_only_a_verdict_on_its_write(journal):
    for command in (Abandon(), Answer(1, True), Signal("late", None), Resolve(2, "resolve", 1)):
        journal.apply(command)
    assert (journal.state.next_seq, journal.state.open_writes()) == (5, [])


async def test_a_verb_of_a_later_release_does_nothing(journal):
    journal.apply(Command.from_bytes(b'{"verb":"teleport","at":1}'))
    assert journal.state.next_seq == 3


@pytest.mark.parametrize(
    ("earlier", "later", "conflicts"),
    [
        (Answer(1, True), Answer(1, False), True),
        (Answer(1, True), Answer(4, True), False),
        (Abandon(), Answer(1, True), True),
        (Abandon(), Signal("paid", None), True),
        (Abandon(), Resolve(2, "resolve"), False),
        (Resolve(2, "resolve", 1), Resolve(2, "resolve"), True),
        (Signal("paid", 1), Signal("paid", 1), False),
    ],
)
def test_a_command_knows_which_earlier_ones_defeat_it(earlier, later, conflicts):
    assert later.conflicts_with(earlier) is conflicts
