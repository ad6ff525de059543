"""`continue_as_new`: a flow's code starts again in the same run, and its past is never replayed."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from ..log import kinds, present
from ..values import Json, clone
from .scheduling.lane import Lane

T = TypeVar("T")


class Restart(BaseException):
    """Unwinds the flow, so that its `finally` blocks belong to the generation that ends."""


def ask_to_restart(lane: Lane, state: object) -> Restart:
    generation = lane.generation
    own_meters = any(not meter.whole_run for meter in lane.scope.meters)
    if generation is None or lane.position is not generation or own_meters or lane.scope.batched:
        raise lane.misuse(
            "continue_as_new was called inside a branch, a `limit` block or a nested program."
            " Return to the run's own flow, and call it there"
        )
    lane.restart_with([state])
    return Restart()


async def run_generations(
    lane: Lane, input: Json, run: Callable[[Json], Awaitable[T]], accept: Callable[[object], Json]
) -> T:
    """Call `run` on the input, and then on each state that it continues with."""
    number, restart = 0, None
    if lane.cursor.restart:
        with lane:
            restart = lane.take(kinds.ContinuedAsNew, {})
    while True:
        if restart is not None:
            number, input = restart.payload["generation"], clone(restart.payload["input"])
        lane.begin_generation(restart)
        try:
            output = await run(input)
            if not lane.next_state:  # Or else the flow has swallowed its `Restart`.
                return output
        except Restart:
            pass
        compared = {"input": accept(lane.next_state[0]), "generation": number + 1}
        with lane:
            idle = lane.last is restart
            if await lane.peek_recorded():
                restart = lane.take(kinds.ContinuedAsNew, compared)
                continue
            carried = lane.scheduler.carried.to_json(lane.journal.state) or None
            runs = lane.services.child_runs
            accounts = (runs and runs.funds and runs.funds.left_to_children()) or None
            fields = present(groups=lane.groups_opened or None, carried=carried, accounts=accounts)
            restart = lane.emit(kinds.ContinuedAsNew, compared | fields)
            if idle:  # A flow that does nothing else must still give others a turn, and be stopped.
                await lane.commit_result()
