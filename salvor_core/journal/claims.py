"""Claims: keys in the store that a commit can take, so that a thing happens once across all runs.

A `call:` claim is for a call with a declared key. It is taken by the commit that holds the intent,
and changed by the one that holds the outcome. It keeps the outcome itself, so it outlives the run
that made it. One that came from another store without its run may be `performed`: the call was
made, and its output stayed behind.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from ..log import Event, decode_failure, decode_suspension, kinds, pack, unpack
from ..specs import ClaimChange
from ..values import Json, hash_value


@dataclass(frozen=True)
class Claim:
    """The value of a `call:` claim: which run took the key, and how far its call has got."""

    run_id: str
    input_hash: str
    status: Literal["executing", "in_doubt", "unfinished", "done", "performed"] = "executing"
    seq: int | None = None
    output: Json = None

    @classmethod
    def read(cls, value: bytes) -> "Claim":
        return cls(**unpack(value))

    def to_bytes(self) -> bytes:
        return pack(vars(self))

    @property
    def is_made(self) -> bool:
        return self.status in ("done", "performed")

    @property
    def is_open(self) -> bool:
        return self.status in ("executing", "in_doubt")


def claim_key(tool: str, key: str) -> str:
    return "call:" + hash_value([tool, key])


def away_key(run_id: str) -> str:
    """The claim that stops a fork or a follow-up which races with a move.

    Its value is the id of the move, in the store that the run left.
    """
    return f"away:{run_id}"


def follow_up_key(run_id: str) -> str:
    """The claim by which a run gets only one follow-up. Its value is the follow-up's id."""
    return f"after:{run_id}"


def conversation_key(name: str) -> str:
    """The claim that names a conversation's latest run, or one that follow-ups lead on from."""
    return "chat:" + hash_value(name)


def deletion_key(run_id: str) -> str:
    """The claim that a deleted run leaves behind, so that its id is never used again."""
    return f"gone:{run_id}"


def unborn_key(run_id: str) -> str:
    """The claim that stops a slow driver from making a child after its parent has ended."""
    return f"unborn:{run_id}"


def claim_key_of(intent: Event[kinds.ToolCallRequested]) -> str:
    return claim_key(intent.payload["tool"], intent.payload["idempotency_key"] or "")


def claim_after(
    intent: Event[kinds.ToolCallRequested], kind: str, outcome: Mapping[str, Json]
) -> ClaimChange:
    """What an event about this claimed intent does to its claim."""
    call, key = intent.payload, claim_key_of(intent)
    claim = Claim(intent.run_id, hash_value(call["input"]), "in_doubt", intent.seq)
    if kind == "ToolCallInDoubt":
        return ClaimChange(key, claim.to_bytes())
    question = decode_suspension(outcome.get("output"))
    if question is not None and question.state is not None:
        # The call goes on after its answer, unless another run has finished it by then.
        return ClaimChange(key, replace(claim, status="unfinished").to_bytes())
    failure = decode_failure(outcome.get("output"))
    if kind == "ToolCallCompleted" and (failure is None or failure.performed):
        return ClaimChange(key, replace(claim, status="done", output=outcome["output"]).to_bytes())
    if call["effect"] == "idempotent":
        # It may have half happened, so the key stays tied to this input; anyone may try again.
        return ClaimChange(key, replace(claim, status="unfinished").to_bytes())
    return ClaimChange(key, None)
