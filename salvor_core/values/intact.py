"""Whether a Python value comes through JSON as it was given.

The log holds JSON, so a tool or a flow never gets the caller's own object. It gets one rebuilt from
the JSON. Here `given` is the caller's value and `arrived` is the rebuilt one.

Some differences are harmless: a date that arrives as its ISO text means the same. Others lose data:
an excluded field arrives as its default. We refuse those before anything acts on the value.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from enum import Enum
from typing import Any

from .canonical import Json, serialize
from .errors import InvalidValue
from .forms import ABSENT, UNTYPED, Form, Path
from .instances import COLLECTIONS, SCALARS, fields_of, is_excluded, is_root_model
from .names import Finding
from .numpy_values import from_numpy

# Unlike a date or a UUID, these mean something else as the text or the list that JSON makes.
_NEED_A_TYPE = (Decimal, bytes, bytearray, set, frozenset)


class Comparison:
    """Compares a given value with the one that arrived.

    `rebuild` takes a model or a dataclass through JSON and back into its own class. `python` says
    that the receiver expects Python objects, so a set that arrives as a list in an untyped field
    counts as changed. A receiver that expects JSON is content with the list.
    """

    def __init__(self, rebuild: Callable[[Any], Any], python: bool) -> None:
        self._rebuild, self._python = rebuild, python

    def changes(
        self, given: Any, arrived: Any, form: Form, path: Path = (), built: bool = False
    ) -> Iterator[Finding]:
        """Each harmful difference between the two. `arrived` is `ABSENT` if it is not known.

        `built` means that `given` is part of an instance, so its validators have already run and
        must not change it again. Anywhere else, a validator may change the value.
        """
        given = from_numpy(given)
        if isinstance(given, float) and not math.isfinite(given) and not _same(given, arrived):
            yield path, f"{given} is not a number that JSON can hold"
        elif type(given) not in SCALARS and (fields := fields_of(given)) is not None:
            yield from self._instance(given, fields, arrived, form, path)
        elif isinstance(given, _NEED_A_TYPE) and self._lacks_type(arrived, form):
            kind = type(given).__name__
            yield path, f"this {kind} would arrive as {_plain_kind(given)}. {_declare(kind)}"
        elif isinstance(given, Mapping):
            yield from self._mapping(given, arrived, form, path, built)
        elif isinstance(given, COLLECTIONS):
            yield from self._collection(given, arrived, form, path, built)
        elif built and not (_same(given, arrived) or _is_spelling(given, arrived)):
            yield path, _ALTERED

    def _instance(
        self, given: Any, fields: dict[str, Any], arrived: Any, form: Form, path: Path
    ) -> Iterator[Finding]:
        cls, name = type(given), type(given).__name__
        if not _same_class(cls, type(arrived)):
            declared = cls in (member.cls for member in form.members)
            if fields_of(arrived) is not None and (declared or isinstance(given, type(arrived))):
                other = type(arrived).__name__
                yield (
                    path,
                    (
                        f"this {name} would arrive as a {other}. Declare it as {name}, or as a"
                        " union whose members a `Literal` field tells apart"
                    ),
                )
                return
            yield from _unread(given, fields, form, path)
            arrived, form = self._rebuild(given), UNTYPED
        twins = {} if arrived is ABSENT else fields_of(arrived) or {}
        owner = next((m for m in form.members if m.cls and _same_class(cls, m.cls)), Form())
        known = {each.name: each for each in owner.fields or ()}
        for key, part in fields.items():
            place, field = path if is_root_model(given) else (*path, key), known.get(key)
            twin = twins.get(key, ABSENT)
            if is_excluded(cls, key) or (field and field.excluded):
                if not _same(part, twin):
                    yield place, _EXCLUDED
            else:
                inner = field.form if field else form if is_root_model(given) else Form()
                yield from self.changes(part, twin, inner, place, arrived is not ABSENT)
        private = getattr(arrived, "__pydantic_private__", None) or {}
        for key, part in (getattr(given, "__pydantic_private__", None) or {}).items():
            # A lock or a client that each instance makes for itself has no value to compare.
            twin = private.get(key, ABSENT)
            alike = type(part) is type(twin) and _has_no_value(part)
            if not (_same(part, twin) or alike):
                yield (*path, key), "a private attribute is not recorded. Make it a field"

    def _mapping(
        self, given: Mapping[Any, Any], arrived: Any, form: Form, path: Path, built: bool
    ) -> Iterator[Finding]:
        form = form.fit(dict.fromkeys(map(str, given)))
        twins = arrived if isinstance(arrived, Mapping) else fields_of(arrived) or {}
        known = {key: each for each in form.fields or () for key in each.spellings}
        for key, part in given.items():
            field = known.get(key)
            if form.fields is not None and not (field or form.rest):
                continue  # Nothing reads it.
            twin = twins.get(field.name if field else key, ABSENT)
            if twin is ABSENT and not isinstance(key, str) and _has_text_keys(twins):
                if self._python:
                    kind = type(key).__name__
                    advice = _declare(f"dict[{kind}, ...]")
                    yield path, f"its {kind} keys would arrive as text. {advice}"
                    return
                yield from self.changes(part, ABSENT, UNTYPED, (*path, str(key)))
                continue
            inner = field.form if field else form.rest or form
            yield from self.changes(part, twin, inner, (*path, str(key)), built)

    def _collection(
        self, given: Any, arrived: Any, form: Form, path: Path, built: bool
    ) -> Iterator[Finding]:
        is_collection = isinstance(arrived, COLLECTIONS)
        if built and not (is_collection and len(arrived) == len(given)):
            yield path, _ALTERED
            return
        if isinstance(given, set | frozenset):  # Members cannot be paired by position.
            if built and isinstance(arrived, set | frozenset) and given != arrived:
                yield path, _ALTERED
            paired = False
        else:
            paired = is_collection and len(arrived) == len(given)
        form = form.fit([])
        twins = arrived if paired else [ABSENT] * len(given)
        for index, (part, twin) in enumerate(zip(given, twins, strict=True)):
            inner = form if form.untyped else form.item_at(index)
            found = list(self.changes(part, twin, inner, (*path, index), built and paired))
            # A validator of the list's own may have put its models in another order.
            if found and (built or not paired or fields_of(part) is None or part not in arrived):
                yield from found

    def _lacks_type(self, arrived: Any, form: Form) -> bool:
        """Whether it arrived as text or a list only because no single type was declared.

        If the field is declared as text or as a list, its author asked for that conversion.
        """
        undecided = len(form.members) > 1 or any(member.untyped for member in form.members)
        return self._python and undecided and isinstance(arrived, str | list)


_ALTERED = (
    "it would arrive as another value, because a serializer or a validator of its type changes it."
    " Pass a value that they leave as it is, or pass plain JSON"
)
_EXCLUDED = (
    "this field is excluded, so it is not recorded and its value would be lost. Remove `exclude`"
    " from the field, or pass a dict that has it"
)


def _unread(given: Any, fields: dict[str, Any], form: Form, path: Path) -> Iterator[Finding]:
    """Fields that the receiving type also has, but misses because their aliases differ."""
    declared = getattr(type(given), "__pydantic_fields__", {})
    keys = {
        getattr(declared.get(name), "serialization_alias", None) or name: name for name in fields
    }
    owner = form.fit(keys)
    found = owner.locate(keys)
    for each in owner.fields or ():
        if each not in found and each.name in fields:
            key = next(key for key, name in keys.items() if name == each.name)
            yield (*path, each.name), f"it is written as `{key}`, which is not read here"


def _same(given: Any, arrived: Any) -> bool:
    try:
        return bool(given is arrived or given == arrived or (given != given and arrived != arrived))
    except Exception:  # A NumPy array, for example, has no single truth value.
        return False


def _has_no_value(thing: object) -> bool:
    """Whether it compares by identity, like a lock. Functions and enum members do not count."""
    compares = any("__eq__" in vars(cls) for cls in type(thing).__mro__[:-1])
    return not (compares or callable(thing) or isinstance(thing, Enum))


def _same_class(given: type, arrived: type) -> bool:
    """`Box(item=1)` arrives as a `Box[int]` where that is the type."""

    def generic(cls: type) -> type:
        return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls

    return generic(given) is generic(arrived)


def _is_spelling(given: Any, arrived: Any) -> bool:
    try:
        return arrived is not ABSENT and serialize(given) == serialize(arrived)
    except InvalidValue:
        return False


def _has_text_keys(mapping: Json) -> bool:
    return bool(mapping) and all(type(key) is str for key in mapping)


def _plain_kind(given: object) -> str:
    return "a list" if isinstance(given, set | frozenset) else "text"


def _declare(kind: str) -> str:
    return f"Declare the type here as `{kind}`, or convert the value yourself"
