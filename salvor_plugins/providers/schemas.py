"""Loosens the copy of a tool's schema that is sent, until providers take it.

A call is checked against the real schema anyway. What is left out is said in the description.
"""

from collections.abc import Callable
from urllib.parse import unquote

from salvor_core import Json
from salvor_core.toolkit import ordered_json

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_NOT_AT_THE_ROOT = (*_COMBINATORS, "enum", "const", "not")
_DEFINITIONS = ("$defs", "definitions")
_TABLES = ("properties", "patternProperties", *_DEFINITIONS)
_INNER = ("items", "prefixItems", "additionalProperties", "not", *_COMBINATORS)
_MOST_REFERENCES = 500  # Inlining can double a schema's size at every level.
_LONGEST_CHAIN = 20


def map_inner(schema: dict[str, Json], change: Callable[[Json], Json]) -> dict[str, Json]:
    """A copy in which `change` has replaced each schema that is directly inside this one."""
    copy = dict(schema)
    for key, value in schema.items():
        if key in _TABLES and isinstance(value, dict):
            copy[key] = {name: change(inner) for name, inner in value.items()}
        elif key in _INNER:
            copy[key] = list(map(change, value)) if isinstance(value, list) else change(value)
    return copy


def without(schema: dict[str, Json], *keys: str) -> dict[str, Json]:
    return {key: value for key, value in schema.items() if key not in keys}


def noting(schema: dict[str, Json], left_out: dict[str, Json]) -> dict[str, Json]:
    """The schema, with keywords that a provider refuses added to its description."""
    if not left_out:
        return schema
    said = (schema.get("description"), ordered_json(left_out))
    return schema | {"description": " ".join(filter(None, said))}


def inlined(root: dict[str, Json]) -> dict[str, Json]:
    """The schema with no definitions. A `$ref` is left only where it cannot be replaced."""
    spare = _MOST_REFERENCES

    def visit(schema: Json, inside: tuple[str, ...]) -> Json:
        nonlocal spare
        if not isinstance(schema, dict):
            return schema
        reference = schema.get("$ref")
        may_follow = spare and reference not in inside and len(inside) < _LONGEST_CHAIN
        if may_follow and (target := _target(reference, root)) is not None:
            spare -= 1
            return visit(_all_of(target, without(schema, "$ref")), (*inside, str(reference)))
        return map_inner(without(schema, *_DEFINITIONS), lambda inner: visit(inner, inside))

    return dict(visit(root, ("#",)))


def with_plain_root(root: dict[str, Json]) -> dict[str, Json]:
    """Anthropic and OpenAI want an object at the root, so the branches there become one."""
    if not root.keys() & {"$ref", *_NOT_AT_THE_ROOT}:
        return root
    merged = merge_branches(inlined(root))
    if '"$ref"' in ordered_json(merged):  # A recursive type still needs its definition.
        merged |= {key: root[key] for key in _DEFINITIONS if key in root}
    return without(merged, "$ref") | {"type": "object"}


def merge_branches(schema: Json) -> dict[str, Json]:
    """One object that takes whatever any branch takes."""
    if not isinstance(schema, dict):
        return {}
    merged = without(schema, *_NOT_AT_THE_ROOT)
    left_out = {key: schema[key] for key in ("enum", "const", "not") if key in schema}
    for branch in schema.get("allOf") or ():
        merged = _all_of(merge_branches(branch), merged)
    for key in ("anyOf", "oneOf"):
        if branches := [merge_branches(branch) for branch in schema.get(key) or ()]:
            merged = _all_of(_any_of(branches), merged)
            left_out[key] = list(map(_outline, branches))
    return noting(merged, left_out)


def with_items(schema: Json) -> Json:
    """OpenAI and Gemini refuse an array with no `items`, which is how a tuple is written."""
    if not isinstance(schema, dict):
        return schema
    schema, kind = map_inner(schema, with_items), schema.get("type")
    if "array" not in (kind if isinstance(kind, list) else [kind]):
        return schema
    if isinstance(schema.get("items"), list):  # A tuple, as draft 7 wrote it.
        schema["prefixItems"] = schema.pop("items")
    if not isinstance(schema.get("items"), dict):
        places = schema.get("prefixItems") or []
        fixed = schema.get("items") is False or schema.get("maxItems") == len(places)
        schema["items"] = either(places) if places and fixed else {}
    return schema


def either(schemas: list[Json]) -> Json:
    distinct = list({ordered_json(schema): schema for schema in schemas}.values())
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def _target(reference: Json, root: Json) -> dict[str, Json] | None:
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    try:
        for step in unquote(reference[2:]).split("/"):
            name = step.replace("~1", "/").replace("~0", "~")
            root = root[int(name)] if isinstance(root, list) else root[name]
    except (LookupError, TypeError, ValueError):
        return None
    return root if isinstance(root, dict) else None


def _all_of(inner: dict[str, Json], outer: dict[str, Json]) -> dict[str, Json]:
    both = inner | outer
    if "properties" in inner and "properties" in outer:
        both["properties"] = properties = dict(outer["properties"])
        for name, schema in inner["properties"].items():
            own = properties.setdefault(name, schema)
            if isinstance(own, dict) and isinstance(schema, dict) and "type" not in own:
                properties[name] = schema | own
    if "required" in inner and "required" in outer:
        both["required"] = list(dict.fromkeys(outer["required"] + inner["required"]))
    return both


def _any_of(branches: list[dict[str, Json]]) -> dict[str, Json]:
    choices: dict[str, list[Json]] = {}
    for branch in branches:
        for name, schema in branch.get("properties", {}).items():
            choices.setdefault(name, []).append(schema)
    required = [name for name in choices if all(name in b.get("required", ()) for b in branches)]
    merged = {"properties": {name: either(schemas) for name, schemas in choices.items()}}
    return merged | ({"required": required} if required else {})


def _outline(branch: dict[str, Json]) -> dict[str, Json]:
    """What tells a branch from the others: the fields that it needs, and its fixed values."""
    fixed = {
        name: {key: schema[key]}
        for name, schema in branch.get("properties", {}).items()
        for key in ("const", "enum")
        if isinstance(schema, dict) and key in schema
    }
    return {"required": branch.get("required", [])} | ({"properties": fixed} if fixed else {})
