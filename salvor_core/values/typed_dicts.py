"""Letting pydantic read `typing.TypedDict` on Python 3.11, where it takes only the backport.

Such a class may be a field of a dataclass, or of itself, so a rewritten hint would not reach every
use of it. Instead the class is given pydantic's hook for custom types, which points to a twin made
with `typing_extensions`. Both are plain dicts at run time.
"""

import sys
import typing
from collections.abc import Collection, Mapping
from typing import Any, NotRequired

from typing_extensions import TypedDict

from .hints import Scope, hints_within, typed_dict_keys, with_lists

_HOOK = "__get_pydantic_core_schema__"


def make_typed_dict(name: str, keys: Mapping[str, Any], optional: Collection[str]) -> Any:
    hints = {key: with_lists(hint) for key, hint in keys.items()}
    hints |= {key: NotRequired[hints[key]] for key in hints if key in optional}
    return TypedDict(name, hints)  # type: ignore[operator]


def admit_typed_dicts(hint: Any, scope: Scope) -> None:
    """Prepare each `typing.TypedDict` within a hint."""
    if sys.version_info < (3, 12):
        for _, cls in hints_within(hint, scope):
            if typing.is_typeddict(cls):
                if not hasattr(cls, _HOOK):
                    setattr(cls, _HOOK, _Twins())
                if isinstance(twins := getattr(cls, _HOOK), _Twins):
                    twins.add_names(scope)


class _Twins:
    """The hook of one class. A generic class has a twin for each set of type arguments."""

    def __init__(self) -> None:
        self._scope: dict[str, Any] = {}
        self._made: list[tuple[Any, Any]] = []  # A type argument need not be hashable.

    def add_names(self, scope: Scope) -> None:
        self._scope = {**scope, **self._scope}

    def __call__(self, hint: Any, handler: Any) -> Any:
        # Pydantic finds the end of a recursive type by meeting the same class again.
        twin = next((twin for known, twin in self._made if known == hint), None)
        if twin is None:
            cls = typing.get_origin(hint) or hint
            twin = make_typed_dict(cls.__name__, *typed_dict_keys(hint, self._scope))
            for name in ("__doc__", "__pydantic_config__"):
                if hasattr(cls, name):
                    setattr(twin, name, getattr(cls, name))
            self._made.append((hint, twin))
        return handler.generate_schema(twin)
