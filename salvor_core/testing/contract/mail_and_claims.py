"""What a commit checks and changes besides its own log."""

from ...specs import (
    ClaimChange,
    ClaimTaken,
    Fenced,
    Listing,
    MailWaiting,
    RunExists,
    Store,
)
from .steps import AWKWARD, DONE, Fixtures, accept, creation, ids, refuse, row, step, take


class MailAndClaims(Fixtures):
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

    async def test_claims_change_in_order(self, store: Store, other: Store) -> None:
        changes = [take("a", b"1"), ClaimChange("a", b"2", True, b"1"), take("b", b"1")]
        await accept(store, creation(claims=[*changes, ClaimChange("b", None), take("c", b"1")]))
        assert [await other.claim(key) for key in "abcd"] == [b"2", None, b"1", None]
        changes = [ClaimChange("a", None, True, b"2"), ClaimChange("c", b"2"), take("b", b"3")]
        await accept(store, step(claims=[*changes, ClaimChange("d", None)]))
        assert [await other.claim(key) for key in "abcd"] == [None, b"3", b"2", None]

    async def test_claims_are_listed_in_pages(self, store: Store, other: Store) -> None:
        claims = sorted((f"k{name}", name.encode()) for name in AWKWARD)
        changes = [take(*claim) for claim in reversed(claims)]
        await accept(store, creation(claims=[*changes, take("x", b""), ClaimChange("x", None)]))
        assert list(await other.claims("", 100)) == claims
        for index, (key, _) in enumerate(claims, 1):
            assert list(await other.claims(key, 3)) == claims[index : index + 3]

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
