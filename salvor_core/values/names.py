"""Keys of an input that its reader would ignore, though somebody meant them."""

from .canonical import Json
from .schema import SchemaViolation, Violation


def check_names(input: Json, schema: Json, exact: bool, subject: str) -> None:
    """With `exact`, raise `SchemaViolation` for each key that `schema` does not list."""
    if not (exact and isinstance(input, dict) and isinstance(schema, dict)):
        return
    if "properties" in schema and not schema.get("additionalProperties"):
        unknown = [key for key in input if key not in schema["properties"]]
        if unknown:
            raise SchemaViolation(subject, [Violation(f"$.{k}", "unknown name") for k in unknown])
