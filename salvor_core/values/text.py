"""JSON text that a person wrote: strict reading, with errors that name the place."""

import json
import math
import re

from .canonical import MAX_DEPTH, MAX_VALUE_BYTES, Json, to_json
from .errors import InvalidValue, LimitExceeded
from .numbers import parse_int

_MAX_DIGITS = 1_000_000  # Converting a number takes more than linear time.


def parse_json(
    text: str | bytes, source: str = "the JSON text", max_depth: int = MAX_DEPTH
) -> Json:
    """Read a document, refusing whatever is ambiguous. `source` names it in errors."""
    check_size(text, source)
    if isinstance(text, str):
        text = text.removeprefix("\ufeff")
    try:
        value = json.loads(
            text,
            object_pairs_hook=_unique_keys,
            parse_int=_integer,
            parse_float=_finite,
            parse_constant=_finite,
        )
        return to_json(value, max_depth)
    except json.JSONDecodeError as error:
        raise InvalidValue(f"{source}, {_explain(error)}") from None
    except UnicodeDecodeError as error:
        raise not_utf8(error, source) from None
    except RecursionError:
        raise LimitExceeded(
            f"{source} is nested too deeply; the limit is {MAX_DEPTH} levels"
        ) from None
    except InvalidValue as error:
        raise type(error)(f"{source}: {error}") from None


def check_size(text: str | bytes, source: str) -> None:
    if len(text) > MAX_VALUE_BYTES:
        raise LimitExceeded(f"{source} is too large; the limit is 64 MB per value")


def not_utf8(error: UnicodeDecodeError, source: str) -> InvalidValue:
    line = error.object.count(b"\n", 0, error.start) + 1
    return InvalidValue(f"{source}, line {line}: not UTF-8 text; save it as UTF-8")


def _unique_keys(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    result = dict(pairs)
    if len(result) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise InvalidValue(f"duplicate key {json.dumps(key)} in one object")
            seen.add(key)
    return result


def _integer(literal: str) -> float:
    if len(literal) > _MAX_DIGITS:
        raise LimitExceeded(f"a number is too long; the limit is {_MAX_DIGITS:,} digits")
    return -0.0 if literal == "-0" else parse_int(literal)


def _finite(literal: str) -> float:
    number = float(literal)
    if not math.isfinite(number):
        raise InvalidValue(f"{literal[:40]} is not a number that JSON can hold")
    return number


def _explain(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 200]
    cause = error.msg[0].lower() + error.msg[1:].removesuffix(" at")
    if not error.doc.strip():
        cause = "it is empty"
    elif before.endswith(",") and after.startswith(("]", "}")):
        # Python points at the comma itself only from 3.13.
        return _explain(json.JSONDecodeError(error.msg, error.doc, len(before) - 1))
    elif re.match(r",\s*[]}]", error.doc[error.pos :]):
        cause = "JSON does not allow a trailing comma"
    elif after.startswith(("//", "/*", "#")):
        cause = "JSON does not allow comments"
    elif after.startswith(("'", "\u2018", "\u201c")):
        cause = 'JSON needs straight double quotes (")'
    elif after.startswith("```"):
        cause = "this is a Markdown fence; remove the lines of backticks"
    elif after.startswith("\xa0"):
        cause = "a no-break space stands where JSON needs a plain one"
    elif not after:
        cause = "it ends too early"
    return f"line {error.lineno} column {error.colno}: {cause}"
