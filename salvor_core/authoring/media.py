"""Images and documents as content blocks, for an agent's input or a tool's result."""

import os
import re
from base64 import b64encode
from pathlib import Path

from ..values import MAX_VALUE_BYTES, InvalidValue, Json, brief

Source = str | os.PathLike[str] | bytes

# How each kind of file begins. Providers refuse bytes that are not of the type declared for them.
_IMAGES = {
    "image/gif": rb"GIF8[79]a",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/webp": rb"RIFF.{4}WEBP",
}
_PDF, _TEXT = "application/pdf", "text/plain"
_MAX_BYTES = MAX_VALUE_BYTES * 3 // 4  # What fits in one value as base64.


def image(source: Source, media_type: str | None = None) -> dict[str, Json]:
    """A GIF, JPEG, PNG or WebP picture from a path, from bytes, or from an http(s) URL.

    A file is read now and stored with the run. Its bytes give its type, whatever its name says.
    `media_type` is for bytes that show none. A URL is fetched by the provider, never by Salvor.
    """
    if _is_url(source):
        return {"type": "image", "source": {"type": "url", "url": source}}
    data, subject = _load("image", source)
    for found, beginning in _IMAGES.items():
        if re.match(beginning, data, re.DOTALL):
            return {"type": "image", "source": _base64(data, found)}
    if media_type in _IMAGES:
        return {"type": "image", "source": _base64(data, media_type)}
    claim = f" is said to be {brief(str(media_type), 40)}, but" if media_type else ""
    raise InvalidValue(f"{subject}{claim} is not a GIF, JPEG, PNG or WebP file; convert it to one")


def document(
    source: Source, media_type: str | None = None, *, title: str | None = None
) -> dict[str, Json]:
    """A PDF or UTF-8 text, given as for `image`."""
    if _is_url(source):
        found: Json = {"type": "url", "url": source}
    else:
        found = _pdf_or_text(*_load("document", source), media_type)
    block = {"type": "document", "source": found}
    return block if title is None else {**block, "title": title}


def _pdf_or_text(data: bytes, subject: str, media_type: str | None) -> Json:
    try:
        text = None if b"\0" in data else data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = None
    # Other bytes may come before a PDF's header, but a text that only mentions one is no PDF.
    is_pdf = b"%PDF-" in data[:1024] if text is None else text.lstrip().startswith("%PDF-")
    if is_pdf or media_type == _PDF:
        return _base64(data, _PDF)
    if text is None:
        raise InvalidValue(f"{subject} is not UTF-8 text or a PDF; save it as one of those")
    return {"type": "text", "media_type": _TEXT, "data": text}


def _is_url(source: Source) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def _base64(data: bytes, media_type: str) -> Json:
    return {"type": "base64", "media_type": media_type, "data": b64encode(data).decode()}


def _load(kind: str, source: Source) -> tuple[bytes, str]:
    """The bytes, and what to call them in an error."""
    if isinstance(source, bytes):
        data, subject = source, f"the {kind}"
    elif isinstance(source, str | os.PathLike):
        subject = f"the {kind} {brief(os.fspath(source), 200)}"
        data = _read(Path(source), subject)
    else:
        raise InvalidValue(f"{kind}() takes a path, bytes or a URL, not {type(source).__name__}")
    if not 0 < len(data) <= _MAX_BYTES:
        raise InvalidValue(f"{subject} must hold from 1 to {_MAX_BYTES:,} bytes")
    return data, subject


def _read(path: Path, subject: str) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InvalidValue(f"cannot read {subject}: {error.strerror}") from None
