"""The export file: JSON Lines, each an object whose `type` says what it holds.

A header comes first. Then come runs, documents and claims, with bytes in base64 exactly as they
were stored, since the hash chain covers those bytes. The last line has the SHA-256 of all the
others, without their line endings, so a file that was cut or edited anywhere is noticed.
"""

from __future__ import annotations

import os
import tempfile
from base64 import b64decode, b64encode
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

import orjson

from ...log import TamperEvident
from ...specs import Listing, RunRow
from ...values import Json, brief, brief_json, validate_labels
from ..runs import run_uuid
from .results import BadExport
from .verifying import Records

FORMAT, VERSION = "salvor-export", 1


@dataclass
class StoredRun:
    row: RunRow
    records: Records
    mail: Sequence[bytes]


class Entry(NamedTuple):
    kind: str  # document or claim
    key: str
    value: bytes


Item: TypeAlias = StoredRun | Entry


@contextmanager
def writing(path: Path) -> Iterator[Callable[[Item], None]]:
    """The file appears whole or not at all, and only its owner can read it."""
    digest = sha256()

    def put(fields: Json) -> None:
        digest.update(line := orjson.dumps(fields))
        file.write(line + b"\n")

    if os.path.lexists(path):
        raise BadExport(f"{path} exists already, and was left as it is. Name a new file.")
    try:
        handle, partial = tempfile.mkstemp(".partial", f".{path.name[:50]}.", path.parent)
        try:
            with open(handle, "wb") as file:
                put({"type": "header", "format": FORMAT, "version": VERSION})
                yield lambda item: put(_to_json(item))
                put({"type": "end", "sha256": digest.hexdigest()})
                file.flush()
                os.fsync(handle)
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
    except OSError as error:
        raise BadExport(f"{path} cannot be written: {error.strerror}.") from error


class Archive:
    """An export to be read, as often as is needed. Each reading checks all of it."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._line = 0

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
                fields = orjson.loads(line)
                item = None if fields["type"] == "end" else _from_json(fields)
            except (LookupError, TypeError, ValueError):
                cut = not raw.endswith(b"\n")
                raise self.refuse("it is cut short" if cut else "the line is damaged") from None
            if item is None:
                if fields.get("sha256") != digest.hexdigest():
                    raise self.refuse("the checksum does not match, so the file was changed")
                if any(map(bytes.strip, self._file)):
                    raise self.refuse("more follows its end; import each export by itself")
                return
            digest.update(line)
            yield item
        raise self.refuse("it is cut short")

    def refuse(self, why: str | TamperEvident) -> BadExport:
        if isinstance(why, TamperEvident):
            why = f"run {why.run_id} is damaged at event {why.seq}: {why.detail}"
        return BadExport(f"{self._path}, line {self._line}: {why}. Export it again.")

    def _header(self) -> bytes:
        line = self._file.readline(4096).removeprefix(BOM_UTF8).strip()
        try:
            header = orjson.loads(line)
            version = header["version"] if header["format"] == FORMAT else None
        except (LookupError, TypeError, ValueError):
            version = None
        if version is None:
            raise BadExport(f"{self._path} is not a file that `salvor export` wrote.")
        if version != VERSION:
            raise BadExport(
                f"{self._path} has export format {brief_json(version)}, and this version of Salvor"
                f" reads format {VERSION}. Upgrade salvor-core to import it."
            )
        return line


def _to_json(item: Item) -> Json:
    if isinstance(item, Entry):
        return {"type": item.kind, "key": item.key, "value": _text(item.value)}
    row = item.row
    return {
        "type": "run",
        "id": row.run_id,
        "events": row.next_seq,
        "labels": dict(row.labels),
        "phase": row.listing.phase,
        "due_at": None if row.listing.due_at is None else str(row.listing.due_at),
        "waiting": row.listing.waiting,
        "summary": _text(row.summary),
        "mail": list(map(_text, item.mail)),
        "records": [[seq, _text(record)] for seq, record in item.records],
    }


def _from_json(fields: Json) -> Item:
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
            return StoredRun(row, [(int(n), _bytes(body)) for n, body in fields["records"]], mail)
    raise ValueError(brief(str(fields["type"])))


def _text(data: bytes) -> str:
    return b64encode(data).decode()


def _bytes(text: str) -> bytes:
    return b64decode(text, validate=True)
