"""The export file: JSON Lines, each an object whose `type` says what it holds.

A header comes first. Then come runs, documents and claims, with bytes in base64 exactly as they
were stored, since the hash chain covers those bytes. The last line has the SHA-256 of all the
others, without their line endings, so a file that was cut or edited anywhere is noticed.

The file of a move may have a *receipt* after its end. The first import adds one, and that is how a
second store, or the source, can tell that the runs have arrived somewhere.
"""

from __future__ import annotations

import os
import tempfile
from base64 import b64decode
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

import msgspec

from ...journal import Records
from ...log import TamperEvident, present
from ...specs import Listing, RunRow
from ...values import Json, brief, brief_json, decode, validate_labels
from ..views import run_uuid
from .results import BadExport

FORMAT, VERSION = "salvor-export", 2
_READABLE = (1, VERSION)
_RECEIPT = b'{"type":"receipt",'
_TAIL = 8192  # Bytes at the end of a file in which receipts are looked for.


@dataclass
class StoredRun:
    """A run as the file holds it: its row, its records and its unread mail."""

    row: RunRow
    records: Records
    mail: Sequence[bytes]
    moved: bool = False  # Whether this file hands the run over.


class Entry(NamedTuple):
    """A document or a claim in the file."""

    kind: str  # document or claim
    key: str
    value: bytes


Item: TypeAlias = StoredRun | Entry


@contextmanager
def writing(path: Path, move: str | None) -> Iterator[Callable[[Item], None]]:
    """Yield a function that adds an item to a new export.

    The file appears whole or not at all, and only its owner can read it.
    """
    digest = sha256()

    def put(fields: Json) -> None:
        digest.update(line := msgspec.json.encode(fields))
        file.write(line + b"\n")

    if os.path.lexists(path):
        raise BadExport(f"{path} exists already, and was left as it is. Name a new file.")
    try:
        handle, partial = tempfile.mkstemp(".partial", f".{path.name[:50]}.", path.parent)
        try:
            with open(handle, "wb") as file:
                put({"type": "header", "format": FORMAT, "version": VERSION, **present(move=move)})
                yield lambda item: put(_fields_of(item))
                put({"type": "end", "sha256": digest.hexdigest()})
                file.flush()
                os.fsync(handle)
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
    except OSError as error:
        raise BadExport(f"{path} cannot be written: {error.strerror}.") from error


def receipt_in(path: Path, move: str) -> str | None:
    """What the first store to import this move wrote, if its file is there and says."""
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL))
        for line in file:
            with suppress(LookupError, ValueError):  # A crash may have cut one short.
                if line.startswith(_RECEIPT) and (fields := decode(line))["move"] == move:
                    return str(fields["store"])
    return None


def add_receipt(path: Path, move: str, store: str) -> None:
    """Note in a move's file that this store has imported it, if the file can be written to."""
    line = msgspec.json.encode({"type": "receipt", "move": move, "store": store})
    with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_APPEND), "ab") as file:
        file.write(b"\n" + line + b"\n")
        file.flush()
        os.fsync(file.fileno())


class Archive:
    """An export to be read, as often as is needed. Each reading checks all of it."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._file = path, file
        self._line = 0
        self.move: str | None = None  # The id of the move that wrote it, once it has been read.

    @classmethod
    @contextmanager
    def open(cls, path: Path) -> Iterator[Archive]:
        try:
            with path.open("rb") as file:
                yield cls(path, file)
        except OSError as error:
            raise BadExport(f"{path} cannot be read: {error.strerror or error}.") from error

    def __iter__(self) -> Iterator[Item]:
        self._file.seek(0)
        self._line = 1
        digest = sha256(self._header())
        for raw in self._file:
            self._line += 1
            if not (line := raw.strip()):
                continue
            try:
                fields = msgspec.json.decode(line)
                item = None if fields["type"] == "end" else _item_of(fields)
            except (LookupError, RecursionError, TypeError, ValueError):
                cut = not raw.endswith(b"\n")
                raise self.refuse("it is cut short" if cut else "the line is damaged") from None
            if item is None:
                if fields.get("sha256") != digest.hexdigest():
                    raise self.refuse("the checksum does not match, so the file was changed")
                starts = (more.strip()[: len(_RECEIPT)] for more in self._file)
                if not all(map(_RECEIPT.startswith, starts)):
                    raise self.refuse("more follows its end; import each export by itself")
                return
            digest.update(line)
            yield item
        raise self.refuse("it is cut short")

    def refuse(self, why: str | TamperEvident) -> BadExport:
        if isinstance(why, TamperEvident):
            why = f"run {why.run_id} is damaged at event {why.seq}: {why.detail}"
        return BadExport(f"{self.path}, line {self._line}: {why}. Export it again.")

    def _header(self) -> bytes:
        line = self._file.readline(4096).removeprefix(BOM_UTF8).strip()
        try:
            header = msgspec.json.decode(line)
            version = header["version"] if header["format"] == FORMAT else None
        except (LookupError, RecursionError, TypeError, ValueError):
            version = None
        if version is None:
            raise BadExport(f"{self.path} is not a file that `salvor export` wrote.")
        if version not in _READABLE:
            raise BadExport(
                f"{self.path} has export format {brief_json(version)}, and this version of Salvor"
                f" reads formats up to {VERSION}. Upgrade salvor-core to import it."
            )
        self.move = str(header["move"]) if "move" in header else None
        return line


def _fields_of(item: Item) -> Json:
    """An item's line, ready for msgspec, which writes bytes in base64."""
    if isinstance(item, Entry):
        return {"type": item.kind, "key": item.key, "value": item.value}
    row = item.row
    return {
        "type": "run",
        "id": row.run_id,
        "events": row.next_seq,
        "labels": dict(row.labels),
        "phase": row.listing.phase,
        "due_at": None if row.listing.due_at is None else str(row.listing.due_at),
        "waiting": row.listing.waiting,
        "summary": row.summary,
        "mail": item.mail,
        "moved": item.moved,
        "records": item.records,
    }


def _item_of(fields: Json) -> Item:
    match fields:
        case {"type": "document" | "claim" as kind, "key": str(key), "value": value}:
            return Entry(kind, key, _bytes(value))
        case {"type": "run", "id": str(run_id), "events": int(events), "phase": str(phase)} if (
            run_id == run_uuid(run_id)
        ):
            due_at = None if fields["due_at"] is None else int(fields["due_at"])
            listing = Listing(phase, due_at, bool(fields["waiting"]))
            mail, labels = list(map(_bytes, fields["mail"])), validate_labels(fields["labels"])
            summary = _bytes(fields["summary"])
            row = RunRow(run_id, 0, 1, events, False, len(mail), listing, labels, summary)
            records = [(int(n), _bytes(body)) for n, body in fields["records"]]
            return StoredRun(row, records, mail, fields.get("moved") is True)
    raise ValueError(brief(str(fields["type"])))


def _bytes(text: str) -> bytes:
    return b64decode(text, validate=True)
