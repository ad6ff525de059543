"""The store. `Tables` applies the contract's rules, and each change it makes is written down."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar
from uuid import uuid4

from salvor_core.specs import (
    Commit,
    Refusal,
    RunQuery,
    RunRow,
    Store,
    StoreError,
    Tables,
    TextFolder,
)

from .locks import Folder
from .log import Line, Log

T = TypeVar("T")


class JsonlStore(Store):
    _hold: Folder | None

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).absolute()
        self._start_afresh()

    async def exists(self) -> bool:
        return os.path.exists(self.folder)

    async def open(self) -> None:
        def join() -> None:
            if self._hold is None:
                self.folder.mkdir(mode=0o700, exist_ok=True)
                self._me = uuid4().hex
                self._hold = Folder(self.folder, self._me)
            try:
                with self._hold.turn():
                    self._log.open()
            except BaseException:
                self._leave()
                raise

        if self._process != os.getpid():
            self._start_afresh()
        await self._on_thread(join)

    async def close(self) -> None:
        if self._process == os.getpid():  # A forked child leaves its parent's store alone.
            await asyncio.shield(asyncio.wrap_future(self._thread.submit(self._leave)))

    async def append(self, commits: Sequence[Commit]) -> Sequence[Refusal | None]:
        def append(tables: Tables) -> list[Refusal | None]:
            refusals = tables.append(commits, self._me)
            accepted = [c for c, refusal in zip(commits, refusals, strict=True) if refusal is None]
            if accepted:
                self._log.write(Line(append=(accepted, self._me)))
            return refusals

        return await self._use(append)

    def open_text(self) -> TextFolder:
        return TextFolder(self.folder / "text", like=self.folder / "log.jsonl")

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

    def _start_afresh(self) -> None:
        self._process = os.getpid()
        self._log = Log(self.folder / "log.jsonl")
        self._thread = ThreadPoolExecutor(1)  # Off the event loop, and in order.
        self._me = ""
        self._hold = None

    def _leave(self) -> None:
        self._log.close()
        if self._hold is not None:
            self._hold.close()
            self._hold, self._me = None, ""

    def _alive(self, driver: str) -> bool:
        assert self._hold is not None
        return self._hold.is_alive(driver)

    async def _use(self, call: Callable[[Tables], T], line: Line | None = None) -> T:
        """Call on up-to-date tables, under the folder's lock. Write `line` if that succeeds."""

        def use() -> T:
            if self._hold is None:
                raise StoreError(f"The store {self.folder} is not open. Await its open() first.")
            with self._hold.turn():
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

        return await self._on_thread(use)

    async def _on_thread(self, work: Callable[[], T]) -> T:
        if self._process != os.getpid():
            raise StoreError(
                f"The store {self.folder} belongs to the process that this one was forked from."
                " Open it again in this process."
            )
        try:
            return await asyncio.wrap_future(self._thread.submit(work))
        except OSError as error:
            raise StoreError(f"The store {self.folder} cannot be used: {error}") from error
