"""Providers take only objects as a tool's input, so any other value travels inside one."""

from ..values import Json


def object_schema(schema: Json) -> Json:
    """The schema to show the model."""
    if _describes_object(schema):
        return {"type": "object", **schema}
    wrapper = {"type": "object", "properties": {"value": schema}, "required": ["value"]}
    if isinstance(schema, dict) and "$defs" in schema:  # References start from the new root.
        inner = {key: value for key, value in schema.items() if key != "$defs"}
        return {**wrapper, "properties": {"value": inner}, "$defs": schema["$defs"]}
    return wrapper


def unwrap_input(input: Json, schema: Json) -> Json:
    """What the model meant by `input`, having been shown `object_schema(schema)`."""
    wrapped = isinstance(input, dict) and set(input) == {"value"}
    return input["value"] if wrapped and not _describes_object(schema) else input


def _describes_object(schema: Json) -> bool:
    if not isinstance(schema, dict):
        return False
    return bool(schema.get("type", "object" if "properties" in schema else None) == "object")
