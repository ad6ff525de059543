"""The scheduler's order and its end, with lanes that are only tickets."""

import asyncio

import pytest

from salvor_core import Divergence, Event
from salvor_core.context.scheduling.scheduler import Blocked, Scheduler
from salvor_core.journal import Stop
from salvor_core.testing import ManualClock


class Ticket:
    busy = False

    def __init__(self, scheduler, name):
        self.name = name
        scheduler.spawn(self)

    def interrupt(self, spare):
        pass


def scheduler_of(*events):
    return Scheduler("r", events, ManualClock(), None, None)


async def test_lanes_go_on_in_the_order_of_their_results():
    scheduler, went = scheduler_of(), []
    lanes = {name: Ticket(scheduler, name) for name in "abcp"}
    for name in "cabc":  # A second result sends its lane to the back.
        scheduler.result_ready(lanes[name])
    scheduler.result_ready(lanes["p"], first=True)

    async def go(lane):
        await scheduler.await_turn(lane)
        went.append(lane.name)

    await asyncio.gather(*(go(lanes[name]) for name in "cbap"))
    assert went == ["p", "a", "b", "c"]


async def test_a_lane_is_woken_only_for_the_reason_that_it_blocked():
    scheduler = scheduler_of()
    lane, _still_running = Ticket(scheduler, ""), Ticket(scheduler, "0.0")
    blocked = asyncio.create_task(scheduler.block(lane, Blocked.BUDGET))
    await asyncio.sleep(0)
    scheduler.wake(lane, Blocked.SLOT, Blocked.EXTERNAL)
    assert (scheduler.blocked(lane), scheduler.running) == (Blocked.BUDGET, 1)
    scheduler.wake(lane, Blocked.BUDGET)
    await blocked
    assert (scheduler.running, scheduler.halted) == (2, None)


@pytest.mark.parametrize("events_left", [False, True])
async def test_a_drive_whose_lanes_all_block_has_parked_or_diverged(events_left):
    head = Event("r", 0, 0, "FlowRunStarted", {"flow": "main", "input": None})
    scheduler = scheduler_of(*[head] * events_left)
    with pytest.raises(Stop):
        await scheduler.block(Ticket(scheduler, ""), Blocked.EXTERNAL)
    assert isinstance((await scheduler.finish()).error, Divergence if events_left else type(None))
