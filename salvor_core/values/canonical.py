"""Values as JSON, in two spellings that differ only in the order of keys.

`serialize` keeps the order, and is for whatever is stored, sent or shown. `encode` sorts the keys.
That is the canonical spelling, and is only for hashes and comparisons.

Neither has whitespace. `1`, `1.0` and `true` are three different values.
orjson writes nearly everything; what it refuses (long integers, lone surrogates, keys that are
not text) is rewritten first.
"""

import json
from collections.abc import Iterator, Mapping
from functools import lru_cache
from hashlib import sha256
from typing import Any, TypeAlias

import orjson
import pydantic_core

from .errors import InvalidValue, LimitExceeded, describe_exception
from .instances import parts_of
from .secrets import SecretRefused, holds_secret, refusal_of

Json: TypeAlias = Any

MAX_VALUE_BYTES = 64 * 2**20
MAX_DEPTH = 128
MAX_WRAPPED_DEPTH = MAX_DEPTH + 8  # For an envelope or a record around a checked value.

# pydantic spells dates and dataclasses, so that a value reads the same inside a model and out.
_IN_ORDER = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_DATETIME
_SORTED = _IN_ORDER | orjson.OPT_SORT_KEYS
_ANY = pydantic_core.SchemaSerializer({"type": "any"})


def serialize(value: object) -> bytes:
    """The UTF-8 bytes of anything that pydantic can write as JSON, with keys in their order."""
    try:
        return orjson.dumps(value, _simplify, _IN_ORDER)
    except TypeError:
        pass
    return _dump_rewritten(value, _IN_ORDER)


def encode(value: object) -> bytes:
    """The canonical bytes, which are the same for values that differ only in the order of keys."""
    try:
        return orjson.dumps(value, _simplify, _SORTED)
    except TypeError:
        pass
    return _dump_rewritten(value, _SORTED)


def _dump_rewritten(value: object, options: int) -> bytes:
    try:
        return orjson.dumps(_rewrite(value, 0), None, options)
    except SecretRefused:
        raise refusal_of(value) from None
    except InvalidValue:
        raise
    except Exception as error:
        where = f", at ${place[:200]}" if (place := _unwritable_part(value)) else ""
        raise InvalidValue(f"the value is not JSON: {describe_exception(error)}{where}") from None


def _unwritable_part(value: object, depth: int = 0) -> str:
    """The path to the first part of a value that has no JSON."""
    for step, _, part in parts_of(value) if depth < MAX_DEPTH else ():
        try:
            _rewrite(part, 0)
        except Exception:
            return step + _unwritable_part(part, depth + 1)
    return ""


def decode(data: bytes) -> Json:
    """Read what `serialize` or `encode` wrote. orjson cannot: it rounds long integers to floats."""
    try:
        return pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError:
        return json.loads(data, parse_int=parse_int)


def parse_int(digits: str) -> int:
    """`int`, without the interpreter's cap on the number of digits."""
    if len(digits) <= 600:
        return int(digits)
    if digits[0] == "-":
        return -parse_int(digits[1:])
    low = len(digits) // 2
    return int(parse_int(digits[:-low]) * 10**low + parse_int(digits[-low:]))


def to_json(value: object, max_depth: int = MAX_DEPTH) -> Json:
    """A fresh copy of `value` exactly as the log will hold it, checked against the limits."""
    if value is None or value is True or value is False:
        return value
    if type(value) is str and len(value) > MAX_VALUE_BYTES:  # orjson reserves eight times that.
        raise _too_large(len(value))
    data = serialize(value)
    if len(data) <= 2 * max_depth:
        return decode(data)
    if len(data) > MAX_VALUE_BYTES:
        raise _too_large(len(data))
    copy = decode(data)
    if data.count(b"[") + data.count(b"{") > max_depth:
        _check_depth(copy, max_depth)
    return copy


def clone(value: Json) -> Json:
    """A private copy of a value that is already JSON, to hand to code that may mutate it."""
    return decode(serialize(value)) if isinstance(value, dict | list) else value


def sort_keys(value: object) -> Json:
    """Like `to_json`, with every mapping sorted: for a value whose order was never recorded."""
    return decode(encode(to_json(value)))


def ordered_json(value: object) -> str:
    """The text of a value, with keys in their order."""
    return serialize(value).decode()


def canonical_json(value: object) -> str:
    """The canonical text of a value."""
    return encode(value).decode()


def hash_value(value: object) -> str:
    """`sha256:` and the hex digest of the value's canonical text."""
    return "sha256:" + sha256(encode(value)).hexdigest()


def as_text(value: Json) -> str:
    """A string as it is; any other value as JSON."""
    return value if isinstance(value, str) else ordered_json(value)


def same_json(left: Json, right: Json) -> bool:
    """Structural equality in which `1`, `1.0` and `true` all differ."""
    if type(left) is not type(right) or left != right:
        return False
    if isinstance(left, dict):
        return encode(left) == encode(right) or all(same_json(left[k], right[k]) for k in left)
    if isinstance(left, list):
        return encode(left) == encode(right) or all(map(same_json, left, right))
    return True


def _simplify(value: object) -> object:
    if isinstance(value, set | frozenset):
        return sorted(value, key=encode)  # Set order changes from one process to the next.
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterator):
        raise TypeError("it can be read only once, so it is left to the pass that is not redone")
    if holds_secret(value):
        raise SecretRefused
    simple = pydantic_core.to_jsonable_python(value)
    _sort_sets(simple, value)
    return simple


def _sort_sets(simple: Json, original: Any) -> None:
    """pydantic writes the sets inside a model in whatever order they have in this process."""
    if not isinstance(simple, dict | list):
        return
    cls: Any = type(original)
    if getattr(cls, "__pydantic_root_model__", False):
        _sort_sets(simple, original.root)
    elif isinstance(simple, list) and isinstance(original, list | tuple | set | frozenset):
        for item, source in zip(simple, original, strict=False):
            if type(item) in (dict, list):
                _sort_sets(item, source)
        if isinstance(original, set | frozenset):
            simple.sort(key=encode)
    elif isinstance(simple, dict) and isinstance(original, Mapping):
        _sort_sets(list(simple.values()), list(original.values()))
    elif isinstance(simple, dict):
        for key, item in simple.items():
            if type(item) in (dict, list):
                name = _names_by_alias(cls).get(key) or str(key)
                _sort_sets(item, getattr(original, name, None))


@lru_cache(maxsize=1024)
def _names_by_alias(cls: Any) -> dict[str, str]:
    fields = getattr(cls, "__pydantic_fields__", {})
    return {fields[name].serialization_alias: name for name in reversed(fields)}


def _rewrite(value: object, depth: int) -> object:
    if depth > MAX_WRAPPED_DEPTH:
        raise _too_deep()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return _whole_characters(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, int):
        return value if value.bit_length() < 64 else orjson.Fragment(_digits(value))
    if isinstance(value, list | tuple | Iterator):
        return [_rewrite(item, depth + 1) for item in value]
    if isinstance(value, dict):
        result = {_key(key): _rewrite(item, depth + 1) for key, item in value.items()}
        if len(result) < len(value):
            raise InvalidValue("the value is not JSON: two keys of one mapping are the same text")
        return result
    try:
        return _rewrite(_simplify(value), depth)
    except UnicodeEncodeError:
        return _rewrite(_ANY.to_python(value, by_alias=True), depth + 1)


def _digits(number: int) -> str:
    """`str`, without the interpreter's cap on the number of digits or its quadratic cost."""
    import decimal

    def convert(part: int) -> decimal.Decimal:
        half = part.bit_length() // 2
        if half < 2048:
            return decimal.Decimal(part)
        return convert(part >> half) * decimal.Decimal(2) ** half + convert(part & ~(-1 << half))

    with decimal.localcontext(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX):
        return format(convert(number), "f")


def _key(key: object) -> str:
    if isinstance(key, str):
        return _whole_characters(key)
    if holds_secret(key):
        raise SecretRefused
    return str(next(iter(pydantic_core.to_jsonable_python({key: None}))))


def _whole_characters(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _check_depth(value: Json, max_depth: int) -> None:
    level = [value]
    for _ in range(max_depth + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
    raise _too_deep()


def _too_large(size: int) -> LimitExceeded:
    return LimitExceeded(f"the value is {size:,} bytes of JSON; the limit is 64 MB per value")


def _too_deep() -> LimitExceeded:
    return LimitExceeded(f"the value is nested too deeply; the limit is {MAX_DEPTH} levels")
