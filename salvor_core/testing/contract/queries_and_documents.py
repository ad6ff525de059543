"""Finding runs, keeping documents, and deleting."""

import asyncio
from dataclasses import replace
from typing import Any

import pytest

from ...specs import (
    Fenced,
    Listing,
    RunQuery,
    Store,
)
from .steps import (
    ACTIVE,
    AWKWARD,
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


class QueriesAndDocuments(Fixtures):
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
            ({"without_labels": [("tier", None)]}, "eaf"),
            ({"without_labels": [("tier", "1"), ("desk", "e")]}, "ebaf"),
            ({"without_labels": [("tier", "2")], "labels": {"desk": "eu"}}, "ec"),
            ({"without_labels": [("desk", None)], "due_by": 100}, "f"),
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
            others = [f"run {other}" for other in range(len(AWKWARD)) if other != n]
            assert await ids(store, without_labels=[(text, None)]) == others
            assert await ids(store, without_labels=[("value", text)]) == others
            assert await store.claim(text) == text.encode()
            expected = {key: key.encode() for key in AWKWARD if key.startswith(text)}
            assert await store.documents(text) == expected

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
