"""Pydantic models and dataclasses, looked into without importing pydantic."""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

COLLECTIONS = (list, tuple, set, frozenset, deque)
SCALARS = frozenset({str, int, float, bool, type(None)})


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a model or a dataclass by name, with a model's extras. Else None."""
    cls = type(value)
    if hasattr(cls, "__pydantic_root_model__"):  # Every model has it, and no dataclass does.
        held, extras = vars(value), value.__pydantic_extra__ or {}
        return {name: held[name] for name in cls.__pydantic_fields__ if name in held} | extras
    if dataclasses.is_dataclass(cls):
        names = (field.name for field in dataclasses.fields(cls))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def parts_of(value: Any) -> Iterator[tuple[str, Any, Any]]:
    """What a collection, a mapping or an instance holds: the step of a path, the key, the part."""
    if isinstance(value, COLLECTIONS):
        return ((f"[{index}]", index, part) for index, part in enumerate(value))
    parts = value if isinstance(value, Mapping) else fields_of(value) or {}
    return ((f".{key}", key, part) for key, part in parts.items())


def is_root_model(value: object) -> bool:
    return getattr(type(value), "__pydantic_root_model__", False)


def is_excluded(cls: type, name: str) -> bool:
    """Whether a field is declared with `exclude=True`."""
    return bool(getattr(getattr(cls, "__pydantic_fields__", {}).get(name), "exclude", False))
