"""What images and documents cost, since providers do not charge for them by the byte."""

import base64
import re
import zlib
from contextlib import suppress
from typing import NamedTuple

from ..values import Json


class Tokens(NamedTuple):
    """A bound to reserve money by, and a guess to keep the window by."""

    most: int
    usual: int


_IMAGE = Tokens(6_000, 1_600)  # Providers scale images down to less than the first.
_PAGE = Tokens(10_000, 2_000)  # It is read as text and as an image.
_UNSEEN_DOCUMENT = Tokens(200_000, 2_000)

_PAGE_OBJECT = re.compile(rb"/Type\s*/Page(?![A-Za-z])")
_OBJECT_STREAM = re.compile(rb"/ObjStm\b.{0,500}?stream\r?\n", re.DOTALL)
_LEAST_PAGE_BYTES = 100
_MOST_INFLATED = 2**24


def tokens_of(block: Json) -> Tokens | None:
    """None for a block that is charged as text."""
    match block:
        case {"type": "image", "source": _}:
            return _IMAGE
        case {"type": "document", "source": {"type": "base64", "data": str(data)}}:
            if pages := _count_pages(data):
                return Tokens(pages * _PAGE.most, pages * _PAGE.usual)
            most = min(_UNSEEN_DOCUMENT.most, len(data) * _PAGE.most // _LEAST_PAGE_BYTES)
            return _UNSEEN_DOCUMENT._replace(most=max(most, len(data)))
        case {"type": "document", "source": {"type": "url" | "file"}}:
            return _UNSEEN_DOCUMENT
    return None


def _count_pages(data: str) -> int:
    """The page objects of a PDF, packed or not. 0 if they are unreadable, as if encrypted."""
    with suppress(ValueError, zlib.error):
        pdf, left = base64.b64decode(data), _MOST_INFLATED
        pages = len(_PAGE_OBJECT.findall(pdf))
        for stream in _OBJECT_STREAM.finditer(pdf):
            objects = zlib.decompressobj().decompress(memoryview(pdf)[stream.end() :], left)
            # Each stream also copies what follows it, so that counts towards the limit.
            if (left := left - len(objects) - len(pdf) // 256) <= 0:
                return 0
            pages += len(_PAGE_OBJECT.findall(objects))
        return pages
    return 0
