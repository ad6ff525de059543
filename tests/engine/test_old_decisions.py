"""What release 0.1.0 decided in a graph stands. What it left open follows today's rules."""

import shutil
from pathlib import Path

import pytest


@pytest.fixture
def tmp_path(tmp_path):
    shutil.copy(Path(__file__).with_name("format_1") / "runs.db", tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "name", ["text amount", "unclear answer", "worded no", "refused loop", "merge"]
)
async def test_a_recorded_decision_stands(world, name):
    run = await world.runtime.recover(name)
    assert run.waits[0].node == "last"
    run = await world.answer(run, {"approved": True})
    assert (run.state, len(world.paid)) == ("completed", 1)


async def test_a_loop_that_was_not_finished_does_not_pay_after_refusals(world):
    run = await world.answer(await world.runtime.recover("half a loop"), {"approved": False})
    assert (run.state, world.paid) == ("completed", [])


async def test_an_unclear_answer_that_was_not_acted_on_is_asked_for_again(world):
    run = await world.runtime.recover("not acted on")
    assert "The last answer was refused" in run.waits[0].reason and world.paid == []
    await world.answer(run, {"approved": True})
    assert len(world.paid) == 1
