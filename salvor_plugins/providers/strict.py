"""Schemas in the subset to which a provider can hold a model, token by token.

A schema is made strict only if no meaning is lost. An object is closed to fields that it does not
name, so one that names none, or asks for others, stays as it is. OpenAI wants every field to be
required: there an optional one becomes nullable, and its null is taken out of the reply again.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from salvor_core import Json
from salvor_core.toolkit import ordered_json

from .schemas import inlined, noting, without

_NULL = {"type": "null"}
_EVERYWHERE = {"type", "title", "description", "enum", "const", "format", "minItems"}
_STRUCTURE = {"anyOf", "items", "properties", "required", "additionalProperties"}
_NOTED = ("default", "examples", "deprecated")
_DROPPED = ("$schema", "$id", "$comment", "discriminator")
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_LOOKAROUND = ("(?=", "(?!", "(?<")
_MOST_LEVELS = 10


@dataclass(frozen=True, eq=False)
class Rules:
    """One provider's subset, and its limits on what `Strict.counts` counts."""

    keywords: set[str]
    formats: set[str]
    all_required: bool
    per_schema: Mapping[str, int]
    per_request: Mapping[str, int]


ANTHROPIC = Rules(
    keywords=set(),
    formats=_FORMATS | {"uri"},
    all_required=False,
    per_schema={},
    per_request={"schemas": 20, "optional": 24, "unions": 16},
)
OPENAI = Rules(
    keywords={
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
        *("pattern", "maxItems"),
    },
    formats=_FORMATS,
    all_required=True,
    per_schema={"properties": 5000, "choices": 250, "characters": 120_000},
    per_request={},
)


class Strict(NamedTuple):
    schema: Json
    counts: Counter[str]
    source: Json  # The schema that it was made from, with no references.


class _Inexpressible(Exception):
    pass


def strict_form(schema: dict[str, Json], rules: Rules) -> Strict | None:
    source, counts = inlined(schema), Counter(schemas=1)
    try:
        strict = _convert(source, rules, counts, level=1, ambiguous=False)
    except (_Inexpressible, TypeError, AttributeError):
        return None
    counts["characters"] = len(ordered_json(strict))
    usable = strict.get("type") == "object" and within(counts, rules.per_schema)
    return Strict(strict, counts, source) if usable else None


def within(counts: Counter[str], limits: Mapping[str, int]) -> bool:
    return all(count <= limits.get(name, math.inf) for name, count in counts.items())


def without_nulls(value: Json, source: Json) -> Json:
    """The value without the nulls that stand for optional fields."""
    if len(branches := _not_null(source)) == 1:
        return without_nulls(value, branches[0])
    if isinstance(value, list) and "items" in source:
        return [without_nulls(item, source["items"]) for item in value]
    if not isinstance(value, dict) or "properties" not in source:
        return value
    fields, required = source["properties"], source.get("required", ())
    return {
        name: without_nulls(inner, fields.get(name, {}))
        for name, inner in value.items()
        if inner is not None or name in required or name not in fields
    }


def _convert(
    schema: Json, rules: Rules, counts: Counter[str], level: int, ambiguous: bool
) -> dict[str, Json]:
    """`ambiguous` is true inside a union, where a reply does not say which branch it follows."""
    if not isinstance(schema, dict):
        raise _Inexpressible
    strict = without(schema, *_NOTED, *_DROPPED)
    if "discriminator" in schema and "oneOf" in strict:  # No value can match two branches.
        strict["anyOf"] = strict.pop("oneOf")
    _check_keywords(strict, rules)
    counts["choices"] += len(strict.get("enum", ()))
    kinds = _kinds(strict)
    if "anyOf" in strict:
        ambiguous |= len(_not_null(schema)) != 1
        strict["anyOf"] = [_convert(b, rules, counts, level, ambiguous) for b in strict["anyOf"]]
    if "array" in kinds:
        strict["items"] = _convert(strict.get("items"), rules, counts, level, ambiguous)
    if "object" in kinds:
        strict |= _closed(strict, rules, counts, level, ambiguous)
    return noting(strict, {key: schema[key] for key in _NOTED if schema.get(key) is not None})


def _check_keywords(schema: dict[str, Json], rules: Rules) -> None:
    literals = [*schema.get("enum", ()), schema.get("const")]
    if (
        schema.keys() - _EVERYWHERE - _STRUCTURE - rules.keywords
        or ("type" in schema) == ("anyOf" in schema)
        or ("anyOf" in schema and len(schema.keys() & _STRUCTURE) > 1)
        or schema.get("format", "date") not in rules.formats
        or (schema.get("minItems", 0) > 1 and "maxItems" not in rules.keywords)
        or any(sign in schema.get("pattern", "") for sign in _LOOKAROUND)
        or any(isinstance(literal, dict | list) for literal in literals)
    ):
        raise _Inexpressible


def _closed(
    schema: dict[str, Json], rules: Rules, counts: Counter[str], level: int, ambiguous: bool
) -> dict[str, Json]:
    fields, required = schema.get("properties"), schema.get("required", [])
    takes_others = schema.get("additionalProperties", False) is not False
    if not fields or takes_others or set(required) - set(fields) or level > _MOST_LEVELS:
        raise _Inexpressible
    properties = {}
    for name, field in fields.items():
        strict = _convert(field, rules, counts, level + 1, ambiguous)
        optional = name not in required
        counts.update(properties=1, optional=optional, unions=len(_kinds(strict)) != 1)
        if optional and rules.all_required:
            nullable = _takes_null(strict)
            if ambiguous or (nullable and field.get("default", ...) is not None):
                raise _Inexpressible  # A null could mean itself, or that the field was left out.
            if not nullable:
                about: Json = {
                    key: strict.pop(key) for key in ("title", "description") if key in strict
                }
                strict = {"anyOf": [*strict.get("anyOf", [strict]), _NULL], **about}
        properties[name] = strict
    required = list(fields) if rules.all_required else required
    return {"properties": properties, "required": required, "additionalProperties": False}


def _kinds(schema: Json) -> list[str]:
    kind = schema.get("type", [])
    return kind if isinstance(kind, list) else [kind]


def _takes_null(schema: Json) -> bool:
    return "null" in _kinds(schema) or any(map(_takes_null, schema.get("anyOf", ())))


def _not_null(schema: Json) -> list[Json]:
    return [branch for branch in schema.get("anyOf", ()) if branch.get("type") != "null"]
