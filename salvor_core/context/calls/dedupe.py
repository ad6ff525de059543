"""What a call with a declared key does about the claim on that key.

While another run has the write in doubt, the call waits for that run to be resolved. If that cannot
happen in this store, the claim is *stranded*, and a person resolves the waiting run instead. Their
verdict is the answer that closes its wait.
"""

import asyncio
from dataclasses import replace

from ...journal import Claim, claim_key, is_stranded
from ...log import Event, Failure, encode_failure, kinds
from ...specs import ClaimChange, RunQuery, StoreError, Tool
from ...values import Json, hash_value
from ..scheduling.lane import Lane
from ..scheduling.place import rest
from ..waits import open_wait

_LOOK_AGAIN = 5.0


async def take_claim(
    lane: Lane, tool: Tool, key: str, input: Json
) -> ClaimChange | dict[str, Json]:
    """The change that takes the claim, or the outcome to record without running the tool."""
    lane.yield_turn()
    try:
        found = await _await_claim(lane, tool, key, input)
    except StoreError as error:  # It is not recorded, so a flow must not catch it.
        raise lane.halt(error) from None
    end_claim_wait(lane)
    return found


def end_claim_wait(lane: Lane) -> None:
    lane.take_delivery()  # A verdict that turned out not to be needed.
    if wait := lane.journal.state.wait_of(lane.name):
        lane.emit(kinds.Resumed, {"input": None, "wait": wait.seq})


async def skip_claim_wait(lane: Lane) -> bool:
    """Replay a wait for a claim. False if the log leaves it open, or ends with a verdict on it."""
    lane.take(kinds.Suspended, {"kind": "claim"})
    if not await lane.peek_recorded():
        return False
    closing = lane.take(kinds.Resumed, {})
    if closing.payload["input"] is None or await lane.peek_recorded():
        return True
    lane.take_delivery(put_back=closing)
    return False


async def _await_claim(
    lane: Lane, tool: Tool, key: str, input: Json
) -> ClaimChange | dict[str, Json]:
    journal, name = lane.journal, claim_key(tool.name, key)
    store, mine = journal.committer.store, Claim(journal.run_id, hash_value(input))
    pause = 0.005
    while True:
        if journal.urgent:
            await lane.commit()  # It may hold a change to this very claim.
        value = await store.claim(name)
        held = None if value is None else Claim.read(value)
        if held is not None and held.input_hash != mine.input_hash:
            message = (
                f"tool `{tool.name}` was not run: run {held.run_id} has used the idempotency key"
                f" `{key}` with other input"
            )
            return {"output": encode_failure(Failure("key_collision", message))}
        if held is not None and held.status == "done":
            origin = {"run_id": held.run_id, "seq": held.seq}
            return {"output": held.output, "deduplicated_from": origin}
        if held is not None and held.status == "performed":
            message = (
                f"tool `{tool.name}` was not run, because this call was already performed: run"
                f" {held.run_id} made it in another store, under the idempotency key `{key}`. It"
                " must not be made again, and its output is not in this store"
            )
            return {"output": encode_failure(Failure("key_collision", message, performed=True))}
        working = journal.is_claiming(name)
        if held is not None and held.status == "executing" and not working:
            working = any(row.driven for row in await store.runs(RunQuery(run_id=held.run_id)))
            if not working and await store.claim(name) != value:
                continue  # The holder finished in between.
        if working or journal.is_claiming(name):
            if held is not None and held.run_id == journal.run_id and lane.cursor.length > 1:
                lane.release_slot()  # The holder may be a lane that needs this slot to go on.
            await rest(journal.run_id, asyncio.sleep(pause))
            pause = min(pause * 2, 0.2)
            lane.check_not_halted()
        elif held is None or held.status == "unfinished" or tool.effect == "idempotent":
            return ClaimChange(name, mine.to_bytes(), guarded=True, expected=value)
        else:
            stranded = await is_stranded(store, held.run_id)
            if stranded and await store.claim(name) != value:
                continue  # The holder was resolved in between.
            verdict = lane.take_delivery()
            assert verdict is None or verdict.kind == "Resumed"
            if not (stranded and verdict and verdict.payload["input"]["run_id"] == held.run_id):
                await _wait_for(lane, held.run_id, key, stranded)
            elif "output" in verdict.payload["input"]:
                return _settle(lane, name, mine, verdict)
            else:
                return ClaimChange(name, mine.to_bytes(), guarded=True, expected=value)


async def _wait_for(lane: Lane, holder: str, key: str, stranded: bool) -> None:
    reason = f"run {holder} has a write in doubt under the same key `{key}`"
    value: dict[str, Json] = {"run_id": holder}
    if stranded:
        value["stranded"] = True
        reason += (
            ", and cannot settle it in this store. Move that run here, or resolve this one: with"
            " the output if the write happened, or as not performed if that run will never make it"
        )
    wait = lane.journal.state.wait_of(lane.name)
    if wait is None or wait.payload.get("value") != value:
        end_claim_wait(lane)
        await open_wait(lane, "claim", reason, True, value=value)
    await lane.park(_LOOK_AGAIN)


def _settle(lane: Lane, name: str, mine: Claim, verdict: Event[kinds.Resumed]) -> dict[str, Json]:
    """A person says that the write happened. Their output serves every later caller too."""
    journal, output = lane.journal, verdict.payload["input"]["output"]
    done = replace(mine, status="done", seq=journal.state.next_seq, output=output)
    journal.change_claim(verdict, ClaimChange(name, done.to_bytes()))
    return {"output": output, "settled_by": "resolve"}
