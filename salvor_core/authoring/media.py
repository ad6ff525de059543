"""Images and documents as content blocks, for an agent's input or a tool's result."""

import os
from base64 import b64encode
from pathlib import Path

from ..values import MAX_VALUE_BYTES, InvalidValue, Json, brief

Source = str | os.PathLike[str] | bytes

_IMAGES = {
    ".gif": "image/gif",
    ".jpeg": "image/jpeg",
    ".jpg": "image/jpeg",
    ".png": "image/png",
    ".webp": "image/webp",
}
_DOCUMENTS = {".pdf": "application/pdf"} | dict.fromkeys((".csv", ".md", ".txt"), "text/plain")
_MAX_BYTES = MAX_VALUE_BYTES * 3 // 4  # What fits in one value as base64.


def image(source: Source, media_type: str | None = None) -> dict[str, Json]:
    """A picture from a path, from bytes with their `media_type`, or from an http(s) URL.

    A file is read now and stored with the run. A URL is fetched by the provider, never by Salvor.
    """
    return {"type": "image", "source": _source("image", source, media_type, _IMAGES)}


def document(
    source: Source, media_type: str | None = None, *, title: str | None = None
) -> dict[str, Json]:
    """A PDF or UTF-8 text, given as for `image`."""
    block = {"type": "document", "source": _source("document", source, media_type, _DOCUMENTS)}
    return block if title is None else {**block, "title": title}


def _source(kind: str, source: Source, media_type: str | None, types: dict[str, str]) -> Json:
    if isinstance(source, str) and source.lower().startswith(("http://", "https://")):
        return {"type": "url", "url": source}
    if isinstance(source, bytes):
        subject = f"the {kind}"
    elif isinstance(source, str | os.PathLike):
        subject = f"the {kind} {brief(os.fspath(source), 200)}"
        media_type = media_type or types.get(Path(source).suffix.lower())
    else:
        raise InvalidValue(f"{kind}() takes a path, bytes or a URL, not {type(source).__name__}")
    if media_type not in types.values():
        known = ", ".join(dict.fromkeys(types.values()))
        raise InvalidValue(f"{subject} needs a media_type that models read, one of {known}")
    data = source if isinstance(source, bytes) else _read(Path(source), subject)
    if not 0 < len(data) <= _MAX_BYTES:
        raise InvalidValue(f"{subject} must hold from 1 to {_MAX_BYTES:,} bytes")
    if media_type != "text/plain":
        return {"type": "base64", "media_type": media_type, "data": b64encode(data).decode()}
    try:
        return {"type": "text", "media_type": media_type, "data": data.decode("utf-8-sig")}
    except UnicodeDecodeError:
        raise InvalidValue(f"{subject} is not UTF-8 text; save it as UTF-8") from None


def _read(path: Path, subject: str) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InvalidValue(f"cannot read {subject}: {error.strerror}") from None
