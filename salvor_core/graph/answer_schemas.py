"""What the schema of an answer asks for, read through `$ref` and the combinators."""

from collections.abc import Iterator
from urllib.parse import unquote

from ..values import Json

_ANNOTATIONS = {"title", "description", "$schema", "$id", "$comment", "default", "examples"}
_TYPE_NAMES: dict[type, str] = {bool: "boolean", dict: "object", type(None): "null"}


class AnswerSchema:
    """`keys` has each key that the schema mentions, with the schemas that describe its value."""

    def __init__(self, schema: Json) -> None:
        self._root = schema
        self._parts = list(self._walk(schema, set()))
        self.keys: dict[str, list[Json]] = {}
        for part in self._parts:
            for key in _mentioned(part):
                self.keys.setdefault(key, []).append(part.get("properties", {}).get(key, True))

    @property
    def is_open(self) -> bool:
        """Whether it asks for nothing in particular."""
        return all(
            keyword in _ANNOTATIONS
            or (keyword, value) in (("type", "object"), ("additionalProperties", True))
            or (keyword in ("properties", "required") and not value)
            for part in self._parts
            for keyword, value in part.items()
        )

    @property
    def types(self) -> set[str]:
        """The types that it names for the answer as a whole."""
        return self.types_of()

    @property
    def takes_objects(self) -> bool:
        return not self.types or "object" in self.types

    def requires(self, key: str) -> bool:
        return any(key in _required(part) for part in self._parts)

    def types_of(self, key: str | None = None) -> set[str]:
        return {name for part in self._describing(key) for name in _types(part)}

    def choices(self, key: str | None = None) -> list[str]:
        """The texts that it offers for this key, or for the answer as a whole."""
        offered = (value for part in self._describing(key) for value in _values(part))
        return [value for value in offered if isinstance(value, str)]

    def types_otherwise(self, key: str) -> bool:
        """Whether it gives this key a type, and never that of a boolean."""
        return bool(types := self.types_of(key)) and "boolean" not in types

    def always_mentions(self, key: str) -> bool:
        """False if it offers a kind of object that has nothing to do with this key."""

        def mentions(schema: Json) -> bool:
            return any(key in _mentioned(part) for part in self._walk(schema, set()))

        choices = (part.get(word, ()) for part in self._parts for word in ("anyOf", "oneOf"))
        return key in self.keys and all(
            mentions(choice) or (isinstance(choice, dict) and _rules_out_objects(choice))
            for offered in choices
            if any(map(mentions, offered))
            for choice in offered
        )

    def _describing(self, key: str | None) -> list[dict[str, Json]]:
        if key is None:
            return self._parts
        return [part for schema in self.keys.get(key, ()) for part in self._walk(schema, set())]

    def _walk(self, schema: Json, seen: set[int]) -> Iterator[dict[str, Json]]:
        """This schema, and every other that describes the same value."""
        if not isinstance(schema, dict) or id(schema) in seen:
            return
        seen.add(id(schema))
        yield schema
        inner = [self._target(schema.get("$ref")), *map(schema.get, ("if", "then", "else"))]
        inner += [each for word in ("allOf", "anyOf", "oneOf") for each in schema.get(word, ())]
        for each in inner:
            yield from self._walk(each, seen)

    def _target(self, reference: Json) -> Json:
        if not isinstance(reference, str) or not reference.startswith("#/"):
            return None
        target = self._root
        for step in unquote(reference[2:]).split("/"):
            if isinstance(target, list):
                target = {str(index): each for index, each in enumerate(target)}
            if not isinstance(target, dict):
                return None
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        return target


def _mentioned(part: dict[str, Json]) -> list[str]:
    return [*part.get("properties", ()), *_required(part)]


def _required(part: dict[str, Json]) -> list[str]:
    return required if isinstance(required := part.get("required"), list) else []


def _values(part: dict[str, Json]) -> list[Json]:
    return [part["const"]] if "const" in part else list(part.get("enum", ()))


def _types(part: dict[str, Json]) -> set[str]:
    named = part.get("type", [])
    listed = {_TYPE_NAMES.get(type(value), "other") for value in _values(part)}
    return listed | ({named} if isinstance(named, str) else set(map(str, named)))


def _rules_out_objects(part: dict[str, Json]) -> bool:
    return bool(types := _types(part)) and "object" not in types
