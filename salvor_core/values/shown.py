"""Shows a parsed value as JSON with its defaults filled in, so that a person can check it."""

import math
from collections.abc import Mapping
from typing import Any

from .canonical import Json, encode, to_json
from .errors import InvalidValue
from .forms import ABSENT, UNTYPED, Form, put_at, value_at
from .instances import COLLECTIONS, SCALARS, fields_of, is_root_model


def spell_out(value: Any, form: Form, input: Json = ABSENT) -> Json:
    """Every field of `value`, under the names that `input` uses, or else would use.

    Serializers play no part, since they may hide or round what the tool will get. Where the value
    is a secret or has no JSON, this falls back on the input, and is `ABSENT` if there is none.
    """
    if isinstance(value, float) and not math.isfinite(value):
        return input
    if type(value) in SCALARS:
        return value
    if is_root_model(value):
        return spell_out(value.root, form, input)
    if (fields := fields_of(value)) is not None:
        own = next((member for member in form.members if member.cls is type(value)), None)
        return _spell_object(fields, own or form.fit(input), input)
    if isinstance(value, Mapping):
        return _spell_object(value, form.fit(input if isinstance(input, dict) else {}), input)
    if isinstance(value, COLLECTIONS):
        form, is_set = form.fit(input if isinstance(input, list) else []), isinstance(value, _SETS)
        items = [
            spell_out(item, form.item_at(index), ABSENT if is_set else value_at(input, (index,)))
            for index, item in enumerate(value)
        ]
        if any(item is ABSENT for item in items):
            return input
        return sorted(items, key=encode) if is_set else items
    try:
        return to_json(value)
    except InvalidValue:
        return input


def _spell_object(values: Mapping[Any, Any], form: Form, input: Json) -> Json:
    found = form.locate(input) if isinstance(input, dict) else {}
    fields = {each.name: each for each in form.fields or ()}
    shown: dict[Any, Json] = {}
    for name, value in values.items():
        if field := fields.get(name):
            path, inner = found.get(field, field.reads[0]), field.form
        elif name in form.derived:
            continue
        else:
            path, inner = (name,), form.rest or UNTYPED
        if (part := spell_out(value, inner, value_at(input, path))) is ABSENT:
            continue
        if field:
            put_at(shown, path, part)
        else:
            shown[name] = part
    try:
        return shown if all(type(key) is str for key in shown) else to_json(shown)
    except InvalidValue:
        return input


_SETS = (set, frozenset)
