"""Which claims go into an export, and what each does to the store that imports it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from ...journal import Claim, away_key, claim_key_of, deletion_key, is_stranded
from ...log import AnyEvent, Event, kinds
from ...specs import ClaimChange, Store
from ...values import hash_value
from ..forks import forks_key
from ..queries import info_of
from ..relatives import row_of
from .results import ImportConflict
from .verifying import SoundRun

_LOCAL_PREFIXES = ("away:", "import:", "schedule:", "unborn:")  # These mean nothing elsewhere.
_FORKS = forks_key("")


def holder_of(key: str, value: bytes) -> str:
    """The run that made a claim."""
    kind, _, subject = key.partition(":")
    if kind == "call":
        return Claim.read(value).run_id
    return value.decode() if kind in ("after", "chat") else subject


def _closed_calls(run: SoundRun) -> Iterator[tuple[Event[kinds.ToolCallRequested], AnyEvent]]:
    """The intent and the outcome of each call that had a declared key."""
    for outcome in run.events:
        if outcome.kind in ("ToolCallCompleted", "ToolCallNotPerformed", "WriteResolved"):
            intent = run.events[outcome.payload["seq"]]
            has_key = "claimed" in intent.payload or "deduplicated_from" in outcome.payload
            if has_key and intent.kind == "ToolCallRequested":
                yield intent, outcome


class Outgoing:
    """Decides what an export shows of each claim."""

    def __init__(self, others: bool, their_outputs: bool) -> None:
        self._others, self._their_outputs = others, their_outputs
        self._runs: set[str] = set()
        self._in_logs: dict[str, Claim] = {}  # With a hash in place of the output.

    def add(self, run: SoundRun) -> None:
        self._runs.add(run_id := run.row.run_id)
        for intent, outcome in () if self._their_outputs else _closed_calls(run):
            if "output" in outcome.payload:
                input_hash = hash_value(intent.payload["input"])
                output_hash = hash_value(outcome.payload.get("output"))
                claim = Claim(run_id, input_hash, "done", intent.seq, output_hash)
                self._in_logs[claim_key_of(intent)] = claim

    def shown(self, key: str, value: bytes) -> bytes | None:
        """The value to write for a claim, or None to leave the claim out."""
        if key.startswith(_LOCAL_PREFIXES):
            return None
        if key.startswith(_FORKS) and not self._others:
            forks = [fork for fork in value.split() if fork.decode() in self._runs]
            return b" ".join(forks) if forks and holder_of(key, value) in self._runs else None
        if self._their_outputs or holder_of(key, value) in self._runs:
            return value
        if not key.startswith("call:"):
            return value if self._others else None
        claim = Claim.read(value)
        # A fork or a deduplicated call has the result in its own log, so it can vouch for the key.
        own = self._in_logs.get(key) if claim.status == "done" else None
        if own and (own.input_hash, own.output) == (claim.input_hash, hash_value(claim.output)):
            return replace(own, output=claim.output).to_bytes()
        if claim.status == "done":  # Its output belongs to a run that stays behind.
            claim = replace(claim, status="performed", output=None)
        return claim.to_bytes() if self._others else None


class Incoming:
    """Merges a file's claims with the store's. No write is ever freed to happen again."""

    def __init__(
        self, store: Store, arriving: Collection[str], conflict: Callable[[str], ImportConflict]
    ) -> None:
        self._store, self._arriving, self._conflict = store, arriving, conflict
        self._outdated: dict[str, bytes] = {}

    async def expect(self, run: SoundRun) -> None:
        """Note the claims that are open here for a run which has settled them elsewhere."""
        calls = (event for event in run.events if event.kind == "ToolCallRequested")
        last = {claim_key_of(call): call for call in calls if "claimed" in call.payload}
        for intent, _ in _closed_calls(run):
            key = claim_key_of(intent)
            value = await self._store.claim(key) if last.get(key) is intent else None
            if value and (claim := Claim.read(value)).is_open and claim.run_id == run.row.run_id:
                self._outdated[key] = value

    async def releases(self) -> list[ClaimChange]:
        """Removes the outdated claims that nothing in the file has replaced."""
        return [
            ClaimChange(key, None, True, value)
            for key, value in self._outdated.items()
            if await self._store.claim(key) == value
        ]

    async def change_for(self, key: str, value: bytes) -> ClaimChange | None:
        here = await self._store.claim(key)
        if here == value or key.startswith(_LOCAL_PREFIXES):
            return None
        if key.startswith(_FORKS):
            value = b" ".join(dict.fromkeys((here or b"").split() + value.split()))
            take = value != here
        elif key.startswith("call:"):
            ours = None if here is None or here == self._outdated.get(key) else Claim.read(here)
            take = await self._replaces(Claim.read(value), ours)
        elif key.startswith("chat:"):  # Follow-ups lead on from the run that this store names.
            take = here is None or not await row_of(self._store, here.decode())
        else:
            take = await self._adds(key, holder_of(key, value), here)
        return ClaimChange(key, value, True, here) if take else None

    async def _replaces(self, theirs: Claim, ours: Claim | None) -> bool:
        """Whether the file's claim on an idempotency key should take the place of the store's."""
        known, arriving = await self._knows(theirs.run_id), theirs.run_id in self._arriving
        if ours is None:
            return theirs.is_made or not known
        same_run = ours.run_id == theirs.run_id
        if ours.is_made:
            if same_run or not (theirs.is_open and arriving):
                return ours.status == "performed" and theirs.status == "done"
        elif same_run:
            return not known or (theirs.is_made and await is_stranded(self._store, ours.run_id))
        elif ours.status == "unfinished":
            return theirs.is_made or (theirs.is_open and not known)
        elif known or theirs.status == "unfinished":
            return False
        elif await is_stranded(self._store, ours.run_id):
            return theirs.is_made or arriving
        raise self._conflict(
            f"runs {theirs.run_id} and {ours.run_id} both hold one idempotency key; resolve the"
            " write that is open"
        )

    async def _adds(self, key: str, holder: str, here: bytes | None) -> bool:
        """Whether to add the file's claim on a deleted id, or on a conversation's next turn."""
        if key == deletion_key(holder):
            return not (here or holder in self._arriving or await row_of(self._store, holder))
        if await self._knows(holder):
            return False
        if here is not None:
            both = f"runs {holder} and {holder_of(key, here)} both"
            raise self._conflict(f"{both} follow up run {key.partition(':')[2]}")
        return True

    async def _knows(self, run_id: str) -> bool:
        """Whether the run is or was this store's own. If so, the file has no newer news of it."""
        if run_id in self._arriving:
            return False
        if row := await row_of(self._store, run_id):
            return info_of(row).custody is None
        deleted = await self._store.claim(deletion_key(run_id))
        return bool(deleted) and not await self._store.claim(away_key(run_id))
