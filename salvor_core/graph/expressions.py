"""The expression language of branch cases and `stop_when`. Evaluation never fails."""

import math
import operator
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from ..values import Json, same_json
from .paths import KEYWORDS, MISSING, Path, Tokens

_COMPARISONS: dict[str, Callable[[Json, Json], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_BINDING = {"(": 0, "||": 1, "&&": 2, "!": 3}


class _Test(NamedTuple):
    left: Json  # A `Path` or a literal.
    comparison: str | None = None
    right: Json = None


class Expression:
    """Tests and operators in postfix order, so that no depth of brackets needs recursion."""

    def __init__(self, postfix: list[_Test | str]) -> None:
        self._postfix = postfix
        tests = [entry for entry in postfix if isinstance(entry, _Test)]
        self.paths = [side for test in tests for side in test if isinstance(side, Path)]

    def holds(self, value: Json, name: str | int | None = None) -> bool:
        """Evaluate on `value`. One that is not an object can also be read under `name`."""
        named = value if name is None or isinstance(value, dict) else {name: value}

        def read(side: Json) -> Json:
            return side.read(value if side.rooted else named) if isinstance(side, Path) else side

        stack: list[bool] = []
        for entry in self._postfix:
            if isinstance(entry, str):
                top = stack.pop()
                if entry == "!":
                    stack.append(not top)
                else:
                    stack[-1] = (stack[-1] and top) if entry == "&&" else (stack[-1] or top)
            elif entry.comparison is None:
                stack.append(read(entry.left) is True)
            else:
                stack.append(compare(read(entry.left), entry.comparison, read(entry.right)))
        return stack[0]


def compare(left: Json, comparison: str, right: Json) -> bool:
    if left is MISSING or right is MISSING:
        return False
    kinds = {type(left), type(right)}
    if kinds == {int, float}:
        return _COMPARISONS[comparison](_double(left), _double(right))
    if kinds in ({int}, {float}, {str}):
        return _COMPARISONS[comparison](left, right)
    return comparison in ("==", "!=") and same_json(left, right) == (comparison == "==")


@lru_cache(maxsize=4096)
def parse_expression(source: str) -> Expression:
    """The expression, or `ExpressionError`."""
    tokens = Tokens(source)
    postfix: list[_Test | str] = []
    pending: list[str] = []

    def flush(binding: int) -> None:
        while pending and _BINDING[pending[-1]] >= binding:
            postfix.append(pending.pop())

    while True:
        while tokens.text in ("!", "("):
            pending.append(tokens.take())
        left = _operand(tokens)
        compared = tokens.text in _COMPARISONS
        postfix.append(_Test(left, tokens.take(), _operand(tokens)) if compared else _Test(left))
        while "(" in pending and tokens.accept(")"):
            flush(1)
            pending.pop()
        if tokens.text not in ("&&", "||"):
            break
        flush(_BINDING[tokens.text])
        pending.append(tokens.take())
    flush(1)
    if pending or tokens.kind != "end":
        raise tokens.expected("`&&`, `||` or " + ("`)`" if pending else "the end"))
    return Expression(postfix)


def _operand(tokens: Tokens) -> Json:
    if tokens.kind in ("number", "string") or tokens.text in KEYWORDS:
        return tokens.literal()
    return tokens.path("a path or a value")


def _double(number: float) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf
