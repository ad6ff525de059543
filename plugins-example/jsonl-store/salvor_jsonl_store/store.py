"""The store. `Tables` applies the contract's rules, and each change it makes is written down."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from io import FileIO
from pathlib import Path
from typing import TypeVar
from uuid import uuid4

from salvor_core.specs import Commit, Refusal, RunQuery, RunRow, Store, StoreError, Tables

from .locks import is_locked, lock
from .log import Line, Log

T = TypeVar("T")


class JsonlStore(Store):
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).absolute()
        self._log = Log(self.folder / "log.jsonl")
        self._thread = ThreadPoolExecutor(1)  # Off the event loop, and in order.
        self._me = ""
        self._presence: FileIO | None = None  # Locked for as long as this driver is alive.

    async def exists(self) -> bool:
        return os.path.exists(self.folder)

    async def open(self) -> None:
        def join(_: Tables) -> None:
            for file in self.folder.glob("*.driver"):
                if not is_locked(file):
                    file.unlink(missing_ok=True)
            if self._presence is None:
                self._me = uuid4().hex
                self._presence = lock(self.folder / f"{self._me}.driver")

        await self._use(join, create=True)

    async def close(self) -> None:
        def leave() -> None:
            self._log.close()
            if self._presence is not None:
                (self.folder / f"{self._me}.driver").unlink(missing_ok=True)
                self._presence.close()
                self._presence, self._me = None, ""

        await asyncio.shield(asyncio.wrap_future(self._thread.submit(leave)))

    async def append(self, commits: Sequence[Commit]) -> Sequence[Refusal | None]:
        def append(tables: Tables) -> list[Refusal | None]:
            refusals = tables.append(commits, self._me)
            accepted = [c for c, refusal in zip(commits, refusals, strict=True) if refusal is None]
            if accepted:
                self._log.write(Line(append=(accepted, self._me)))
            return refusals

        return await self._use(append)

    async def read(self, run_id: str, from_seq: int = 0) -> Sequence[tuple[int, bytes]]:
        return await self._use(lambda tables: tables.read(run_id, from_seq))

    async def runs(self, query: RunQuery) -> Sequence[RunRow]:
        return await self._use(lambda tables: tables.runs(query, cache(self._alive)))

    async def acquire(self, run_id: str) -> RunRow | None:
        line = Line(acquire=(run_id, self._me))
        return await self._use(lambda tables: tables.acquire(run_id, self._me, self._alive), line)

    async def release(self, run_id: str, epoch: int) -> None:
        held = (run_id, epoch, self._me)
        await self._use(lambda tables: tables.release(*held), Line(release=held))

    async def post(self, run_id: str, message: bytes) -> bool:
        return await self._use(lambda t: t.post(run_id, message), Line(post=(run_id, message)))

    async def mail(self, run_id: str) -> Sequence[bytes]:
        return await self._use(lambda tables: tables.mail(run_id))

    async def claim(self, key: str) -> bytes | None:
        return await self._use(lambda tables: tables.claim(key))

    async def claims(self, after: str, limit: int) -> Sequence[tuple[str, bytes]]:
        return await self._use(lambda tables: tables.claims_after(after, limit))

    async def put_documents(self, documents: Mapping[str, bytes]) -> None:
        await self._use(lambda t: t.put_documents(documents), Line(put_documents=dict(documents)))

    async def documents(self, prefix: str) -> Mapping[str, bytes]:
        return await self._use(lambda tables: tables.documents(prefix))

    async def delete(self, run_id: str, epoch: int) -> bool:
        held = (run_id, epoch, self._me)
        deleted = await self._use(lambda _: self._log.delete(*held), Line(delete=held))
        if deleted:
            await self._use(lambda _: self._log.compact())
        return deleted

    def _alive(self, driver: str) -> bool:
        return is_locked(self.folder / f"{driver}.driver")

    async def _use(
        self, call: Callable[[Tables], T], line: Line | None = None, *, create: bool = False
    ) -> T:
        """Call on up-to-date tables, under the folder's lock. Write `line` if that succeeds."""

        def use() -> T:
            if create:
                self.folder.mkdir(mode=0o700, exist_ok=True)
            elif self._presence is None:
                raise StoreError(f"The store {self.folder} is not open. Await its open() first.")
            with lock(self.folder / "lock"):
                try:
                    self._log.catch_up()
                    result = call(self._log.tables)
                    if result and line:
                        self._log.write(line)
                    return result
                except BaseException:
                    with suppress(OSError):
                        self._log.close()  # The tables may be ahead of the file, so read it afresh.
                    raise

        try:
            return await asyncio.wrap_future(self._thread.submit(use))
        except OSError as error:
            raise StoreError(f"The store {self.folder} cannot be used: {error}") from error
