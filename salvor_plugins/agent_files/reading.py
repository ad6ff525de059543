"""From a file to a table, with errors that fit on one line and name the place."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from salvor_core import SalvorError
from salvor_core.values import InvalidValue, Json, brief, parse_json, printable

FORMATS = ("toml", "json")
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
    if text.lstrip().startswith("```"):
        raise InvalidValue("it starts with a Markdown fence; remove the lines of backticks")
    if format == "json":
        return parse_json(text, source)
    if format != "toml":
        raise InvalidValue(f"the format must be `toml` or `json`, not `{brief(format)}`")
    import tomllib

    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InvalidValue(f"{source}, {_explain(str(error), text)}") from None
    except RecursionError:
        raise InvalidValue("it is nested too deeply") from None
    except ValueError:
        raise InvalidValue("a number has too many digits") from None


def _explain(message: str, text: str) -> str:
    """tomllib says where it stopped, but seldom what the writer did."""
    cause, _, place = message.rpartition(" (at ")
    lines = text.split("\n")
    number, column = [*map(int, re.findall(r"\d+", place))] or (len(lines), len(lines[-1]) + 1)
    line = lines[number - 1]
    before, rest = line[: column - 1], line[column - 1 :]
    if cause == "Cannot overwrite a value":
        key = re.match(r"\s*([\w.-]+|\"[^\"]*\")\s*=", line)
        cause = f"duplicate key `{brief(key[1])}`" if key else "this key already has a value"
    elif text.lstrip().startswith("{"):
        cause = "this looks like JSON, but is being read as TOML"
    elif rest.startswith(("\u2018", "\u2019", "\u201c", "\u201d")):
        cause = 'TOML needs straight quotes (")'
    elif rest.startswith("\xa0"):
        cause = "a no-break space stands where TOML needs a plain one"
    elif rest.startswith(("//", ";")):
        cause = "a TOML comment starts with #"
    elif rest.strip() == "," or (rest.startswith("}") and before.rstrip().endswith(",")):
        cause = "TOML does not allow a trailing comma here"
    elif cause == "Invalid value":
        cause = "invalid value; text needs quotes, and true and false are lower case"
    elif cause.startswith(("Unescaped '\\'", "Invalid hex value")):
        cause = "a backslash in double quotes starts an escape; double it, or use single quotes"
    else:
        cause = brief(cause[:1].lower() + cause[1:], 200)
    return f"line {number} column {column}: {cause}"
