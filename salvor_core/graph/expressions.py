"""The expression language of branch cases and `stop_when`.

A test that is quietly false can send a run past its review. So a run evaluates with `Checks`, and
a test that cannot be trusted raises `UnclearTest`, unless `&&` or `||` never get to it. Without
checks such a test is false, as in Salvor (Rust) and in the decisions of format-1 logs.
"""

import enum
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import NamedTuple

from ..values import InvalidValue, Json, brief_json, is_near_miss
from .comparisons import COMPARISONS, ORDERINGS, compare, is_scalar, mismatch, spells_scalar
from .findings import quote
from .paths import KEYWORDS, MISSING, Path, Tokens

_BINDING = {"(": 0, "||": 1, "&&": 2, "!": 3}


class UnclearTest(InvalidValue):
    """A test does not fit the values that it was given."""


class Checks(enum.IntEnum):
    """What is an error. Each includes those before it."""

    NONE = 0
    TYPES = 1  # Types that do not match. For `stop_when`, whose value may not be there yet.
    VALUES = 2  # Ordering what is not there, and a misspelt key. For a branch's case.
    REVIEW = 3  # A missing value where null would pass the test. For a case that leads to a gate.


class _Test(NamedTuple):
    """One comparison in an expression, or a single value that is tested for truth."""

    left: Json  # A `Path` or a literal.
    comparison: str | None = None
    right: Json = None

    @property
    def paths(self) -> list[Path]:
        return [side for side in (self.left, self.right) if isinstance(side, Path)]

    def result(self, left: Json, right: Json) -> bool:
        return left is True if self.comparison is None else compare(left, self.comparison, right)

    def __str__(self) -> str:
        left, right = (str(s) if isinstance(s, Path) else brief_json(s) for s in self[::2])
        return left if self.comparison is None else f"{left} {self.comparison} {right}"


class Expression:
    """Tests and operators in postfix order, so that no depth of brackets needs recursion."""

    def __init__(self, postfix: list[_Test | str]) -> None:
        self._postfix = postfix
        tests = [entry for entry in postfix if isinstance(entry, _Test)]
        self.paths = [path for test in tests for path in test.paths]
        self._ordered = [p.segments for t in tests if t.comparison in ORDERINGS for p in t.paths]

    def holds(
        self, value: Json, name: str | int | None = None, checks: Checks = Checks.NONE
    ) -> bool:
        """Evaluate on `value`. One that is not an object can also be read under `name`."""
        named = value if name is None or isinstance(value, dict) else {name: value}

        def root(path: Path) -> Json:
            return value if path.rooted else named

        # An unclear test stays on the stack as its problem, which an operator may then drop.
        stack: list[bool | str] = []
        for entry in self._postfix:
            if isinstance(entry, _Test):
                stack.append(self._outcome(entry, root, checks))
            elif entry == "!":
                stack[-1] = stack[-1] if isinstance(stack[-1], str) else not stack[-1]
            else:
                right = stack.pop()
                if stack[-1] is (entry == "&&"):
                    stack[-1] = right
        if isinstance(stack[0], str):
            raise UnclearTest(stack[0])
        return stack[0]

    def given(self, spellings: Collection[tuple[str | int, ...]], value: Json) -> bool | None:
        """The result if these paths have this value, or None if that depends on the rest."""
        stack: list[float] = []  # 0 is false, 1 is true, and a half is unknown.
        for entry in self._postfix:
            if isinstance(entry, _Test):
                known = all(path.segments in spellings for path in entry.paths)
                sides = (value if isinstance(side, Path) else side for side in entry[::2])
                stack.append(entry.result(*sides) if known else 0.5)
            elif entry == "!":
                stack[-1] = 1 - stack[-1]
            else:
                stack.append((min if entry == "&&" else max)(stack.pop(), stack.pop()))
        return None if stack[0] == 0.5 else bool(stack[0])

    def _outcome(self, test: _Test, root: Callable[[Path], Json], checks: Checks) -> bool | str:
        """The result of one test, or why it has none."""
        left, right = (s.read(root(s)) if isinstance(s, Path) else s for s in test[::2])
        if not checks:
            return test.result(left, right)
        sides = [(s, v) for s, v in ((test.left, left), (test.right, right)) if isinstance(s, Path)]
        absent = [path for path, found in sides if found is MISSING]
        if not absent:
            problem = _type_problem(test, left, right, checks)
        elif checks is Checks.TYPES or not (unsaid := [p for p in absent if not p.optional]):
            problem = None
        elif meant := _meant(unsaid[0], root(unsaid[0])):
            problem = f"did you mean {quote(meant)}? If it may be absent, end the path with `?`"
        else:
            problem = None if self._is_guard(test) else _absence_problem(test, left, right, checks)
        if problem is None:
            return bool(absent and self._is_guard(test)) or test.result(left, right)
        found = " and ".join(f"{quote(str(path))} is {_shown(value)}" for path, value in sides)
        return f"cannot test {quote(str(test))}{found and ', because '}{found}: {problem}"

    def _is_guard(self, test: _Test) -> bool:
        """Whether this is the `cents == null` of `cents == null || cents > 100`."""
        if test.comparison != "==" or None not in test[::2] or not test.paths:
            return False
        guarded = test.paths[0].segments
        return any(ordered[: len(guarded)] == guarded for ordered in self._ordered)


def _type_problem(test: _Test, left: Json, right: Json, checks: Checks) -> str | None:
    if test.comparison is None:
        clear = left is None or isinstance(left, bool)
        return None if clear else "a path alone tests a boolean; compare it with `==` or `!=`"
    ordering = test.comparison in ORDERINGS
    if is_scalar(left) and is_scalar(right):
        # `limit == "none" || limit > 5` knows that the value is text or a number.
        word = any(isinstance(side, str) and not spells_scalar(side) for side in test[::2])
        return None if word and not ordering else mismatch(left, test.comparison, right)
    if not ordering or checks is Checks.TYPES:
        return None
    if left is None or right is None:
        return _guard_advice(test, test.left if left is None else test.right)
    return "only two numbers or two strings have an order; test a part of it"


def _absence_problem(test: _Test, left: Json, right: Json, checks: Checks) -> str | None:
    path = test.left if left is MISSING else test.right
    if test.comparison in ORDERINGS:
        return _guard_advice(test, path)
    as_null = (None if side is MISSING else side for side in (left, right))
    if checks is Checks.REVIEW and test.result(*as_null):
        return "the test would be false and skip a gate. If that is meant, end the path with `?`"
    return None


def _guard_advice(test: _Test, side: Json) -> str:
    if not isinstance(side, Path):
        return "null has no order; test with `==` or `!=`"
    return (
        f"if it may be absent, write {quote(f'{side} != null && {test}')}"
        f" or {quote(f'{side} == null || {test}')}"
    )


def _meant(path: Path, value: Json) -> str | None:
    """A path that does lead somewhere, if this one looks like a slip for it."""
    if path.quoted:
        return None
    wrapped = path._replace(segments=("structuredContent", *path.segments))
    if wrapped.read(value) is not MISSING:  # An MCP tool's result.
        return str(wrapped)
    for depth, segment in enumerate(path.segments):
        if isinstance(value, dict) and isinstance(segment, str) and segment not in value:
            if key := min((key for key in value if is_near_miss(segment, key)), default=None):
                segments = (*path.segments[:depth], key, *path.segments[depth + 1 :])
                return str(path._replace(segments=segments))
            break
        value = Path((segment,)).read(value)
    return None


def _shown(value: Json) -> str:
    return "missing" if value is MISSING else brief_json(value)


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
        compared = tokens.text in COMPARISONS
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
