"""What validation finds, and the error that carries it."""

from collections.abc import Collection
from typing import TypeAlias

from ..values import InvalidValue, Json, brief, printable

Finding: TypeAlias = dict[str, Json]

_SUGGESTION_EFFORT = 2_000_000  # Table cells per document, so that many typos cost no more.


class InvalidGraph(InvalidValue):
    """A document is not a valid graph. `errors` has every finding; the message, the first."""

    code = "invalid_graph"

    def __init__(self, errors: list[Finding], source: str = "the graph") -> None:
        more = f" (and {len(errors) - 1:,} more)" if len(errors) > 1 else ""
        message = errors[0]["message"]
        placed = message if message.startswith(source) else f"{source}: {message}"
        super().__init__(printable(placed) + more)
        self.errors = errors


class Report:
    """The findings on one document. `within` holds the ids of the nodes around a subgraph."""

    def __init__(self) -> None:
        self.errors: list[Finding] = []
        self.warnings: list[Finding] = []
        self.within: tuple[str, ...] = ()
        self._effort_left = _SUGGESTION_EFFORT

    def error(self, code: str, message: str, **details: Json) -> None:
        self.errors.append(self._finding(code, message, details))

    def warn(self, code: str, message: str, **details: Json) -> None:
        self.warnings.append(self._finding(code, message, details))

    def suggest(self, typed: str, known: Collection[str]) -> str | None:
        """The known name that is nearest to `typed`, if it is near."""
        if self._effort_left < 0 or not known:
            return None
        word = typed.encode()
        self._effort_left -= (len(word) + 4) * sum(len(name) + 1 for name in known)
        if self._effort_left < 0:
            return None
        distance, nearest = min((_edit_distance(word, name.encode()), name) for name in known)
        return nearest if distance <= max(1, max(len(word), len(nearest.encode())) // 3) else None

    def _finding(self, code: str, message: str, details: dict[str, Json]) -> Finding:
        if "node" in details:
            message = f"node {quote(details['node'])}: {message}"
        elif edge := details.get("edge"):
            message = f"edge {quote(edge['from'])} -> {quote(edge['to'])}: {message}"
        if self.within:
            message = f"in the body of {' > '.join(map(quote, self.within))}, {message}"
            details["within"] = list(self.within)
        return {"code": code, "message": printable(message), **details}


def quote(name: str) -> str:
    return f"`{brief(name)}`"


def did_you_mean(suggestion: str | None) -> str:
    return "" if suggestion is None else f"; did you mean {quote(suggestion)}?"


def _edit_distance(left: bytes, right: bytes) -> int:
    row = list(range(len(right) + 1))
    for i, a in enumerate(left, 1):
        above, row = row, [i]
        for j, b in enumerate(right):
            row.append(min(above[j] + (a != b), above[j + 1] + 1, row[j] + 1))
    return row[-1]
