"""A `TextBuffer` for stores on one machine: a file for each call, in a folder that comes and goes.

Processes share the files through the system's cache. Most are removed before they reach the disk.
"""

import asyncio
import os
import stat
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, unquote

from .store import StoreError
from .text_buffer import TextBuffer, TextKey, TextPiece

T = TypeVar("T")

_FLAGS = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)


class TextFolder(TextBuffer):
    """Keeps text in `folder`, with the permissions and the owner of the store's file `like`."""

    def __init__(self, folder: Path, like: Path) -> None:
        self._folder, self._like = folder, like
        self._thread = ThreadPoolExecutor(1, "salvor-text")  # One, so no write passes a drop.

    async def write(self, pieces: Sequence[TextPiece]) -> None:
        def write() -> None:
            like = self._like.stat()
            self._make_folder(like)
            for key, position, data in pieces:
                flags = os.O_WRONLY | os.O_CREAT | (0 if position else os.O_TRUNC) | _FLAGS
                with open(os.open(self._file(key), flags, 0o600), "wb") as file:
                    if not position:
                        _set_access(self._file(key), like.st_mode & 0o666, like)
                    file.seek(position)
                    file.write(data)

        await self._on_thread(write)

    async def read(self, positions: Mapping[TextKey, int]) -> Mapping[TextKey, bytes]:
        def read() -> dict[TextKey, bytes]:
            found = {}
            for key in positions.keys() & self._keys():
                with (
                    suppress(FileNotFoundError),
                    open(os.open(self._file(key), os.O_RDONLY | _FLAGS), "rb") as file,
                ):
                    file.seek(positions[key])
                    if data := file.read():
                        found[key] = data
            return found

        return await self._on_thread(read)

    async def keys(self, run_ids: Collection[str] | None = None) -> Collection[TextKey]:
        keys = await self._on_thread(self._keys)
        return [key for key in keys if run_ids is None or key.run_id in run_ids]

    async def drop(self, keys: Collection[TextKey]) -> None:
        def drop() -> None:
            for key in self._keys().intersection(keys):
                self._file(key).unlink(missing_ok=True)
            with suppress(OSError):  # It still holds another reply.
                self._folder.rmdir()

        await self._on_thread(drop)

    async def aclose(self) -> None:
        self._thread.shutdown(wait=False)

    def _file(self, key: TextKey) -> Path:
        return self._folder / f"{quote(key.run_id, safe='')}.{key.seq}"

    def _keys(self) -> set[TextKey]:
        try:
            names = os.listdir(self._folder) if self._is_ours() else []
        except FileNotFoundError:
            return set()
        parts = (name.rpartition(".") for name in names)
        return {TextKey(unquote(run_id), int(seq)) for run_id, _, seq in parts if seq.isdecimal()}

    def _make_folder(self, like: os.stat_result) -> None:
        with suppress(FileExistsError):
            self._folder.mkdir(0o700)
            mode = like.st_mode & 0o666
            _set_access(self._folder, mode | (mode & 0o444) >> 2, like)  # Readers may search it.
        if not self._is_ours():
            raise OSError("it is not a folder of the store's owner")

    def _is_ours(self) -> bool:
        """Beside a store in a shared folder, anybody could have put something under this name."""
        found, like = self._folder.lstat(), self._like.stat()
        has_other_writers = bool(like.st_mode & 0o022)
        return stat.S_ISDIR(found.st_mode) and (found.st_uid == like.st_uid or has_other_writers)

    async def _on_thread(self, work: Callable[[], T]) -> T:
        def attempt() -> T:
            with suppress(FileNotFoundError):  # Another process removed the folder, being empty.
                return work()
            return work()

        try:
            return await asyncio.wrap_future(self._thread.submit(attempt))
        except OSError as error:
            raise StoreError(f"The folder {self._folder} cannot be used: {error}") from error


def _set_access(path: Path, mode: int, like: os.stat_result) -> None:
    if hasattr(os, "chown"):
        try:
            os.chown(path, like.st_uid if os.geteuid() == 0 else -1, like.st_gid)
        except PermissionError:
            mode &= ~0o070  # Or they would go to a group that the store does not have.
    path.chmod(mode)
