"""RFC 3339 timestamps, held as integer nanoseconds because `datetime` stops at microseconds."""

import re
from datetime import UTC, datetime, timedelta

SECOND = 10**9

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TIMESTAMP = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:\d\d)")


def to_datetime(at: int) -> datetime:
    return _EPOCH + timedelta(microseconds=at // 1000)


def from_datetime(moment: datetime) -> int:
    return (moment.astimezone(UTC) - _EPOCH) // timedelta(microseconds=1) * 1000


def format_time(at: int) -> str:
    fraction = f".{at % SECOND:09d}".rstrip(".0") if at % SECOND else ""
    return f"{to_datetime(at).isoformat()[:19]}{fraction}Z"


def parse_time(text: str) -> int:
    match = _TIMESTAMP.fullmatch(text)
    if match is None:
        raise ValueError(f"{text[:40]!r} is not an RFC 3339 timestamp")
    try:
        whole = from_datetime(datetime.fromisoformat(match[1] + match[3]))
    except OverflowError:
        raise ValueError(f"{text!r} is outside the years 1 to 9999") from None
    return whole + int((match[2] or "").ljust(9, "0"))
