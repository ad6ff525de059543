"""From a file to a table, with errors that fit on one line and name the place."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from salvor_core import InvalidValue, Json, SalvorError
from salvor_core.toolkit import brief, parse_json, parse_toml, printable

MAX_FILE_BYTES = 8 * 2**20


class AgentFileError(InvalidValue):
    """An agent definition cannot be read or built. The message says where it came from."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place` in front of any refusal that does not start with it already."""
    try:
        yield
    except SalvorError as error:
        message = str(error) if str(error).startswith(place) else f"{place}: {error}"
        raise AgentFileError(printable(message)) from None


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return decode(file.read(MAX_FILE_BYTES + 1))
    except (OSError, ValueError) as error:
        if isinstance(error, SalvorError):
            raise
        raise InvalidValue(f"cannot be read: {getattr(error, 'strerror', error)}") from None


def decode(data: str | bytes) -> str:
    """The text without its BOM and with plain line ends, so that every checkout has one hash."""
    if len(data) > MAX_FILE_BYTES:
        raise InvalidValue("too large; the limit is 8 MB per file")
    try:
        text = data if isinstance(data, str) else data.decode()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidValue(f"line {line} is not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise InvalidValue("not UTF-8 text, since it has NUL bytes; save the file as UTF-8")
    return re.sub("\r\n?", "\n", text.removeprefix("\ufeff"))


def parse_table(text: str, format: str, source: str) -> Json:
    if format == "json":
        return parse_json(text, source)
    if format != "toml":
        raise InvalidValue(f"the format must be `toml` or `json`, not `{brief(format)}`")
    return parse_toml(text, source)
