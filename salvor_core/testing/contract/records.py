"""Appending and reading."""

import asyncio
from contextlib import suppress
from random import Random

import pytest

from ...specs import (
    ClaimTaken,
    Fenced,
    Listing,
    MailWaiting,
    RunExists,
    RunQuery,
    Store,
)
from .steps import (
    DONE,
    Fixtures,
    accept,
    creation,
    ids,
    refuse,
    row,
    step,
    take,
)


class Records(Fixtures):
    async def test_an_unknown_run_has_nothing(self, store: Store) -> None:
        assert not any([await store.read("r"), await store.mail("r"), await ids(store)])
        assert await store.acquire("r") is None
        assert await store.post("r", b"hello") is False
        assert await store.delete("r", 1) is False
        await store.release("r", 1)
        await refuse(store, step(), Fenced)
        await accept(store)
        await accept(store, creation())

    async def test_a_new_run_is_owned_at_epoch_one(self, store: Store, other: Store) -> None:
        listing = Listing("sleeping", 2**62 + 1, True)
        await accept(store, creation(next_seq=3, listing=listing, labels={"desk": "eu"}))
        for driver in (store, other):
            found = await row(driver)
            expected = ("r", found.position, 1, 3, True, 0, listing, {"desk": "eu"}, b"summary 0")
            assert found == expected
            assert await driver.lingering("r") is False
            assert await driver.lingering_at("r", 0) is False

    async def test_records_are_read_in_order_from_any_position(self, store: Store) -> None:
        await accept(store, creation(next_seq=5), creation("another"))
        for seq in range(5, 300, 5):
            await accept(store, step(seq=seq, next_seq=seq + 5))
        records = [(seq, b"record %d" % seq) for seq in range(0, 300, 5)]
        assert list(await store.read("r")) == records
        for start in (1, 5, 6, 295, 296, 1000):
            assert list(await store.read("r", start)) == [r for r in records if r[0] >= start]

    async def test_a_commit_may_hold_no_record(self, store: Store) -> None:
        await accept(store, creation())
        await accept(store, step(next_seq=1, record=None, summary=b"new"))
        assert (await row(store)).summary == b"new"
        await accept(store, step())
        assert list(await store.read("r")) == [(0, b"record 0"), (1, b"record 1")]

    async def test_a_listing_stays_until_another_is_given(self, store: Store) -> None:
        listing = Listing("suspended", 7, True)
        await accept(store, creation(listing=listing, labels={"a": "b"}))
        await accept(store, step())
        assert (await row(store)).listing == listing
        await accept(store, step(seq=2, listing=DONE))
        assert (await row(store))[3:] == (3, True, 0, DONE, {"a": "b"}, b"summary 2")
        assert await ids(store, phases=["completed"]) == ["r"]
        assert await ids(store, phases=["suspended"]) == await ids(store, waiting=True) == []

    @pytest.mark.parametrize("size", [0, 1000, 20_000_000])
    async def test_bytes_come_back_exactly(self, store: Store, other: Store, size: int) -> None:
        record = Random(size).randbytes(size)
        data = record[:300_000]
        await accept(store, creation(record=record, summary=data, claims=[take("k", data)]))
        await store.post("r", data)
        await store.put_documents({"d": data})
        ((_, kept),) = await other.read("r")
        assert type(kept) is bytes
        assert hash(kept) == hash(record)  # A failed comparison of these would print for ever.
        (message,) = await other.mail("r")
        rest = [(await row(other)).summary, message, await other.claim("k")]
        assert {*rest, (await other.documents("d"))["d"]} == {data}

    async def test_one_refusal_does_not_affect_the_rest_of_a_group(self, store: Store) -> None:
        await accept(store, *map(creation, "abcde"))
        await store.post("c", b"hello")
        group = [creation("a"), step("b", epoch=2), step("c"), creation("f")]
        group += [step("d", claims=[take("k", b"d")]), step("e", claims=[take("k", b"e")])]
        results = [result and type(result) for result in await store.append(group)]
        assert results[:4] == [RunExists, Fenced, MailWaiting, None]
        assert results[4:] in ([None, ClaimTaken], [ClaimTaken, None])
        lengths = [len(await store.read(run_id)) for run_id in "abcfde"]
        assert lengths == [1, 1, 1, 1, *(1 if result else 2 for result in results[4:])]

    async def test_a_large_group_lands_whole(self, store: Store) -> None:
        names = [f"run {n}" for n in range(600)]
        await accept(store, *(creation(name, labels={"name": name}) for name in names))
        await accept(store, *(step(n, record=n.encode(), claims=[take(n, b"")]) for n in names))
        rows = await store.runs(RunQuery())
        assert sorted((r.run_id, r.labels["name"], r.next_seq) for r in rows) == sorted(
            (name, name, 2) for name in names
        )
        for name in names[::50]:
            assert list(await store.read(name, 1)) == [(1, name.encode())]

    async def test_append_now_is_append_or_does_nothing(self, store: Store, other: Store) -> None:
        await accept(store, creation())
        for seq in range(1, 20):
            stale = store.append_now([step(seq=seq - 1)])
            assert stale is None or isinstance(stale[0], Fenced)
            results = store.append_now([step(seq=seq)]) or await store.append([step(seq=seq)])
            assert list(results) == [None]
            assert list(await other.read("r", seq)) == [(seq, b"record %d" % seq)]

    async def test_a_cancelled_append_lands_whole_or_not_at_all(self, store: Store) -> None:
        for turns in range(6):
            name = f"run {turns}"
            commit = creation(name, claims=[take(name, b"mine")])
            task = asyncio.ensure_future(store.append([commit]))
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
            (refusal,) = await store.append([commit])
            assert refusal is None or isinstance(refusal, RunExists)
            assert (len(await store.read(name)), await store.claim(name)) == (1, b"mine")
