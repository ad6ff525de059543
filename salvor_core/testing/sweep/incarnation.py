"""One incarnation of a run: it passes points, notes what it did, and dies at the chosen one.

Dying in this process has two steps. First everything freezes: no commit or call starts, and the
calls under way finish as requests on the wire would, though nobody hears from them. Only then is
the runtime unwound, against a store and tools that it can no longer reach.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias, TypeVar

from ...log import unpack_events
from ...runtime import Runtime
from ...specs import (
    ClaimTaken,
    Commit,
    Fenced,
    LiveCall,
    Refusal,
    RunQuery,
    RunRow,
    Store,
    StoreError,
)
from ...values import Json, brief, describe_exception
from .subject import SeededClock, Subject

T = TypeVar("T")
Note: TypeAlias = dict[str, Json]

_DRAIN_SECONDS = 5.0  # For calls under way at a crash, which may be waiting for one that is frozen.


class Crash(BaseException):
    """Unwinds what is left of an incarnation that has died."""


class Incarnation:
    """`die` may end the process. If it returns, the incarnation is frozen and then unwound."""

    def __init__(
        self,
        subject: Subject,
        crash_at: str | None,
        note: Callable[[Note], object],
        die: Callable[[], object] = lambda: None,
    ) -> None:
        self.subject, self.note = subject, note
        self.dead = False
        self._crash_at, self._die = crash_at, die
        self._counts: Counter[str] = Counter()
        self._under_way = 0
        self._unwinding = asyncio.Event()

    async def live(self, store: Store) -> None:
        main = asyncio.create_task(self._main(store))
        give_up_at = asyncio.get_running_loop().time() + self.subject.timeout
        try:
            await _until(lambda: main.done() or self.dead, give_up_at)
            if not (main.done() or self.dead):
                self.note({"error": f"it was still going after {self.subject.timeout:g} s"})
                self.dead = True
            else:
                drained_by = asyncio.get_running_loop().time() + _DRAIN_SECONDS
                await _until(lambda: not self._under_way, drained_by)
                self._unwinding.set()
                await asyncio.wait([main], timeout=0 if self._under_way else _DRAIN_SECONDS)
        finally:
            self.dead = True
            self._unwinding.set()
            main.cancel()
            await asyncio.wait([main])

    def number(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{kind} {self._counts[kind]}"

    def reach(self, point: str, detail: str) -> None:
        if not self.dead:
            self.dead = point == self._crash_at
            self.note({"point": point, "detail": detail, "crashed": self.dead})
            if self.dead:
                self._die()

    async def pass_on(self, work: Callable[[], Awaitable[T]]) -> T:
        """Do something to the outside, and hear how it went, only while alive."""
        if not self.dead:
            self._under_way += 1
            try:
                result = await work()
            except Exception:
                if not self.dead:
                    raise
            finally:
                self._under_way -= 1
            if not self.dead:
                return result
        await self._unwinding.wait()
        raise Crash

    async def _main(self, store: Store) -> None:
        subject, clock = self.subject, SeededClock(self.subject.seed)
        options = {"random": clock.random, "shutdown_grace": 0, **subject.runtime_options}
        options["interceptors"] = [self._intercept, *options.get("interceptors", ())]
        runtime = Runtime.open(_CrashingStore(store, self), **options, clock=clock)
        try:
            async with runtime:
                await subject.drive(runtime, clock)
        except (Exception, Crash) as error:
            if not self.dead:
                code = getattr(error, "code", None)
                self.note({"error": describe_exception(error), "code": str(code)})

    async def _intercept(self, call: LiveCall, proceed: Callable[..., Awaitable[T]]) -> T:
        name, detail = self.number("call"), f"{call.kind} `{brief(call.name)}`"

        async def make() -> T:
            self.note(
                {"started": call.seq, "run": call.run_id, "kind": call.kind, "detail": detail}
            )
            try:
                output = await proceed(stream=True)
            except Exception:
                self.reach(f"after {name}", detail)
                raise
            if call.kind == "write":
                self.note({"wrote": call.name, "key": call.idempotency_key})
            self.reach(f"after {name}", detail)
            return output

        self.reach(f"before {name}", detail)
        return await self.pass_on(make)


class _CrashingStore(Store):
    """A store as one incarnation has it. Its claims are kept apart from those of any other run."""

    def __init__(self, store: Store, incarnation: Incarnation) -> None:
        self._store, self._incarnation = store, incarnation
        self._prefix = f"sweep:{incarnation.subject.run_id}:"
        self._exists = False
        self._begun: str | None = None  # The commit that `append_now` has left to `append`.

    async def open(self) -> None:
        await self._store.open()

    async def close(self) -> None:
        await self._store.close()  # Ownership ends, and nothing else changes.

    def append_now(self, commits: Sequence[Commit]) -> Sequence[Refusal | None] | None:
        if self._is_idle(commits):
            return None
        self._before(commits)
        if (
            self._incarnation.dead
            or (results := self._store.append_now(self._own(commits))) is None
        ):
            return None
        results = self._after(commits, results)
        return None if self._incarnation.dead else results

    async def append(self, commits: Sequence[Commit]) -> Sequence[Refusal | None]:
        async def append() -> Sequence[Refusal | None]:
            return self._after(commits, await self._store.append(self._own(commits)))

        if self._is_idle(commits):
            return await self._use(lambda: self._store.append(commits))
        self._before(commits)
        try:
            return await self._incarnation.pass_on(append)
        except Crash:
            return [Fenced("the process has crashed")] * len(commits)

    async def read(self, run_id: str, from_seq: int = 0) -> Sequence[tuple[int, bytes]]:
        return await self._use(lambda: self._store.read(run_id, from_seq))

    async def runs(self, query: RunQuery) -> Sequence[RunRow]:
        rows = await self._use(lambda: self._store.runs(query))
        self._exists |= bool(rows) and query.run_id == self._incarnation.subject.run_id
        return rows

    async def acquire(self, run_id: str) -> RunRow | None:
        if row := await self._use(lambda: self._store.acquire(run_id)):
            self._incarnation.note({"found": row.next_seq, "run": run_id})
        return row

    async def release(self, run_id: str, epoch: int) -> None:
        await self._use(lambda: self._store.release(run_id, epoch))

    async def lingering(self, run_id: str) -> bool:
        return False  # Each earlier incarnation is known to be over.

    async def post(self, run_id: str, message: bytes) -> bool:
        if self._incarnation.dead:
            return False  # What a dead process had not stored is lost.
        name = self._incarnation.number("message")
        self._incarnation.reach(f"before {name}", "mail to a run")
        posted = await self._use(lambda: self._store.post(run_id, message))
        self._incarnation.reach(f"after {name}", "mail to a run")
        return posted

    async def mail(self, run_id: str) -> Sequence[bytes]:
        return await self._use(lambda: self._store.mail(run_id))

    async def claim(self, key: str) -> bytes | None:
        return await self._use(lambda: self._store.claim(self._prefix + key))

    async def claims(self, after: str, limit: int) -> Sequence[tuple[str, bytes]]:
        return await self._use(lambda: self._store.claims(after, limit))

    async def put_documents(self, documents: Mapping[str, bytes]) -> None:
        await self._use(lambda: self._store.put_documents(documents))

    async def documents(self, prefix: str) -> Mapping[str, bytes]:
        return await self._use(lambda: self._store.documents(prefix))

    async def delete(self, run_id: str, epoch: int) -> bool:
        return await self._use(lambda: self._store.delete(run_id, epoch))

    async def _use(self, work: Callable[[], Awaitable[T]]) -> T:
        try:
            return await self._incarnation.pass_on(work)
        except Crash:
            raise StoreError("the process has crashed") from None

    def _is_idle(self, commits: Sequence[Commit]) -> bool:
        """Starting a run that exists is refused, and so is no point at which to crash."""
        own = self._incarnation.subject.run_id
        return self._exists and all(c.epoch == 0 and c.run_id == own for c in commits)

    def _own(self, commits: Sequence[Commit]) -> list[Commit]:
        return [
            replace(commit, claims=[c._replace(key=self._prefix + c.key) for c in commit.claims])
            for commit in commits
        ]

    def _before(self, commits: Sequence[Commit]) -> None:
        if self._begun is None and not self._incarnation.dead:
            self._begun = self._incarnation.number("commit")
            if made := [commit.run_id for commit in commits if commit.epoch == 0]:
                self._incarnation.note({"made": made})
            if keys := [change.key for commit in self._own(commits) for change in commit.claims]:
                self._incarnation.note({"claims": keys})
            self._incarnation.reach(f"before {self._begun}", _describe(commits[0]))

    def _after(
        self, commits: Sequence[Commit], results: Sequence[Refusal | None]
    ) -> Sequence[Refusal | None]:
        name, self._begun = self._begun, None
        for commit, refusal in zip(commits, results, strict=True):
            if refusal is None and commit.record:
                chain = commit.record[:32].hex()
                place = {"committed": commit.seq, "next": commit.next_seq, "run": commit.run_id}
                self._incarnation.note(place | {"chain": chain})
        self._incarnation.reach(f"after {name}", _describe(commits[0]))
        return [
            ClaimTaken(r.key.removeprefix(self._prefix)) if isinstance(r, ClaimTaken) else r
            for r in results
        ]


def _describe(commit: Commit) -> str:
    if commit.record is None:
        return "releasing the run" if commit.release else "no events"
    rows = unpack_events(commit.record[32:])[1:]
    kind, _, payload, *_ = rows[-1]
    about = payload.get("tool") or payload.get("node")
    return f"to event {commit.next_seq - 1}, {kind}" + (f" `{brief(about)}`" if about else "")


async def _until(condition: Callable[[], bool], give_up_at: float) -> None:
    while not condition() and asyncio.get_running_loop().time() < give_up_at:
        await asyncio.sleep(0.001)
