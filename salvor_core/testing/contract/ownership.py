"""One driver for each run, also when several race."""

import asyncio

import pytest

from ...specs import (
    ClaimTaken,
    Fenced,
    RunExists,
    Store,
)
from .steps import (
    ACTIVE,
    DONE,
    Connect,
    Fixtures,
    accept,
    creation,
    everything,
    ids,
    race,
    refuse,
    row,
    step,
    take,
)


class Ownership(Fixtures):
    async def test_a_taken_id_is_refused(self, store: Store, other: Store) -> None:
        await accept(store, creation(), creation("released", release=True))
        for driver in (store, other):
            await refuse(driver, creation(record=b"again", labels={"a": "b"}), RunExists)
            await refuse(driver, creation("released"), RunExists)

    @pytest.mark.parametrize(("seq", "epoch"), [(0, 1), (2, 1), (1, 2)])
    async def test_a_wrong_seq_or_epoch_is_fenced(self, store: Store, seq: int, epoch: int) -> None:
        await accept(store, creation())
        changes = {"listing": DONE, "claims": [take("k", b"v")], "release": True}
        await refuse(store, step("r", seq, epoch, **changes), Fenced)

    async def test_a_live_driver_keeps_its_run(self, store: Store, other: Store) -> None:
        await accept(store, creation())
        assert await other.acquire("r") is None
        assert await store.acquire("r") is None
        await accept(store, step())

    @pytest.mark.parametrize("how", ["commit", "commit and listing", "release", "close"])
    async def test_a_run_given_up_passes_on(self, store: Store, other: Store, how: str) -> None:
        await accept(store, creation(labels={"a": "b"}))
        listing = ACTIVE if "listing" in how else None
        await accept(store, step(release="commit" in how, listing=listing))
        await store.post("r", b"hello")
        before = await row(store)
        if how == "release":
            await store.release("r", 1)
        elif how == "close":
            await store.close()
            assert await ids(other, due_by=0) == ["r"]
            await store.open()
        assert await row(other) == before._replace(driven=False, epoch=1)
        await refuse(store, step(seq=2, mail=1), Fenced)
        assert await other.acquire("r") == before._replace(driven=True, epoch=2)
        assert await row(store) == before._replace(driven=True, epoch=2)
        await refuse(store, step(seq=2, mail=1), Fenced)
        await accept(other, step(seq=2, epoch=2, mail=1))

    async def test_a_stale_epoch_changes_nothing(self, store: Store) -> None:
        await accept(store, creation(release=True))
        assert await store.delete("r", 1) is False
        assert await store.acquire("r") is not None
        await store.release("r", 1)
        assert await store.delete("r", 1) is False
        await refuse(store, step(), Fenced)
        await accept(store, step(epoch=2))

    async def test_closing_gives_up_no_other_drivers_run(self, store: Store, other: Store) -> None:
        await accept(store, creation(release=True), creation("mine"))
        assert await other.acquire("r") is not None
        await store.close()
        assert [(await row(other, name)).driven for name in ("r", "mine")] == [True, False]
        await accept(other, step(epoch=2))

    async def test_everything_survives_reopening(self, store: Store, connect: Connect) -> None:
        commit = creation(labels={"a": "b"}, claims=[take("k", b"v")], release=True)
        await accept(store, commit)
        await store.post("r", b"hello")
        await store.put_documents({"d": b"text"})
        before = await everything(store, commit)
        await store.close()
        await store.open()
        assert await everything(store, commit) == before
        await store.close()
        later = await connect()
        assert await everything(later, commit) == before
        assert await later.documents("") == {"d": b"text"}

    async def test_one_of_racing_creations_wins(self, store: Store, other: Store) -> None:
        commits = [creation(record=b"%d" % n) for n in range(8)]
        winner = await race([store, other] * 4, commits, RunExists)
        assert list(await store.read("r")) == [(0, b"%d" % winner)]

    async def test_one_of_racing_appends_wins(self, store: Store) -> None:
        await accept(store, creation())
        winner = await race([store] * 8, [step(record=b"%d" % n) for n in range(8)], Fenced)
        assert list(await store.read("r", 1)) == [(1, b"%d" % winner)]

    async def test_one_of_racing_acquisitions_wins(self, store: Store, other: Store) -> None:
        await accept(store, creation(release=True))
        rows = await asyncio.gather(*(driver.acquire("r") for driver in [store, other] * 4))
        assert [found.epoch for found in rows if found] == [2]

    async def test_one_of_racing_claims_wins(self, store: Store, other: Store) -> None:
        commits = [creation(f"run {n}", claims=[take("k", b"%d" % n)]) for n in range(8)]
        winner = await race([store, other] * 4, commits, ClaimTaken)
        assert (await ids(store), await store.claim("k")) == ([f"run {winner}"], b"%d" % winner)

    async def test_mail_that_races_a_release_is_kept(self, store: Store, other: Store) -> None:
        for name in "abcdefgh":
            await accept(store, creation(name))
            last = store.append([step(name, listing=DONE, release=True)])
            await asyncio.gather(other.post(name, b"1"), last, other.post(name, b"2"))
            assert sorted(await store.mail(name)) == [b"1", b"2"]
            assert (await row(store, name)).listing.due_at == 0
