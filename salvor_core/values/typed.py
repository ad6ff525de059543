"""A Python type as the log sees it: a JSON Schema, and a way from JSON back to the type."""

from functools import cached_property
from typing import Any, Generic, TypeVar

from pydantic_core import ValidationError

from .canonical import Json, encode
from .schema import MAX_VIOLATIONS, SchemaViolation, Violation, json_path

T = TypeVar("T")


class Typed(Generic[T]):
    """Any type that pydantic can validate. Nothing is built until it is needed."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation

    @cached_property
    def schema(self) -> Json:
        return self._adapter.json_schema()

    def parse(self, value: Json, subject: str = "the value") -> T:
        """Build the type from recorded JSON, or raise `SchemaViolation`."""
        try:
            parsed: T = self._adapter.validate_json(encode(value))
        except ValidationError as error:
            found = [Violation(json_path(e["loc"]), e["msg"]) for e in error.errors()]
            raise SchemaViolation(subject, found[:MAX_VIOLATIONS]) from None
        return parsed

    @cached_property
    def _adapter(self) -> Any:
        from pydantic import TypeAdapter

        return TypeAdapter(self.annotation)
