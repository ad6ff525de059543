"""Makes a JSON Schema from a Python type, in one fixed shape.

These schemas enter agent hashes, so any change to what this module writes changes the hash of
installed agents. docs/reference/tools.md describes the shape, and literal tests pin it.
"""

import inspect
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .canonical import Json, encode
from .form_readers import form_of_type

_SCALARS = {
    str: ("str", "string"),
    int: ("int", "integer"),
    float: ("float", "number"),
    bool: ("bool", "boolean"),
    types.NoneType: ("none", "null"),
}

# Only listed keywords are kept, so whatever a later pydantic adds is left out.
_VALUES = {
    *("type", "enum", "default", "description", "examples", "format", "pattern", "required"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "uniqueItems"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
}
_SCHEMAS = {"items", "additionalProperties", "propertyNames", "not"}
_SCHEMA_LISTS = {"anyOf", "allOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties"}


class Plain(NamedTuple):
    """A type that is JSON already, and so needs none of pydantic's slow start-up."""

    core: Any  # For pydantic_core.
    schema: Json


def plain_type(hint: Any) -> Plain | None:
    """Scalars, and lists, text-keyed dicts and optionals of them. Other types give None."""
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any or hint is object:
        return Plain({"type": "any"}, {})
    if type(hint) is type and hint in _SCALARS:
        return Plain({"type": _SCALARS[hint][0]}, {"type": _SCALARS[hint][1]})
    if origin is list and (item := plain_type(arguments[0] if arguments else Any)):
        core = {"type": "list", "items_schema": item.core}
        return Plain(core, {"type": "array", "items": item.schema})
    key, value = arguments if len(arguments) == 2 else (str, Any)
    if origin is dict and key is str and (item := plain_type(value)):
        core = {"type": "dict", "values_schema": item.core}
        return Plain(core, {"type": "object", "additionalProperties": item.schema})
    if origin in (typing.Union, types.UnionType) and types.NoneType in (key, value):
        item = plain_type(value if key is types.NoneType else key)
        if item:
            core = {"type": "nullable", "schema": item.core}
            return Plain(core, {"anyOf": [item.schema, {"type": "null"}]})
    return None


def pydantic_schema(adapter: Any, notes_of: Callable[[type], dict[str, str]]) -> Json:
    """What a `TypeAdapter` says of its type, less the patterns that vary between releases.

    `notes_of` gives descriptions for those fields of a class that have none of their own.
    """
    from pydantic.json_schema import GenerateJsonSchema

    def with_notes(generated: Json, core: Any) -> Json:
        if "cls" in core and (notes := notes_of(core["cls"])):
            properties = generated.get("properties", {})
            for field in form_of_type(core).members[0].fields or ():
                key = next((key for key in field.spellings if key in properties), None)
                if key is not None and field.name in notes:
                    properties[key].setdefault("description", notes[field.name])
        return generated

    class Generator(GenerateJsonSchema):
        ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

        def decimal_schema(self, schema: Any) -> Json:
            number, *_ = super().decimal_schema(schema)["anyOf"]
            return {"anyOf": [number, {"type": "string"}]}

        def typed_dict_schema(self, schema: Any) -> Json:
            return with_notes(super().typed_dict_schema(schema), schema)

        def model_schema(self, schema: Any) -> Json:
            return with_notes(super().model_schema(schema), schema)

        def dataclass_schema(self, schema: Any) -> Json:
            return with_notes(super().dataclass_schema(schema), schema)

    return adapter.json_schema(schema_generator=Generator)


def clean_text(text: str) -> str:
    """A docstring that reads the same whether or not the compiler stripped its indentation."""
    return "\n".join(line.rstrip() for line in inspect.cleandoc(text).splitlines()).strip()


def reshape(schema: Json) -> Json:
    """Put a generated schema into our shape."""
    shaper = _Shaper(schema.get("$defs", {}))
    shaped = shaper.shape(schema, inline=True)
    return shaped | ({"$defs": shaper.kept} if shaper.kept else {})


class _Shaper:
    def __init__(self, definitions: dict[str, Json]) -> None:
        self.definitions = {f"#/$defs/{name}": body for name, body in definitions.items()}
        self.links = {ref: set(_references(body)) for ref, body in self.definitions.items()}
        self.names: dict[str, str] = {}
        self.kept: dict[str, Json] = {}

    def shape(self, schema: Json, inline: bool = False) -> Json:
        if not isinstance(schema, dict):
            return {} if schema else False
        schema = dict(schema)
        shaped: dict[str, Json] = {}
        if len(schema.get("allOf", ())) == 1:
            schema = schema.pop("allOf")[0] | schema
        if reference := schema.pop("$ref", None):
            if inline or not self._is_recursive(reference):
                return self.shape(self.definitions[reference] | schema, inline)
            shaped["$ref"] = self._keep(reference)
        if "const" in schema:
            schema["enum"] = [schema["const"]]
        if "oneOf" in schema:
            schema["anyOf"] = schema["oneOf"]
        for keyword, value in sorted(schema.items()):
            if keyword in _VALUES:
                shaped[keyword] = value
            elif keyword in _SCHEMAS and (inner := self.shape(value)) != {}:
                shaped[keyword] = inner
            elif keyword in _SCHEMA_LISTS:
                shaped[keyword] = [self.shape(item) for item in value]
            elif keyword in _SCHEMA_MAPS:
                # Recursive types are numbered as they are met, and the numbers are hashed. So the
                # fields are visited by name, and then put back in their own order.
                parts = {name: self.shape(value[name]) for name in sorted(value)}
                shaped[keyword] = {name: parts[name] for name in value}
        return _settle(shaped)

    def _keep(self, reference: str) -> str:
        if reference not in self.names:
            name = self.names[reference] = f"type{len(self.names) + 1}"
            self.kept[name] = self.shape(self.definitions[reference])
        return f"#/$defs/{self.names[reference]}"

    def _is_recursive(self, reference: str) -> bool:
        reached, frontier = set(), self.links[reference]
        while frontier:
            reached |= frontier
            frontier = {far for near in frontier for far in self.links.get(near, ())} - reached
        return reference in reached


def _references(value: Json) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("$ref"), str):
        yield value["$ref"]
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _references(item)


def _settle(schema: dict[str, Json]) -> Json:
    """Sort what has no order of its own: `typing` hands back whichever spelling it saw first."""
    if "anyOf" in schema:
        flat = [o for s in schema.pop("anyOf") for o in (s["anyOf"] if [*s] == ["anyOf"] else [s])]
        options = _sorted_set(flat)
        if {} not in options:
            schema["anyOf"] = sorted(options, key=lambda option: option == {"type": "null"})
    if "enum" in schema:
        schema["enum"] = _sorted_set(schema["enum"])
    if schema.get("uniqueItems") and isinstance(schema.get("default"), list):
        schema["default"] = _sorted_set(schema["default"])
    if "description" in schema:
        schema["description"] = clean_text(schema["description"])
    if not schema.get("required"):
        schema.pop("required", None)
    return schema


def _sorted_set(values: list[Json]) -> list[Json]:
    return [value for _, value in sorted({encode(value): value for value in values}.items())]
