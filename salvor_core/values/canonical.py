"""Values as JSON, in two spellings that differ only in the order of keys.

`serialize` keeps the order, and is for whatever is stored, sent or shown. `encode` sorts the keys.
That is the canonical spelling, and is only for hashes and comparisons.

Neither has whitespace. `1`, `1.0` and `true` are three different values.

msgspec writes the bytes, but is given only *plain* values, which leave it no choice of spelling:
dicts with text keys, lists, tuples, text, integers, booleans, None, and floats that need no
exponent. Anything else is first rewritten as a plain value. Numbers then follow `numbers.py`, and
dates, dataclasses and the like follow pydantic, so they read the same inside a model and outside.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from hashlib import sha256
from typing import Any, TypeAlias

import msgspec
import pydantic_core

from .errors import InvalidValue, LimitExceeded, describe_exception
from .instances import parts_of
from .numbers import parse_int, spell_float, spell_int
from .numpy_values import from_numpy
from .secrets import SecretRefused, holds_secret, refusal_of

Json: TypeAlias = Any

MAX_VALUE_BYTES = 64 * 2**20
MAX_DEPTH = 128
MAX_WRAPPED_DEPTH = MAX_DEPTH + 8  # For an envelope or a record around a checked value.
_MAX_WRITTEN_DEPTH = 254  # Stops a value that contains itself. `to_json` applies the real limit.
_SMALL = 2**16  # Characters. So many such texts are far below the limit on a value.

_IN_ORDER = msgspec.json.Encoder()
_SORTED = msgspec.json.Encoder(order="sorted")
_DECODER = msgspec.json.Decoder()
_ANY = pydantic_core.SchemaSerializer({"type": "any"})


def _plain_float_limit() -> float:
    """Zero and floats from 1e-5 up to this size are left to msgspec, which is much faster.

    If the installed release spells any of these samples differently, no float is left to it.
    """
    samples = (1e-5, -1.5e-5, 1e-4, 0.1 + 0.2, 0.0, -0.0, 1.0, -12.5, 1e15, 9999999999999998.0)
    agrees = all(_IN_ORDER.encode(each).decode() == spell_float(each) for each in samples)
    return 1e16 if agrees else 0.0


_PLAIN_FLOAT_LIMIT = _plain_float_limit()


def serialize(value: object) -> bytes:
    """The UTF-8 bytes of anything that pydantic can write as JSON, with keys in their order."""
    try:
        if _all_plain((value,), _MAX_WRITTEN_DEPTH):
            return _IN_ORDER.encode(value)
    except ValueError:  # A lone surrogate, or an integer with thousands of digits.
        pass
    return _write_rewritten(value, _IN_ORDER)


def encode(value: object) -> bytes:
    """The canonical bytes, which are the same for values that differ only in the order of keys."""
    try:
        if _all_plain((value,), _MAX_WRITTEN_DEPTH):
            return _SORTED.encode(value)
    except ValueError:
        pass
    return _write_rewritten(value, _SORTED)


def serialize_recorded(value: Json) -> bytes:
    """A faster `serialize` for values that `to_json` has checked, or that we built out of those.

    It reads back the same, but a float's exponent may be spelled otherwise. Never hash it.
    """
    try:
        return _IN_ORDER.encode(value)
    except (TypeError, ValueError):
        return serialize(value)


def _is_small_and_flat(value: dict[Any, Any]) -> bool:
    """Whether a dict is its own JSON. Most inputs and outputs are, and are quick to copy."""
    if len(value) > 64:
        return False
    for key, item in value.items():
        kind = type(item)
        if type(key) is not str or not key.isascii() or len(key) > _SMALL:
            return False
        if kind is str:
            if not item.isascii() or len(item) > _SMALL:
                return False
        elif not (item is None or kind is bool or (kind is int and item.bit_length() < 64)):
            return False
    return True


def _all_plain(items: Iterable[Any], levels_left: int) -> bool:
    """Whether msgspec may be given these items as they are. Every recorded value passes here."""
    if levels_left < 0:
        return False
    for item in items:
        kind = type(item)
        if kind is str or kind is int:
            continue
        if kind is dict:
            for key in item:
                if type(key) is not str:
                    return False
            if not _all_plain(item.values(), levels_left - 1):
                return False
        elif kind is list or kind is tuple:
            if not _all_plain(item, levels_left - 1):
                return False
        elif kind is float:
            if not abs(item) < _PLAIN_FLOAT_LIMIT or 0.0 < abs(item) < 1e-5:
                return False
        elif item is not None and kind is not bool:
            return False
    return True


def _write_rewritten(value: object, encoder: msgspec.json.Encoder) -> bytes:
    try:
        return encoder.encode(_rewrite(value, 0))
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
    """Read what `serialize` or `encode` wrote."""
    try:
        return _DECODER.decode(data)
    except (msgspec.DecodeError, ValueError):  # It refuses an integer with thousands of digits.
        return json.loads(data, parse_int=parse_int)


def to_json(value: object, max_depth: int = MAX_DEPTH) -> Json:
    """A fresh copy of `value` exactly as the log will hold it, checked against the limits."""
    if value is None or value is True or value is False:
        return value
    if type(value) is dict and _is_small_and_flat(value):
        return value.copy()
    if type(value) is str:
        if len(value) > MAX_VALUE_BYTES:  # Refuse it before it is copied.
            raise _too_large(len(value))
        if value.isascii() and len(value) <= _SMALL:
            return value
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
    if not isinstance(value, dict | list):
        return value
    return decode(serialize_recorded(value))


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
    """One step towards a plain value, for a type that JSON does not have."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, set | frozenset):
        return sorted(value, key=encode)  # Set order changes from one process to the next.
    if isinstance(value, Mapping):
        return dict(value)
    if holds_secret(value):
        raise SecretRefused
    if type(native := from_numpy(value)) is not type(value):
        return native
    simple = pydantic_core.to_jsonable_python(value, fallback=_unknown_to_pydantic)
    _sort_sets(simple, value)
    return simple


def _unknown_to_pydantic(value: object) -> object:
    if type(native := from_numpy(value)) is type(value):
        problem = f"Unable to serialize unknown type: {type(value)}"
        raise pydantic_core.PydanticSerializationError(problem)
    return native


def _sort_sets(simple: Json, original: Any) -> None:
    """Sort each list in `simple` that was a set in `original`.

    pydantic writes the sets inside a model in whatever order they have in this process.
    """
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
    """A copy that msgspec can write in only one way. `Raw` holds what we spelled."""
    if depth > _MAX_WRITTEN_DEPTH:
        raise _too_deep()
    if isinstance(value, str):
        return _whole_characters(value)
    if value is None or value is True or value is False:
        return value
    if isinstance(value, int):
        number = int.__int__(value)  # The number itself, whatever a subclass says of it.
        return number if number.bit_length() < 64 else msgspec.Raw(spell_int(number))
    if isinstance(value, float):
        if type(value) is float and 1e-5 <= abs(value) < _PLAIN_FLOAT_LIMIT:
            return value
        return msgspec.Raw(spell_float(float.__float__(value)))
    if isinstance(value, dict):
        result = {_key(key): _rewrite(item, depth + 1) for key, item in _entries(value)}
        if len(result) < dict.__len__(value):
            raise InvalidValue("the value is not JSON: two keys of one mapping are the same text")
        return result
    if isinstance(value, list):
        return [_rewrite(item, depth + 1) for item in list.__iter__(value)]
    if isinstance(value, tuple) and type(value) is not tuple:
        with suppress(Exception):  # pydantic writes a named tuple, if it can.
            return _rewrite(_simplify(value), depth)
    if isinstance(value, tuple | Iterator):
        return [_rewrite(item, depth + 1) for item in value]
    try:
        return _rewrite(_simplify(value), depth)
    except UnicodeEncodeError:
        return _rewrite(_ANY.to_python(value, by_alias=True), depth + 1)


def _entries(mapping: dict[Any, Any]) -> Iterable[tuple[Any, Any]]:
    """With text keys, logs hold what a dict stores, whatever a subclass's `items` returns."""
    if type(mapping) is dict or all(type(key) is str for key in dict.keys(mapping)):
        return dict.items(mapping)
    return mapping.items()


def _key(key: object) -> str:
    if isinstance(key, str):
        return _whole_characters(key)
    if holds_secret(key):
        raise SecretRefused
    return str(next(iter(pydantic_core.to_jsonable_python({from_numpy(key): None}))))


def _whole_characters(text: str) -> str:
    """Join surrogate pairs, and replace each lone surrogate with U+FFFD, since UTF-8 has none."""
    if type(text) is str and text.isascii():
        return text
    return str.encode(text, "utf-16", "surrogatepass").decode("utf-16", "replace")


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
