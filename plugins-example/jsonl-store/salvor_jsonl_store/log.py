"""The file: a header, a snapshot of the tables, then one line for each change since.

Every driver keeps the tables in memory, and reads only the lines that it has not yet seen.
Callers hold the folder's lock.
"""

import os
from pathlib import Path
from typing import BinaryIO, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from salvor_core.specs import Commit, StoreError, Tables

from .locks import is_locked

FORMAT = 2


class Header(BaseModel):
    store: Literal["salvor-jsonl"]
    format: int


class Line(BaseModel):
    """One field is set: a snapshot, or the arguments of the `Tables` method of that name."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", extra="forbid")

    snapshot: Tables | None = None
    append: tuple[list[Commit], str] | None = None
    acquire: tuple[str, str] | None = None
    release: tuple[str, int, str] | None = None
    post: tuple[str, bytes] | None = None
    put_documents: dict[str, bytes] | None = None
    delete: tuple[str, int, str] | None = None

    def encode(self) -> bytes:
        return self.model_dump_json(include=self.model_fields_set).encode() + b"\n"


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.tables = Tables()
        self._file: BinaryIO | None = None
        self._format, self._lines = FORMAT, 0
        self._deleted = (0, 0)  # Runs that are gone but still in the file, and their records' size.

    def open(self) -> None:
        """Make the file if there is none, and bring one of format 1 up to date."""
        if not self.path.exists():
            self._replace(Tables())
        self.catch_up()
        if self._format < FORMAT:
            old_drivers = list(self.path.parent.glob("*.driver"))
            if any(map(is_locked, old_drivers)):
                raise StoreError(
                    f"{self.path} has format 1 and is open in a process that runs an older"
                    " salvor-jsonl-store. Stop that process, and open the store again."
                )
            self._replace(self.tables)
            for file in (*old_drivers, self.path.with_name("lock")):
                file.unlink(missing_ok=True)

    def catch_up(self) -> None:
        if self._file and not os.path.samestat(os.fstat(self._file.fileno()), self.path.stat()):
            self.close()  # Another driver has rewritten it.
        file = self._file or self._open()
        for text in file:
            if not text.endswith(b"\n"):  # Its writer died part of the way, so nobody relied on it.
                file.truncate(file.seek(-len(text), os.SEEK_CUR))
                break
            self._lines += 1
            if not self._replay(text):
                raise self._damaged()

    def write(self, line: Line) -> None:
        """Record a change that has been made to the tables."""
        assert self._file is not None
        self._file.write(line.encode())
        self._file.flush()
        os.fsync(self._file.fileno())
        self._lines += 1

    def compact(self) -> None:
        """Rewrite the file once a quarter of its runs are deleted ones, or a quarter of its bytes.

        Rewriting it for every deletion would make pruning quadratic.
        """
        runs, size = self._deleted
        if runs * 3 >= len(self.tables.by_id) or size * 4 >= self.path.stat().st_size:
            self._replace(self.tables)

    def delete(self, run_id: str, epoch: int, driver: str) -> bool:
        size = sum(len(record) for _, record in self.tables.read(run_id))
        if deleted := self.tables.delete(run_id, epoch, driver):
            self._deleted = (self._deleted[0] + 1, self._deleted[1] + size)
        return deleted

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _open(self) -> BinaryIO:
        self._file = file = open(self.path, "r+b")  # noqa: SIM115
        try:
            header = Header.model_validate_json(file.readline(1000))
        except ValidationError:
            raise StoreError(f"{self.path} is not a Salvor store. Name another folder.") from None
        if not 1 <= header.format <= FORMAT:
            raise StoreError(
                f"{self.path} has format {header.format}, and this version reads format {FORMAT}."
                " Upgrade salvor-jsonl-store to open it."
            )
        self._format, self._lines, self._deleted = header.format, 2, (0, 0)
        if not self._replay(file.readline()):  # The snapshot is never torn: it arrives by renaming.
            raise self._damaged()
        return file

    def _replay(self, text: bytes) -> object:
        """True if the line's change can be made again, as it could when it was written."""
        try:
            line, tables = Line.model_validate_json(text), self.tables
        except ValidationError:
            return False
        if line.snapshot:
            self.tables = line.snapshot
        return (
            line.snapshot
            or (line.append and not any(tables.append(*line.append)))
            or (line.acquire and tables.acquire(*line.acquire, alive=lambda _: False))
            or (line.release and tables.release(*line.release))
            or (line.post and tables.post(*line.post))
            or (line.put_documents and tables.put_documents(line.put_documents))
            or (line.delete and self.delete(*line.delete))
        )

    def _damaged(self) -> StoreError:
        return StoreError(
            f"{self.path} is damaged at line {self._lines}. Restore it from a backup."
        )

    def _replace(self, tables: Tables) -> None:
        draft = self.path.with_suffix(".draft")
        with open(draft, "wb", opener=_private) as file:
            header = Header(store="salvor-jsonl", format=FORMAT)
            file.write(header.model_dump_json().encode() + b"\n" + Line(snapshot=tables).encode())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path)
        for folder in self.path.parents[:2]:  # The names of the file and its folder must last too.
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _private(path: str, flags: int) -> int:
    """An `opener` that makes files for their owner alone."""
    return os.open(path, flags, 0o600)
