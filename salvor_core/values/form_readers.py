"""Builds a `Form` from pydantic's core schema of a Python type, or from a JSON Schema."""

import dataclasses
from enum import Enum
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from .canonical import Json, decode, serialize
from .forms import ABSENT, UNTYPED, Field, Form, Path, value_at


def form_of_type(core_schema: Any) -> Form:
    return _CoreReader().read(core_schema, {})


def form_of_schema(schema: Json) -> Form:
    return _read_schema(serialize(schema))


class _CoreReader:
    def __init__(self) -> None:
        self._references: dict[str, Form] = {}

    def read(self, schema: Any, config: Any) -> Form:
        form = self._read(schema, schema.get("config", config))
        if "ref" in schema:
            self._references.setdefault(schema["ref"], Form()).options = [form]
        return form

    def _read(self, schema: Any, config: Any) -> Form:
        def inner(key: str) -> Form:
            return self.read(schema[key], config) if schema.get(key) else UNTYPED

        match kind := schema["type"]:
            case "any":
                return UNTYPED
            case "definitions":
                for definition in schema["definitions"]:
                    self.read(definition, config)
            case "definition-ref":
                return self._references.setdefault(schema["schema_ref"], Form())
            case "model" | "dataclass" if not schema.get("root_model"):
                form = inner("schema")
                for member in form.members:
                    if member.fields is not None:
                        member.cls = schema["cls"]
                        member.derived |= _set_after_init(member.cls)
                        member.custom = bool(schema.get("custom_init"))
                return form
            case "model-fields" | "typed-dict" | "dataclass-args":
                return self._object(schema, config)
            case "union" | "tagged-union":
                choices = (
                    schema["choices"].values() if kind == "tagged-union" else schema["choices"]
                )
                members = (each[0] if isinstance(each, tuple) else each for each in choices)
                return Form(options=[self.read(member, config) for member in members])
            case "literal":
                expected = schema["expected"]
                return Form(choices=[e.value if isinstance(e, Enum) else e for e in expected])
            case "tuple":
                items = [self.read(item, config) for item in schema["items_schema"]]
                return Form(first_items=items, item=items[-1] if items else None)
            case "named-tuple":
                return Form(first_items=[self.read(f["schema"], config) for f in schema["fields"]])
            case "list" | "set" | "frozenset" | "deque" | "generator":
                return Form(item=inner("items_schema"))
            case "json-or-python":
                return inner("json_schema")
            case "lax-or-strict":
                return inner("lax_schema")
            case "chain":
                return self.read(schema["steps"][0], config)
            case "function-before" | "function-wrap":
                return Form(options=[inner("schema")], custom=True)
            case "json":
                return Form()
        if kind == "dict" or "values_schema" in schema:
            return Form(rest=inner("values_schema"))
        return inner("schema") if "schema" in schema else Form()

    def _object(self, schema: Any, config: Any) -> Form:
        listed = schema["fields"]
        is_dataclass = isinstance(listed, list)
        computed = schema.get("computed_fields") or ()
        form = Form(derived={each.get("alias") or each["property_name"] for each in computed})
        form.fields = []
        for name, each in ({f["name"]: f for f in listed} if is_dataclass else listed).items():
            writes = [each.get("serialization_alias") or name]
            if is_dataclass and name not in writes:
                writes.append(name)  # Outside a model, a plain dataclass knows nothing of aliases.
            if each.get("init") is False:
                form.derived.update(writes)
                continue
            inner = each["schema"]
            required = each.get("required", True) and inner["type"] != "default"
            reads = _reads(name, each.get("validation_alias"), config)
            made = inner.get("default_factory", list) not in (list, dict, set, tuple)
            part = self.read(inner, config)
            form.fields.append(Field(name, part, reads, writes, required, _is_excluded(each), made))
        if (schema.get("extra_behavior") or config.get("extra_fields_behavior")) == "allow":
            extras = schema.get("extras_schema")
            form.rest = self.read(extras, config) if extras else UNTYPED
        return form


def _set_after_init(cls: Any) -> set[str]:
    """A dataclass's `init=False` fields. The core schema omits those that have no default."""
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return {field.name for field in fields if not field.init}


def _reads(name: str, alias: Any, config: Any) -> list[Path]:
    if alias is None or config.get("validate_by_alias") is False:
        return [(name,)]
    choices: Any = [[alias]] if isinstance(alias, str) else alias
    paths = [tuple(path) for path in (choices if isinstance(choices[0], list) else [choices])]
    return [*paths, (name,)] if config.get("validate_by_name") else paths


def _is_excluded(field: Any) -> bool:
    """Whether serializing may lose this field's value.

    An `exclude_if` that matches the default is assumed to lose nothing, because validation puts
    the default back.
    """
    condition, inner = field.get("serialization_exclude_if"), field["schema"]
    if field.get("serialization_exclude") or condition is None:
        return bool(field.get("serialization_exclude"))
    try:
        return not condition(inner["default"] if "default" in inner else inner["default_factory"]())
    except Exception:
        return True


@lru_cache(maxsize=1024)
def _read_schema(text: bytes) -> Form:
    try:
        return _SchemaReader(decode(text)).form
    except (TypeError, AttributeError, RecursionError):  # Validation reports a malformed schema.
        return UNTYPED


class _SchemaReader:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._known: dict[tuple[int, ...], Form] = {}
        self.form = self._read([root])

    def _read(self, schemas: list[Json]) -> Form:
        """The form of a value that must fit all of `schemas`."""
        key = tuple(map(id, schemas))
        if key not in self._known:
            self._known[key] = form = Form()  # Stored first, since its parts may refer to it.
            parts = self._parts(schemas)
            unions = [part[k] for part in parts for k in ("anyOf", "oneOf") if part.get(k)]
            if len(unions) == 1 and not any("properties" in part for part in parts):
                form.options = [self._read([option]) for option in unions[0]]
            else:
                form.options = [self._merge(self._parts(schemas, ("anyOf", "oneOf")))]
        return self._known[key]

    def _parts(self, schemas: list[Json], also: tuple[str, ...] = ()) -> list[Json]:
        """These schemas, and those that they bring in through `allOf`, `$ref` and the like."""
        parts: dict[int, Json] = {}
        pending = list(schemas)
        while pending:
            part = pending.pop(0)
            if isinstance(part, dict) and id(part) not in parts:
                parts[id(part)] = part
                pending += [each for key in ("allOf", *also) for each in part.get(key, ())]
                pending += [part.get("then"), part.get("else"), self._target(part.get("$ref"))]
                pending += part.get("dependentSchemas", {}).values()
        return list(parts.values())

    def _target(self, reference: str | None) -> Json:
        if reference is None:
            return None
        steps = unquote(reference).split("/")
        path = tuple(step.replace("~1", "/").replace("~0", "~") for step in steps[1:])
        target = value_at(self._root, path) if steps[0] == "#" else ABSENT
        return _ANY_KEYS if target is ABSENT else target

    def _merge(self, parts: list[Json]) -> Form:
        form, properties = Form(), dict[str, list[Json]]()
        required = [name for part in parts for name in part.get("required", ())]
        for part in parts:
            for name, schema in part.get("properties", {}).items():
                properties.setdefault(name, []).append(schema)
            if others := part.get("additionalProperties", part.get("unevaluatedProperties")):
                form.rest = self._read([others])
            if others == {} or part.get("patternProperties"):
                form.rest = UNTYPED
            if isinstance(items := part.get("items"), dict):
                form.item = self._read([items])
            form.first_items += [self._read([item]) for item in part.get("prefixItems", ())]
            form.choices = [part["const"]] if "const" in part else part.get("enum", form.choices)
        closed = any(part.get("additionalProperties") is False for part in parts)
        # Empty `properties` mean no arguments at the top, and any object further in.
        listed = any(part is self._root and "properties" in part for part in parts)
        if properties or closed or listed:
            form.fields = [
                Field(
                    name, self._read(properties.get(name, [])), [(name,)], [name], name in required
                )
                for name in dict.fromkeys([*properties, *required])
            ]
        elif form.rest is None and any(part.get("type") == "object" for part in parts):
            form.rest = UNTYPED
        return form if any(parts) else UNTYPED


_ANY_KEYS = {"additionalProperties": True}  # For a reference that is not followed here.
