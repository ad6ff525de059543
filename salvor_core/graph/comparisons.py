"""Comparing two JSON values, and telling when the result would mislead."""

import math
import operator
import re
from collections.abc import Callable
from decimal import Decimal

from ..values import Json, same_json
from .paths import MISSING

COMPARISONS: dict[str, Callable[[Json, Json], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
ORDERINGS = ("<", "<=", ">", ">=")

_KINDS: dict[type, str] = {int: "number", float: "number", str: "text", bool: "boolean"}
_NUMERAL = re.compile(r"\s*[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,6})?\s*")
_BOOLEAN_WORDS = ("true", "false", "yes", "no")
_USE_NUMBERS = "have the node before it return an int or a float (a Decimal is recorded as text)"


def compare(left: Json, comparison: str, right: Json) -> bool:
    """False if a value is missing, or if the two have no order."""
    if left is MISSING or right is MISSING:
        return False
    kinds = {type(left), type(right)}
    if kinds == {int, float}:
        return COMPARISONS[comparison](_double(left), _double(right))
    if kinds in ({int}, {float}, {str}):
        return COMPARISONS[comparison](left, right)
    return comparison in ("==", "!=") and same_json(left, right) == (comparison == "==")


def is_scalar(value: Json) -> bool:
    return type(value) in _KINDS


def spells_scalar(text: str) -> bool:
    """Whether text could be a number or a boolean that was put in quotes."""
    return bool(_NUMERAL.fullmatch(text)) or text.casefold() in _BOOLEAN_WORDS


def mismatch(left: Json, comparison: str, right: Json) -> str | None:
    """Why `compare` would mislead about two scalars, and what to do; or None."""
    first, second = _KINDS[type(left)], _KINDS[type(right)]
    if first != second:
        advice = _USE_NUMBERS if "boolean" not in (first, second) else "give both sides one type"
        return f"that compares {_a(first)} with {_a(second)}; {advice}"
    if comparison not in ORDERINGS or first == "number":
        return None
    if first == "boolean":
        return "booleans have no order; test with `==`"
    if _NUMERAL.fullmatch(left) and _NUMERAL.fullmatch(right):
        holds = COMPARISONS[comparison]
        if holds(left, right) != holds(Decimal(left), Decimal(right)):
            return f"these are ordered one way as text and another as numbers; {_USE_NUMBERS}"
    return None


def _a(kind: str) -> str:
    return kind if kind == "text" else f"a {kind}"


def _double(number: float) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf
