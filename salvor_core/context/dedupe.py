"""What a call with a declared key does about the claim on that key."""

import asyncio

from ..log import Failure, encode_failure
from ..specs import ClaimChange, RunQuery, StoreError, Tool
from ..values import Json, hash_value
from .claims import DONE, EXECUTING, UNFINISHED, Claim, claim_key
from .lane import Lane
from .waits import open_wait

_LOOK_AGAIN = 5.0


async def take_claim(
    lane: Lane, tool: Tool, key: str, input: Json
) -> ClaimChange | dict[str, Json]:
    """The change that takes the claim, or the outcome to record without running the tool."""
    lane.leave_line()
    try:
        found = await _await_claim(lane, tool, key, input)
    except StoreError as error:  # It is not recorded, so a flow must not catch it.
        raise lane.session.halt(error) from None
    end_claim_wait(lane)
    return found


def end_claim_wait(lane: Lane) -> None:
    if wait := lane.session.journal.state.wait_of(lane.name):
        lane.emit("Resumed", {"input": None, "wait": wait.seq})


async def skip_claim_wait(lane: Lane) -> bool:
    """Replay a wait for a claim. False if the log leaves it open."""
    lane.take("Suspended", {"kind": "claim"})
    return bool(await lane.replayed() and lane.take("Resumed", {}))


async def _await_claim(
    lane: Lane, tool: Tool, key: str, input: Json
) -> ClaimChange | dict[str, Json]:
    journal, name = lane.session.journal, claim_key(tool.name, key)
    store, mine = journal.writer.store, Claim(journal.run_id, hash_value(input))
    pause = 0.005
    while True:
        if journal.owes:
            await lane.commit()  # It may hold a change to this very claim.
        value = await store.claim(name)
        held = None if value is None else Claim.read(value)
        if held is not None and held.input_hash != mine.input_hash:
            message = (
                f"tool `{tool.name}` was not run: run {held.run_id} has used the idempotency key"
                f" `{key}` with other input"
            )
            return {"output": encode_failure(Failure("key_collision", message))}
        if held is not None and held.status == DONE:
            origin = {"run_id": held.run_id, "seq": held.seq}
            return {"output": held.output, "deduplicated_from": origin}
        working = journal.is_claiming(name)
        if held is not None and held.status == EXECUTING and not working:
            working = any(row.driven for row in await store.runs(RunQuery(run_id=held.run_id)))
            if not working and await store.claim(name) != value:
                continue  # The holder finished in between.
        if working or journal.is_claiming(name):
            if (
                held is not None
                and held.run_id == journal.run_id
                and lane.session.cursor.length > 1
            ):
                lane.vacate()  # The holder may be a lane that needs this slot to go on.
            await asyncio.sleep(pause)
            pause = min(pause * 2, 0.2)
            if lane.session.halted:
                raise lane.session.halt()
        elif held is None or held.status == UNFINISHED or tool.effect == "idempotent":
            return ClaimChange(name, mine.to_bytes(), guarded=True, expected=value)
        else:
            if journal.state.wait_of(lane.name) is None:
                reason = f"run {held.run_id} has a write in doubt under the same key `{key}`"
                await open_wait(lane, "claim", reason, True, value={"run_id": held.run_id})
            await lane.rest(_LOOK_AGAIN)
