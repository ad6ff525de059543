"""Run data made safe and short enough to show to a person."""

import re

from .canonical import Json, ordered_json

# Controls, line separators and the marks that reorder text: all can disguise a line.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """Escape the characters that a terminal would obey, apart from those in `keep`."""
    if text.isprintable():
        return text
    return _UNPRINTABLE.sub(lambda m: m[0] if m[0] in keep else f"\\u{ord(m[0]):04x}", text)


def brief(text: str, limit: int = 80) -> str:
    """One printable line, cut at `limit` characters."""
    return printable(text[:limit]) + ("…" if len(text) > limit else "")


def brief_json(value: Json, limit: int = 80) -> str:
    return brief(ordered_json(value), limit)


def short_hash(digest: str) -> str:
    return brief(digest, len("sha256:") + 7)
