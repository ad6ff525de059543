"""The fixtures and steps that the contract's tests are written in."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any, TypeAlias

import pytest

from ...specs import (
    ClaimChange,
    Commit,
    Listing,
    Refusal,
    RunQuery,
    RunRow,
    Store,
)

Connect: TypeAlias = Callable[[], Awaitable[Store]]

ACTIVE = Listing("active", 0, False)
DONE = Listing("completed", None, False)
AWKWARD = [
    "",
    "a",
    "A",
    "a ",
    "a\0b",
    "a\0c",
    "a%",
    "a_",
    "ab",
    "a\\",
    "'\";--",
    "é\n",
    "\U0010ffff",
]


def creation(run_id: str = "r", **changes: Any) -> Commit:
    return replace(Commit(run_id, 0, 0, 1, b"record 0", b"summary 0", ACTIVE, {}), **changes)


def step(run_id: str = "r", seq: int = 1, epoch: int = 1, **changes: Any) -> Commit:
    commit = Commit(run_id, epoch, seq, seq + 1, b"record %d" % seq, b"summary %d" % seq)
    return replace(commit, **changes)


def take(key: str, value: bytes) -> ClaimChange:
    return ClaimChange(key, value, guarded=True)


async def accept(store: Store, *commits: Commit) -> None:
    assert list(await store.append(commits)) == [None] * len(commits)


async def refuse(store: Store, commit: Commit, kind: type[Refusal]) -> Any:
    """The commit is turned away for this reason, and changes nothing."""
    before = await everything(store, commit)
    (refusal,) = await store.append([commit])
    assert isinstance(refusal, kind), f"expected {kind.__name__}, got {refusal!r}"
    assert await everything(store, commit) == before, "a refused commit changed the store"
    return refusal


async def everything(store: Store, commit: Commit) -> list[Any]:
    return [
        list(await store.runs(RunQuery())),
        list(await store.read(commit.run_id)),
        list(await store.mail(commit.run_id)),
        [await store.claim(change.key) for change in commit.claims],
    ]


async def row(store: Store, run_id: str = "r") -> RunRow:
    (found,) = await store.runs(RunQuery(run_id=run_id))
    return found


async def ids(store: Store, **conditions: Any) -> list[str]:
    return [found.run_id for found in await store.runs(RunQuery(**conditions))]


async def race(stores: Sequence[Store], commits: Sequence[Commit], loss: type[Refusal]) -> int:
    """Append all at once. Returns the index of the only commit that was accepted."""
    appends = (store.append([commit]) for store, commit in zip(stores, commits, strict=True))
    results = [refusal for (refusal,) in await asyncio.gather(*appends)]
    assert results.count(None) == 1, f"expected one winner, got {results!r}"
    assert all(result is None or isinstance(result, loss) for result in results)
    return results.index(None)


@pytest.mark.anyio
class Fixtures:
    @pytest.fixture
    def make_store(self) -> Callable[[], Store]:
        """A function whose every call gives a new, unopened driver over this test's storage."""
        raise NotImplementedError("define a make_store fixture in your subclass of StoreContract")

    @pytest.fixture
    def anyio_backend(self) -> str:
        return "asyncio"

    @pytest.fixture
    async def connect(
        self, anyio_backend: str, make_store: Callable[[], Store]
    ) -> AsyncIterator[Connect]:
        async with AsyncExitStack() as opened:

            async def connect() -> Store:
                store = make_store()
                await store.open()
                opened.push_async_callback(store.close)
                return store

            yield connect

    @pytest.fixture
    async def store(self, connect: Connect) -> Store:
        return await connect()

    @pytest.fixture
    async def other(self, connect: Connect) -> Store:
        return await connect()
