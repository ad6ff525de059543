"""A Python type as the log sees it: a JSON Schema, and a way from JSON back to the type."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from functools import cached_property, lru_cache
from typing import Any, Generic, TypeVar

from pydantic_core import ErrorDetails, SchemaValidator, ValidationError

from .canonical import Json, clone, serialize_recorded, to_json
from .display import brief, brief_json
from .errors import InvalidValue
from .form_readers import form_of_type
from .forms import ABSENT, UNTYPED, Form, Path, put_at, value_at
from .hints import NO_SCOPE, Scope, field_notes, note_in, with_lists
from .intact import Comparison
from .names import refuse, stray_keys
from .schema import MAX_VIOLATIONS, SchemaViolation, Violation, json_path
from .secrets import refuse_secret_type
from .shapes import Plain, clean_text, plain_type, pydantic_schema, reshape
from .shown import spell_out
from .typed_dicts import admit_typed_dicts, make_typed_dict

T = TypeVar("T")


class Typed(Generic[T]):
    """Any type that pydantic can validate. Nothing is built until it is needed.

    A value must be of the JSON type that the schema names: `5.0` is an integer, while `true` and
    `"5"` are not. What an instance writes is read back, even where that is not what the schema
    describes: serialization aliases are followed, and computed fields are dropped.
    """

    _written = False  # Whether values are known to come from an instance.

    def __init__(self, annotation: Any, scope: Scope = NO_SCOPE) -> None:
        self.annotation, self._scope = annotation, scope

    @cached_property
    def schema(self) -> Json:
        return self._make_schema(lambda cls: {})

    def schema_with_notes(self) -> Json:
        """Like `schema`, with `Annotated` text as the description of what has no other."""
        schema = self._make_schema(lambda cls: field_notes(cls, self._scope))
        if not self._plain and (note := note_in(self.annotation)):
            schema.setdefault("description", clean_text(note))
        return schema

    @cached_property
    def form(self) -> Form:
        return form_of_type(self._plain.core if self._plain else self._adapter.core_schema)

    def refuse_secrets(self, subject: str) -> None:
        refuse_secret_type(self.annotation, self._scope, subject)

    def check_names(self, value: Json, exact: bool, subject: str, form: Form | None = None) -> None:
        """Raise `SchemaViolation` for near misses, and with `exact` for all ignored keys."""
        form = form or self.form
        found = stray_keys(value, form, exact)
        refuse(subject, (each for each in found if not self._reads_anyway(value, each[0])))

    def accept(self, given: object, subject: str) -> Json:
        """The JSON to record for an input. Refuses one that would not be read back unchanged."""
        self.refuse_secrets(subject)
        value = to_json(given)
        self.check_names(value, False, subject)
        check_intact(given, value, subject, self.form, self.parse(value, subject))
        return value

    def fill_defaults(self, value: Json) -> Json | None:
        """A copy of `value` with the defaults that factories make, or None if none is missing.

        A factory may give a new id or time on each call. Recording its result means that replay
        builds the same instance.
        """
        if not self.form.makes_defaults:
            return None
        shown, filled = spell_out(self.parse(value), self.form, value), clone(value)
        for path, form, keys, found in self.form.objects(filled):
            for each in form.fields or ():
                default = value_at(shown, path + each.reads[0])
                if each.made and each not in found and default is not ABSENT:
                    put_at(keys, each.reads[0], default)
        return None if filled == value else filled

    def dump(self, instance: T) -> Json:
        """JSON with fields sorted, since no hash covers their order. Mappings keep theirs."""
        value = to_json(instance)
        for _, _, keys, _ in self.form.objects(value, written=True):
            for key in sorted(keys):
                keys[key] = keys.pop(key)
        return value

    def parse(self, value: Json, subject: str = "the value") -> T:
        """Build a fresh instance of the type from recorded JSON, or raise `SchemaViolation`."""
        if self._plain is None and self.form.writes_otherwise:
            self.form.respell(value := clone(value), self._written)
        return self.parse_literally(value, subject)

    def parse_literally(self, value: Json, subject: str = "the value") -> T:
        """Like `parse`, but with only the keys that validation itself looks for."""
        data = serialize_recorded(value)
        parsed: T
        try:
            parsed = self._validator.validate_json(data, strict=True)
        except ValidationError as strict:
            problems = [
                error for error in strict.errors(include_url=False) if not _is_whole_float(error)
            ]
            if not all(map(_may_be_spelling, problems)):
                raise _violation(subject, problems) from None
            try:
                parsed = self._validator.validate_json(data)
            except ValidationError as lax:
                raise _violation(subject, lax.errors(include_url=False)) from None
        if self._plain is None and (b"true" in data or b"false" in data):
            for path in _booleans_made_numbers(value, parsed):
                raise SchemaViolation(subject, [Violation(path, "Input should not be a boolean")])
        return parsed

    def _make_schema(self, notes_of: Callable[[type], dict[str, str]]) -> Json:
        self.refuse_secrets(self._title)
        with self._explained():
            plain = self._plain
            return to_json(
                reshape(plain.schema if plain else pydantic_schema(self._adapter, notes_of))
            )

    def _reads_anyway(self, value: Json, path: Path) -> bool:
        """Whether a `before` validator reads the key at `path`, though no field has that name.

        To find out, we put nonsense under the key and see whether the result changes.
        """
        if not any(form.custom for form in self.form.within):
            return False
        try:
            parsed = self.parse(value)
        except InvalidValue:
            # A graph has its names checked before there are values, and a real call fails anyway.
            return len(path) == 1 and self.form.opens_with_code
        spoilt = clone(value)
        for nonsense in (None, [["?"]]):
            value_at(spoilt, path[:-1])[path[-1]] = nonsense
            try:
                if self.parse(spoilt) != parsed:
                    return True
            except Exception:
                return True
        return False

    @cached_property
    def _plain(self) -> Plain | None:
        return plain_type(self.annotation)

    @cached_property
    def _validator(self) -> Any:
        return SchemaValidator(self._plain.core) if self._plain else self._adapter.validator

    @cached_property
    def _adapter(self) -> Any:
        from pydantic import TypeAdapter

        with self._explained():
            admit_typed_dicts(self.annotation, self._scope)
            adapter = TypeAdapter(with_lists(self.annotation))
            adapter.rebuild(_types_namespace=self._scope)  # Raises for a name that is not defined.
        return adapter

    @property
    def _title(self) -> str:
        return f"the type {getattr(self.annotation, '__name__', self.annotation)}"

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, NameError, RuntimeError, KeyError) as error:
            reason = str(error).partition("\n")[0].partition(". Set `arbitrary_types")[0]
            raise InvalidValue(f"{self._title} cannot be read from JSON: {reason}") from error


class TypedFields(Typed[dict[str, Any]]):
    """An object with named, typed keys, which may be any text. Other keys are dropped."""

    def __init__(
        self,
        fields: Mapping[str, Any],
        optional: Collection[str],
        title: str,
        scope: Scope = NO_SCOPE,
    ) -> None:
        self._fields, self._optional, self._name, self._scope = fields, optional, title, scope

    @cached_property
    def annotation(self) -> Any:
        return make_typed_dict("Fields", self._fields, self._optional)

    @cached_property
    def _plain(self) -> Plain | None:
        fields, properties = {}, {}
        required = [name for name in self._fields if name not in self._optional]
        for name, hint in self._fields.items():
            if (plain := plain_type(hint)) is None:
                return None
            properties[name] = plain.schema
            fields[name] = {
                "type": "typed-dict-field",
                "schema": plain.core,
                "required": name in required,
            }
        schema = {"type": "object", "properties": properties, "required": required}
        return Plain({"type": "typed-dict", "fields": fields}, schema)

    def refuse_secrets(self, subject: str) -> None:
        for name, hint in self._fields.items():
            refuse_secret_type(hint, self._scope, f"{subject}, `{name}`,")

    @property
    def _title(self) -> str:
        return self._name


def to_input(given: object, subject: str) -> Json:
    """Like `to_json`, for a value that code will act on, so that none of it may be lost."""
    value = to_json(given)
    check_intact(given, value, subject)
    return value


def check_intact(
    given: object, value: Json, subject: str, form: Form = UNTYPED, parsed: Any = ABSENT
) -> None:
    """Raise `SchemaViolation`, naming each part of `given` that its JSON, `value`, has changed.

    `parsed` is the object that the receiver built from the JSON. Leave it out if it takes JSON.
    """
    if not is_plain(given, value):
        comparison = Comparison(_rebuild, python=parsed is not ABSENT)
        refuse(subject, comparison.changes(given, value if parsed is ABSENT else parsed, form))


def is_plain(given: object, value: Json) -> bool:
    """Whether `given` was JSON already, so that there is nothing to lose."""
    try:
        return given is value or bool(given == value)
    except Exception:
        return False


def _rebuild(instance: Any) -> Any:
    cls: Any = type(instance)
    try:
        return _typed_class(cls).parse(to_json(instance))
    except Exception:
        return ABSENT


@lru_cache(maxsize=1024)
def _typed_class(cls: Any) -> Typed[Any]:
    typed: Typed[Any] = Typed(cls)
    typed._written = True
    return typed


def _is_whole_float(error: ErrorDetails) -> bool:
    """Strict mode refuses `5.0` as an integer, though JSON Schema does not."""
    given = error["input"]
    if type(given) is not float or not given.is_integer():
        return False
    return error["type"] in ("int_type", "enum", "literal_error")


def _may_be_spelling(error: ErrorDetails) -> bool:
    """Whether lax mode can be left to judge, because it would not change the JSON type.

    Strict mode also complains about the other members of a union, and about dates, tuples and
    the like once a `before` validator has turned the JSON into Python objects.
    """
    given, kind = error["input"], error["type"]
    if isinstance(given, str):
        return kind not in ("int_type", "float_type", "bool_type")
    if type(given) is float:
        return not kind.startswith(("date", "time")) and (
            kind != "bool_type" or given not in (0, 1)
        )
    return not isinstance(given, int)


def _booleans_made_numbers(given: Json, parsed: Any, path: str = "$") -> Iterator[str]:
    """Even strict mode takes `true` for the 1 of an enum or a `Literal`."""
    if isinstance(given, bool):
        number = parsed.value if isinstance(parsed, Enum) else parsed
        if type(number) in (int, float) and number == given:
            yield brief(path, 200)
    elif isinstance(given, list) and isinstance(parsed, list | tuple):
        for index, pair in enumerate(zip(given, parsed, strict=False)):
            yield from _booleans_made_numbers(*pair, f"{path}[{index}]")
    elif isinstance(given, dict):
        fields = parsed if isinstance(parsed, dict) else getattr(parsed, "__dict__", {})
        for key, item in given.items():
            yield from _booleans_made_numbers(item, fields.get(key), f"{path}.{key}")


def _violation(subject: str, errors: list[ErrorDetails]) -> SchemaViolation:
    found = []
    for error in errors[:MAX_VIOLATIONS]:
        given = error["input"]
        scalar = given is None or isinstance(given, str | int | float)
        got = f", got {brief_json(given, 40)}" if scalar else ""
        found.append(Violation(brief(json_path(error["loc"]), 200), error["msg"] + got))
    return SchemaViolation(subject, found)
