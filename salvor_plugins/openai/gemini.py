"""Tool schemas in the subset of OpenAPI that Gemini takes. The rest is said in descriptions."""

from salvor_core import Json

from ..providers.schemas import either, inlined, map_inner, merge_branches, noting, without

_KEPT = {
    *("type", "description", "nullable", "enum", "anyOf", "default", "minimum", "maximum"),
    *("properties", "required", "minProperties", "maxProperties"),
    *("items", "minItems", "maxItems", "minLength", "maxLength", "pattern"),
}
_DROPPED = ("$schema", "$id", "$comment", "$ref", "title", "discriminator")
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


def gemini_schema(schema: dict[str, Json]) -> dict[str, Json]:
    return _convert(inlined(schema))


def _convert(given: Json) -> dict[str, Json]:
    if not isinstance(given, dict):
        return {}
    if "allOf" in given or ("properties" in given and given.keys() & {"anyOf", "oneOf"}):
        given = merge_branches(given)
    schema = without(given, *_DROPPED)
    if "$ref" in given:  # A type that holds itself.
        schema.setdefault("type", "object")
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if choices := schema.get("enum"):
        kinds = dict.fromkeys(_TYPES.get(type(choice), "object") for choice in choices)
        schema.setdefault("type", list(kinds))
    if branches := schema.pop("anyOf", None) or schema.pop("oneOf", None):
        return _union(schema, branches)
    if isinstance(schema.get("type"), list):
        about: Json = {key: schema.pop(key) for key in ("description", "default") if key in schema}
        return _union(about, [schema | {"type": kind} for kind in schema["type"]])
    return _plain(schema)


def _union(schema: dict[str, Json], branches: list[Json]) -> dict[str, Json]:
    real = [b for b in branches if not (isinstance(b, dict) and b.get("type") == "null")]
    nullable = {"nullable": True} if len(real) < len(branches) else {}
    return dict(either(list(map(_convert, real or [{}])))) | _plain(schema) | nullable


def _plain(schema: dict[str, Json]) -> dict[str, Json]:
    kept = {key: value for key, value in schema.items() if key in _KEPT and value is not None}
    if kept.get("type") != "string":  # Only text has choices.
        kept.pop("enum", None)
    elif "enum" in kept:
        kept["enum"] = [choice for choice in kept["enum"] if isinstance(choice, str)]
    if "required" in kept:
        kept["required"] = [name for name in kept["required"] if name in kept.get("properties", ())]
    left_out = {k: v for k, v in without(schema, *kept).items() if v is not None and v is not False}
    return noting(map_inner(kept, _convert), left_out)
