"""The one suite that every store must pass. It needs pytest, and nothing else of yours."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from random import Random
from typing import Any, TypeAlias

import pytest

from ..specs import (
    ClaimChange,
    ClaimTaken,
    Commit,
    Fenced,
    Listing,
    MailWaiting,
    Refusal,
    RunExists,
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
class StoreContract:
    """Subclass this as `TestSomething`, and give it a `make_store` fixture."""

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

    # Records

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

    # Ownership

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

    # Races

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

    # Mail

    async def test_mail_queues_and_makes_its_run_due(self, store: Store, other: Store) -> None:
        await accept(store, creation(listing=Listing("suspended", None, True), release=True))
        messages = [b"%d" % (n % 11) for n in range(12, 0, -1)]
        for message in messages:
            assert await other.post("r", message) is True
        assert list(await store.mail("r")) == list(await store.mail("r")) == messages
        assert (await row(store))[5:7] == (12, Listing("suspended", 0, True))
        assert await ids(store, due_by=0) == await ids(store, with_mail=True) == ["r"]

    async def test_a_commit_consumes_all_the_mail_or_fails(self, store: Store) -> None:
        await accept(store, creation(), creation("another"))
        await refuse(store, step(mail=1), MailWaiting)
        for name in ("r", "r", "another"):
            await store.post(name, b"hello")
        for count in (0, 1, 3):
            await refuse(store, step(mail=count, release=True), MailWaiting)
        await accept(store, step(mail=2))
        assert (list(await store.mail("r")), (await row(store)).unread) == ([], 0)
        assert await ids(store, with_mail=True) == ["another"]
        await store.post("r", b"later")
        assert list(await store.mail("r")) == [b"later"]

    # Claims

    async def test_claims_change_in_order(self, store: Store, other: Store) -> None:
        changes = [take("a", b"1"), ClaimChange("a", b"2", True, b"1"), take("b", b"1")]
        await accept(store, creation(claims=[*changes, ClaimChange("b", None), take("c", b"1")]))
        assert [await other.claim(key) for key in "abcd"] == [b"2", None, b"1", None]
        changes = [ClaimChange("a", None, True, b"2"), ClaimChange("c", b"2"), take("b", b"3")]
        await accept(store, step(claims=[*changes, ClaimChange("d", None)]))
        assert [await other.claim(key) for key in "abcd"] == [None, b"3", b"2", None]

    async def test_a_failed_guard_undoes_its_whole_commit(self, store: Store) -> None:
        await accept(store, creation(claims=[take("held", b"1"), take("empty", b"")]))
        await store.post("r", b"hello")
        for key, expected in [("held", None), ("held", b"2"), ("empty", None), ("free", b"")]:
            claims = [take("first", b"1"), ClaimChange(key, b"new", True, expected)]
            commit = step(claims=claims, mail=1, listing=DONE, release=True)
            assert (await refuse(store, commit, ClaimTaken)).key == key
            await refuse(store, creation("new", claims=claims), ClaimTaken)

    async def test_refusals_come_in_the_stated_order(self, store: Store) -> None:
        claims = [take("k", b"v")]
        await accept(store, creation(claims=claims))
        await store.post("r", b"hello")
        await refuse(store, creation(claims=claims), RunExists)
        await refuse(store, step(epoch=2, claims=claims), Fenced)
        await refuse(store, step(claims=claims), MailWaiting)

    # Queries

    @pytest.mark.parametrize(
        ("conditions", "expected"),
        [
            ({}, "edcbaf"),
            ({"run_id": "c"}, "c"),
            ({"run_id": ""}, ""),
            ({"run_id": "c", "phases": ["active"]}, ""),
            ({"phases": []}, ""),
            ({"phases": ["completed", "active"]}, "edaf"),
            ({"labels": {"desk": "eu"}}, "ecb"),
            ({"labels": {"desk": "eu", "tier": "1"}}, "c"),
            ({"labels": {"tier": "eu"}}, ""),
            ({"waiting": True}, "cb"),
            ({"with_mail": True}, "ef"),
            ({"due_by": 0}, "df"),
            ({"due_by": 99}, "df"),
            ({"due_by": 100}, "dbf"),
            ({"due_by": 100, "with_mail": True}, "f"),
            ({"due_by": 100, "waiting": True, "labels": {"desk": "eu"}}, "b"),
            ({"phases": ["active"], "labels": {"tier": "1"}}, "d"),
        ],
        ids=str,
    )
    async def test_queries_filter_and_page(
        self, store: Store, other: Store, conditions: dict[str, Any], expected: str
    ) -> None:
        for name, listing, labels in [
            ("e", ACTIVE, {"desk": "eu"}),
            ("d", ACTIVE, {"desk": "us", "tier": "1"}),
            ("c", Listing("suspended", None, True), {"desk": "eu", "tier": "1"}),
            ("b", Listing("sleeping", 100, True), {"desk": "eu", "tier": "2"}),
            ("a", DONE, None),
            ("f", DONE, {}),
        ]:
            await accept(store, creation(name, listing=listing, labels=labels, release=name != "e"))
        await store.post("f", b"hello")
        await store.post("e", b"hello")
        for driver, newest_first in [(store, False), (other, True)]:
            query = RunQuery(**conditions, newest_first=newest_first)
            rows = list(await driver.runs(query))
            assert "".join(r.run_id for r in rows) == expected[:: -1 if newest_first else 1]
            assert rows == sorted(rows, key=lambda r: r.position, reverse=newest_first)
            assert not await driver.runs(replace(query, limit=0))
            for index, after in enumerate([None, *(r.position for r in rows)]):
                page = await driver.runs(replace(query, after=after, limit=2))
                assert list(page) == rows[index : index + 2]

    async def test_any_text_is_kept_and_matched_exactly(self, store: Store) -> None:
        for n, text in enumerate(AWKWARD):
            labels, claims = {text: "key", "value": text}, [take(text, text.encode())]
            await accept(store, creation(f"run {n}", labels=labels, claims=claims))
            await store.put_documents({text: text.encode()})
        for n, text in enumerate(AWKWARD):
            assert (await row(store, f"run {n}")).labels == {text: "key", "value": text}
            assert await ids(store, labels={text: "key"}) == [f"run {n}"]
            assert await ids(store, labels={"value": text}) == [f"run {n}"]
            assert await store.claim(text) == text.encode()
            expected = {key: key.encode() for key in AWKWARD if key.startswith(text)}
            assert await store.documents(text) == expected

    # Documents and deletion

    async def test_a_document_is_never_replaced(self, store: Store, other: Store) -> None:
        await store.put_documents({})
        await store.put_documents({"graph/1": b"first", "agent/1": b"agent"})
        again = {"graph/1": b"second", "graph/2": b"new"}
        await asyncio.gather(other.put_documents(again), store.put_documents(again))
        assert await store.documents("graph/") == {"graph/1": b"first", "graph/2": b"new"}
        assert await store.documents("raph") == {}

    async def test_deletion_leaves_claims_and_documents(self, store: Store, other: Store) -> None:
        await accept(store, creation("kept"))
        await accept(store, creation(labels={"a": "b"}, claims=[take("k", b"v")]))
        await store.put_documents({"d": b"text"})
        for name in ("r", "kept"):
            await store.post(name, b"hello")
        assert await store.delete("r", 1) is True
        assert await ids(other) == await ids(other, with_mail=True) == ["kept"]
        assert not any([await other.read("r"), await other.mail("r"), await other.acquire("r")])
        assert [len(await other.read("kept")), len(await other.mail("kept"))] == [1, 1]
        assert (await other.claim("k"), await other.documents("")) == (b"v", {"d": b"text"})
        await refuse(store, step(), Fenced)

    async def test_a_deleted_id_starts_afresh(self, store: Store, other: Store) -> None:
        await accept(store, creation(labels={"a": "b"}))
        await accept(store, step())
        await store.post("r", b"hello")
        before = await row(store)
        await store.delete("r", 1)
        await accept(other, creation(record=b"new"))
        assert (await row(other)).position > before.position
        assert (list(await other.read("r")), list(await other.mail("r"))) == ([(0, b"new")], [])
        assert await ids(other, labels={"a": "b"}) == []
        # The epoch is 1 again, but the run is not the first driver's.
        await refuse(store, step(), Fenced)
        await store.release("r", 1)
        assert await store.delete("r", 1) is False
        await accept(other, step())
