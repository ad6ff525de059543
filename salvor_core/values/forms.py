"""Where a type looks for its fields in JSON, and under which keys it writes them.

The log holds what an instance *wrote*, and replay has to *read* that back into the type. The keys
can differ. A field with `serialization_alias="orderId"` is written as `orderId` and read as
`order_id`. A computed field is written and never read, and an excluded one is never written.

A `Form` records those keys for a type and for every type inside it. It is built from pydantic's
core schema, or from a JSON Schema if there is no Python type (see `form_readers`). It says nothing
about whether a value is valid.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .canonical import Json

Path = tuple[str | int, ...]
ABSENT: Any = object()  # No value at all, as opposed to None.


@dataclass(eq=False)
class Field:
    name: str
    form: Form
    reads: list[Path]  # Where validation looks, first choice first.
    writes: list[str]  # The keys that it may have in a serialized instance.
    required: bool = False
    excluded: bool = False  # Serializing may leave out a value that is not the default.
    made: bool = False  # A factory makes its default, which may differ each time.

    @cached_property
    def spellings(self) -> list[str]:
        return list(dict.fromkeys([*(str(path[0]) for path in self.reads), *self.writes]))


@dataclass(eq=False)
class Form:
    """The layout of an object, a list or a union. With nothing set, it stands for a scalar."""

    fields: list[Field] | None = None  # None for a mapping, which has only `rest`.
    rest: Form | None = None  # For an object's other keys, if it keeps them.
    derived: set[str] = field(default_factory=set)  # Keys that are written and never read.
    reserved: set[str] = field(default_factory=set)  # Keys that `rest` does not get.
    cls: type | None = None
    first_items: list[Form] = field(default_factory=list)
    item: Form | None = None
    options: list[Form] = field(default_factory=list)
    choices: list[Json] | None = None  # A literal's values, which tell union members apart.
    untyped: bool = False
    custom: bool = False  # A validator or `__init__` sees the JSON first and may read any key.

    @cached_property
    def within(self) -> list[Form]:
        """This form and every form nested in it, at any depth."""
        found, pending = {self: None}, [self]
        while pending:
            form = pending.pop()
            fields = (each.form for each in form.fields or ())
            for inner in (*fields, *form.first_items, *form.options, form.rest, form.item):
                if inner is not None and inner not in found:
                    found[inner] = None
                    pending.append(inner)
        return list(found)

    @cached_property
    def has_fields(self) -> bool:
        return any(form.fields is not None for form in self.within)

    @cached_property
    def makes_defaults(self) -> bool:
        return any(each.made for form in self.within for each in form.fields or ())

    @cached_property
    def writes_otherwise(self) -> bool:
        """Whether an instance, once serialized, has keys that validation does not read."""
        return any(
            form.derived or any((key,) != f.reads[0] for f in form.fields or () for key in f.writes)
            for form in self.within
        )

    @cached_property
    def members(self) -> list[Form]:
        """The forms that are left when unions and references are followed."""
        found, seen, pending = [], set(), [self]
        while pending:
            if (form := pending.pop()) not in seen:
                seen.add(form)
                pending += reversed(form.options)
                found += [] if form.options else [form]
        return found

    @cached_property
    def opens_with_code(self) -> bool:
        """Whether a validator or `__init__` sees the top-level keys before pydantic does."""
        return self.custom or any(option.opens_with_code for option in self.options)

    @cached_property
    def read_keys(self) -> set[str]:
        return {str(path[0]) for each in self.fields or () for path in each.reads}

    def fit(self, value: Json) -> Form:
        """The member of a union that suits this value best."""
        if len(members := self.members) == 1:
            return members[0]
        return min(members, key=lambda form: form._misfit(value), default=self)

    def item_at(self, index: int) -> Form:
        return self.first_items[index] if index < len(self.first_items) else self.item or UNTYPED

    def locate(self, value: dict[str, Json], written: bool = False) -> dict[Field, Path]:
        """The path in `value` of each field that is present, under its read or its written key.

        One key may be the read key of one field and the written key of another. We take it as the
        written key only if `value` looks like a whole serialized instance. `written` says that the
        caller knows `value` came from an instance, which settles the doubtful cases.
        """
        as_written = self.writes_otherwise and self._is_instance(value, written)
        found = {}
        for each in self.fields or ():
            writes: list[Path] = [(key,) for key in each.writes]
            if as_written:
                paths = writes
            else:
                own = {path[0] for path in each.reads if len(path) > 1}
                paths = each.reads + [p for p in writes if p[0] not in self.read_keys - own]
            for path in paths:
                if value_at(value, path) is not ABSENT:
                    found[each] = path
                    break
        return found

    def other_keys(self, value: dict[str, Json], found: dict[Field, Path]) -> list[str]:
        """The keys that no field takes."""
        nested = {p[0] for each in self.fields or () for p in each.reads if len(p) > 1}
        taken = {path[0] for path in found.values()} | nested | self.derived
        return [key for key in value if key not in taken]

    def objects(
        self, value: Json, written: bool = False, path: Path = ()
    ) -> Iterator[tuple[Path, Form, dict[str, Json], dict[Field, Path]]]:
        """Each object in `value` that has fields, innermost first.

        Yields its path, its form, the object itself and what `locate` finds in it.
        """
        if not (isinstance(value, dict | list) and self.has_fields):
            return
        form = self.fit(value)
        if isinstance(value, list):
            for index, item in enumerate(value):
                yield from form.item_at(index).objects(item, written, (*path, index))
            return
        found = form.locate(value, written)
        for each, place in found.items():
            yield from each.form.objects(value_at(value, place), written, path + place)
        if form.rest is not None and form.rest.has_fields:
            for key in form.other_keys(value, found):
                yield from form.rest.objects(value[key], written, (*path, key))
        if form.fields is not None:
            yield path, form, value, found

    def respell(self, value: Json, written: bool = False) -> None:
        """Rename keys in place, from those that an instance wrote to those that are read."""
        for _, form, keys, found in self.objects(value, written):
            astray = {f: at[0] for f, at in found.items() if len(at) == 1 and at != f.reads[0]}
            moved = {each: keys[str(key)] for each, key in astray.items()}
            for key in {*astray.values()} - {at[0] for f, at in found.items() if f not in astray}:
                del keys[str(key)]
            for key in form.derived - form.read_keys:
                keys.pop(key, None)
            for each in sorted(moved, key=_counts_from_the_end):
                put_at(keys, each.reads[0], moved[each])

    def _is_instance(self, value: dict[str, Json], written: bool) -> bool:
        fields = self.fields or ()
        keys = {key for each in fields for key in each.writes}
        whole = all(f.excluded or not value.keys().isdisjoint(f.writes) for f in fields)
        if not whole or not value.keys().isdisjoint(self.read_keys - keys - self.derived):
            return False
        return written or not value.keys().isdisjoint(keys - self.read_keys)

    def _misfit(self, value: Json) -> tuple[int, ...]:
        """How badly `value` suits this member of a union. `fit` picks the lowest score."""
        if self.untyped:
            return 0, 0, 0, 1
        if not isinstance(value, dict):
            is_list = self.item is not None or bool(self.first_items)
            if is_list != isinstance(value, list) or self.fields is not None or self.rest:
                return (2,)
            if is_list and value and isinstance(first := value[0], dict):
                return self.item_at(0).fit(first)._misfit(first)
            return 0, 0, 0, 0
        if self.fields is None:
            return (0, 0, 0, 1) if self.rest else (2,)
        found = self.locate(value)
        wrong_tag = any(
            all(m.choices is not None and value_at(value, at) not in m.choices for m in members)
            for each, at in found.items()
            if (members := each.form.members)
        )
        missing = sum(each.required and each not in found for each in self.fields)
        others = 0 if self.rest else len(self.other_keys(value, found))
        return wrong_tag, missing, others, 2 * any(at not in f.reads for f, at in found.items())


UNTYPED = Form(untyped=True)


def value_at(value: Json, path: Path) -> Json:
    for step in path:
        if isinstance(value, dict):
            value = value.get(step, ABSENT)
        elif isinstance(value, list) and isinstance(step, int) and -len(value) <= step < len(value):
            value = value[step]
        else:
            return ABSENT
    return value


def put_at(target: Json, path: Path, value: Json) -> None:
    """Set a value, and make the objects and lists that lead to it."""
    step, *onward = path
    if isinstance(step, int):
        taken = step < 0 and not onward and value_at(target, (step,)) not in (None, ABSENT)
        target += [None] * (-step if taken else max(step + 1, -step) - len(target))
    if not onward:
        target[step] = value
        return
    kind = list if isinstance(onward[0], int) else dict
    if not isinstance(value_at(target, (step,)), kind):
        target[step] = kind()
    put_at(target[step], tuple(onward), value)


def _counts_from_the_end(each: Field) -> bool:
    return any(isinstance(step, int) and step < 0 for step in each.reads[0])
