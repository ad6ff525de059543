"""A group of commits as the arguments of `salvor.append`: one JSON array and one run of bytes."""

import json
from collections.abc import Sequence
from hashlib import sha256
from typing import Any
from zlib import crc32

from salvor_core.specs import (
    DEFAULT_QUEUE,
    QUEUE_LABEL,
    ClaimChange,
    ClaimTaken,
    Commit,
    Fenced,
    MailWaiting,
    Refusal,
    RunExists,
)
from salvor_core.toolkit import encode

_CLAIM_LOCKS = 64  # Claims share locks, so that a large group cannot fill the server's lock table.


class Group:
    def __init__(self, commits: Sequence[Commit]) -> None:
        self._commits = commits
        # Every driver takes its locks in the same order, so no two groups deadlock.
        self._order = sorted(range(len(commits)), key=lambda index: commits[index].run_id)
        self._locks: set[int] = set()
        self._parts: list[bytes] = []
        self._size = 0
        described = encode([self._describe(commits[index]) for index in self._order])
        self.arguments = (described.decode(), b"".join(self._parts), sorted(self._locks) or None)

    def refusals(self, verdicts: Sequence[int]) -> list[Refusal | None]:
        refusals: list[Refusal | None] = [None] * len(self._order)
        for index, verdict in zip(self._order, verdicts, strict=True):
            if verdict:
                refusals[index] = _refusal(self._commits[index], verdict)
        return refusals

    def _describe(self, commit: Commit) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "id": commit.run_id,
            "epoch": commit.epoch,
            "seq": commit.seq,
            "next": commit.next_seq,
            "summary": self._span(commit.summary),
        }
        if commit.record is not None:
            fields["record"] = self._span(commit.record)
        if listing := commit.listing:
            due_at = listing.due_at and clamp(listing.due_at)
            fields.update(phase=listing.phase, due=due_at, waiting=listing.waiting)
        if labels := commit.labels:
            fields["labels"] = "\n".join(label_key(*label) for label in labels.items())
            fields["queue"] = queue_key(labels.get(QUEUE_LABEL, DEFAULT_QUEUE))
        if commit.mail:
            fields["mail"] = commit.mail
        if commit.claims:
            fields["claims"] = self._describe_claims(commit.claims)
        if commit.release:
            fields["release"] = True
        return fields

    def _describe_claims(self, changes: Sequence[ClaimChange]) -> list[dict[str, Any]]:
        """A commit's claim changes. A guard on a claim that the same commit set is checked here."""
        described, changed = [], dict[str, bytes | None]()
        for key, value, guarded, expected in changes:
            fields: dict[str, Any] = {"key": self._span(key.encode()), "value": self._span(value)}
            if guarded and key not in changed:
                fields["expected"] = self._span(expected)
            elif guarded and changed[key] != expected:
                fields["contradicted"] = True
            changed[key] = value
            described.append(fields)
            self._locks.add(crc32(key.encode()) % _CLAIM_LOCKS)
        return described

    def _span(self, data: bytes | None) -> tuple[int, int] | None:
        if data is None:
            return None
        start, self._size = self._size + 1, self._size + len(data)
        self._parts.append(data)
        return start, len(data)


def label_key(name: str, value: str) -> str:
    return json.dumps([name, value], separators=(",", ":"))


def queue_key(queue: str) -> str | None:
    """A key for a queue that is short enough to go in a notification channel's name."""
    return None if queue == DEFAULT_QUEUE else sha256(queue.encode()).hexdigest()[:16]


def clamp(number: int) -> int:
    """The nearest `bigint`. A time in nanoseconds outgrows that type in the year 2262."""
    return max(1 - 2**63, min(number, 2**63 - 1))


def _refusal(commit: Commit, verdict: int) -> Refusal:
    if verdict == -1:
        return RunExists(f"run {commit.run_id} exists already")
    if verdict == -2:
        return Fenced(f"run {commit.run_id} is not held at epoch {commit.epoch}, seq {commit.seq}")
    if verdict == -3:
        return MailWaiting(f"run {commit.run_id} has mail")
    return ClaimTaken(commit.claims[verdict - 1].key)
