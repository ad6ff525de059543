"""What a JSON Schema says about a path, as far as can be told without solving it."""

from collections.abc import Iterable
from typing import Literal

from ..values import Json

_COMBINATORS = frozenset({"$ref", "anyOf", "oneOf", "allOf", "not"})


def follow(
    schema: Json, segments: Iterable[str | int]
) -> Literal["listed", "unknown", "unlisted", "forbidden"]:
    """`unlisted` is a key that `properties` leaves out; `forbidden`, one that cannot occur."""
    for segment in segments:
        if not isinstance(schema, dict) or not _COMBINATORS.isdisjoint(schema):
            return "unknown"
        container = "object" if isinstance(segment, str) else "array"
        types = schema.get("type", container)
        if container not in (types if isinstance(types, list) else [types]):
            return "unknown"
        if isinstance(segment, int):
            schema = schema.get("items")
            if isinstance(schema, list):
                schema = schema[segment] if segment < len(schema) else None
            continue
        properties = schema.get("properties")
        if not isinstance(properties, dict):
            return "unknown"
        if segment not in properties:
            if (
                "patternProperties" in schema
                or schema.get("additionalProperties", False) is not False
            ):
                return "unknown"
            return "forbidden" if "additionalProperties" in schema else "unlisted"
        schema = properties[segment]
    return "listed"
