"""Paths into JSON values, and the tokens that paths and expressions are made of."""

import enum
import json
import re
from functools import lru_cache
from typing import Final, NamedTuple

from ..values import InvalidValue, Json, brief_json

MAX_SOURCE_LENGTH = 512
KEYWORDS: Final = {"true": True, "false": False, "null": None}


class _Absent(enum.Enum):
    """The type of `MISSING`: no value at all, which is not the same as JSON's null."""

    MISSING = enum.auto()


MISSING: Final = _Absent.MISSING
"""What a path that leads nowhere reads. It is not `null`."""

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_LOOSE_NAME = r"[^\W\d][\w-]*"  # A reference has no operators for `fetch-order` to clash with.
_TOKEN = (
    r"\s*(?:(?P<name>%s)|(?P<number>-?[0-9]+(?:\.[0-9]+)?)"
    r'|(?P<string>"(?:[^"\\]|\\["\\/ntr])*")'
    r"|(?P<symbol>@input\b|[=!<>]=|&&|\|\||[!<>().$?\[\]])|(?P<end>\Z)|(?P<stray>.))"
)
# Compiled on import, since that takes longer than a short resume's whole replay.
_TOKENS, _LOOSE_TOKENS = (re.compile(_TOKEN % name) for name in (_NAME, _LOOSE_NAME))


class ExpressionError(InvalidValue):
    """An expression or a reference does not parse."""


class Path(NamedTuple):
    """A parsed path into a JSON value, such as `lookup.items[0]`."""

    segments: tuple[str | int, ...]
    rooted: bool = False  # It starts with `$`.
    quoted: bool = False  # It starts with `["..."]`, which is never taken for a keyword.
    optional: bool = False  # It ends with `?`.
    called: bool = False  # A node's id is followed by `@input`, for its input and not its output.

    @property
    def may_name_node(self) -> bool:
        """Whether, in an expression, it looks like a reference to a part of a node's output."""
        return len(self.segments) > 1 and not self.rooted

    def read(self, value: Json, start: int = 0) -> Json:
        """What the segments from `start` on lead to, or `MISSING`."""
        for segment in self.segments[start:]:
            if isinstance(segment, str):
                value = value.get(segment, MISSING) if isinstance(value, dict) else MISSING
            elif isinstance(value, list) and segment < len(value):
                value = value[segment]
            else:
                return MISSING
        return value

    def __str__(self) -> str:
        text = "$" if self.rooted else ""
        after_index = False
        for place, segment in enumerate(self.segments):
            if isinstance(segment, int):
                text += f" .{segment}" if after_index else f".{segment}"  # `0.1` is one number.
            elif (
                re.fullmatch(_NAME, segment)
                and segment not in KEYWORDS
                and (text or not self.quoted)
            ):
                text += f".{segment}" if text else segment
            else:
                text += '["' + re.sub(r'["\\]', r"\\\g<0>", segment) + '"]'
            after_index = isinstance(segment, int)
            text += "@input" if self.called and not place else ""
        return text + ("?" if self.optional else "")


class Tokens:
    """Source text, read one token at a time. `kind` and `text` describe the next one."""

    def __init__(self, source: str, loose_names: bool = False) -> None:
        if len(source) > MAX_SOURCE_LENGTH:
            raise ExpressionError(
                f"it has {len(source):,} characters; the limit is {MAX_SOURCE_LENGTH}"
            )
        self._matches = (_LOOSE_TOKENS if loose_names else _TOKENS).finditer(source)
        self.kind = self.text = ""
        self.take()

    def take(self) -> str:
        taken, match = self.text, next(self._matches)
        self.kind = str(match.lastgroup)
        self.text, self._column = match[self.kind], match.start(self.kind) + 1
        return taken

    def accept(self, symbol: str) -> bool:
        return self.text == symbol and bool(self.take())

    def expected(self, what: str) -> ExpressionError:
        found = "the end" if self.kind == "end" else brief_json(self.text)
        if self.text == '"':
            found = "a string that is not closed or has an unknown escape"
        return ExpressionError(f"expected {what} at character {self._column}, found {found}")

    def literal(self) -> Json:
        if re.match(r"-?0[0-9]", self.text):
            raise self.expected("a number with no leading zero")
        return json.loads(self.take(), strict=False)

    def at_name(self) -> bool:
        return self.kind == "name" and self.text not in KEYWORDS

    def path(self, what: str = "a path", of_nodes: bool = False) -> Path:
        quoted, segments = self.text == "[", list[str | int]()
        rooted = self.accept("$")
        if not rooted and not quoted:
            if not self.at_name():
                raise self.expected(what)
            segments.append(self.take())
        elif quoted:
            self.take()
            segments.append(self._bracketed())
        called = of_nodes and not rooted and self.accept("@input")
        while self.text in (".", "["):
            segments.append(self._dotted() if self.take() == "." else self._bracketed())
        return Path(tuple(segments), rooted, quoted, self.accept("?"), called)

    def _dotted(self) -> str | int:
        if self.at_name():
            return self.take()
        if self.kind != "string" and not (self.kind == "number" and self.text.isdigit()):
            raise self.expected("a key or an index")
        segment: str | int = self.literal()
        return segment

    def _bracketed(self) -> str:
        if self.kind != "string":
            raise self.expected("a key in double quotes (an index is written `.0`)")
        key: str = self.literal()
        if not self.accept("]"):
            raise self.expected("`]`")
        return key


@lru_cache(maxsize=4096)
def parse_reference(source: str) -> Path:
    """One path and nothing else, or `ExpressionError`."""
    tokens = Tokens(source, loose_names=True)
    path = tokens.path(of_nodes=True)
    if tokens.kind != "end":
        raise tokens.expected("the end of the path")
    return path
