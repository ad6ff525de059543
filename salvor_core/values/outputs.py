"""A recorded output, read back as the type that its function is declared to return."""

import sys
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, TypeVar

from .canonical import Json
from .errors import InvalidValue
from .forms import UNTYPED, Form
from .schema import SchemaViolation, Violation, json_path
from .secrets import refuse_secret_type
from .typed import Typed

T = TypeVar("T")


class FieldNotRecorded(SchemaViolation):
    """An output cannot be rebuilt, because its type left a field out of the log."""


class TypedOutput(Typed[T]):
    """The type of an output. Its JSON came from an instance, so it has serialization aliases."""

    _written = True

    @cached_property
    def withheld(self) -> list[str]:
        """The names and aliases of the type's excluded fields, at any depth."""
        if "pydantic" not in sys.modules:  # Then nothing is excluded, and importing it is slow.
            return []
        fields = [f for form in self._readable.within for f in form.fields or () if f.excluded]
        return list(dict.fromkeys(name for f in fields for name in (f.name, *f.spellings)))

    def refuse_secrets(self, subject: str) -> None:
        refuse_secret_type(self.annotation, self._scope, subject, output=True)

    def parse(self, value: Json, subject: str = "the value") -> T:
        """Raises `FieldNotRecorded` for an excluded field, whose default would mislead."""
        for path, form, _, found in self.form.objects(value, True) if self.withheld else ():
            for each in form.fields or ():
                if each.excluded and each not in found:
                    problem = (
                        "this field is excluded, so its value was not recorded. Remove `exclude`"
                        ' from the field, or read the rest as JSON, as in `run.status["output"]`'
                    )
                    place = json_path((*path, each.name))
                    raise FieldNotRecorded(subject, [Violation(place, problem)])
        return super().parse(value, subject)

    def build(self, value: Json, subject: str) -> Any:
        """Like `parse`, but a value stays as it is if the hint is plain JSON or unreadable."""
        return value if self._readable is UNTYPED else self.parse(value, subject)

    @cached_property
    def _readable(self) -> Form:
        with suppress(InvalidValue):
            return UNTYPED if self._plain or self.annotation is None else self.form
        return UNTYPED


def parse_as(hint: Any, output: Json, subject: str) -> Any:
    """An output as its declared type, or `SchemaViolation` if that cannot be built."""
    try:
        typed = _typed_output(hint)
    except TypeError:  # The hint cannot be hashed.
        typed = TypedOutput(hint)
    return typed.build(output, subject)


@lru_cache(maxsize=1024)
def _typed_output(hint: Any) -> TypedOutput[Any]:
    return TypedOutput(hint)
