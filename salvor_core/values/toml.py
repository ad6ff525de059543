"""TOML that a person wrote, with errors that name the place and the likely slip."""

import re
from typing import Any

from .display import brief
from .errors import InvalidValue
from .text import check_size, not_utf8


def parse_toml(data: str | bytes, source: str) -> dict[str, Any]:
    """`source` names the document in errors."""
    import tomllib

    check_size(data, source)
    try:
        text = data if isinstance(data, str) else data.decode("utf-8-sig")
        return tomllib.loads(text)
    except UnicodeDecodeError as error:
        raise not_utf8(error, source) from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidValue(f"{source}, {_explain(str(error), text)}") from None
    except RecursionError:
        raise InvalidValue(f"{source}: it is nested too deeply") from None
    except ValueError:
        raise InvalidValue(f"{source}: a number has too many digits") from None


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
    elif rest.startswith("```"):
        cause = "this is a Markdown fence; remove the lines of backticks"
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
