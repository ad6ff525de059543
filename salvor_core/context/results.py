"""What calls hand back."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic

from typing_extensions import TypeVar

from ..log import AnyEvent, Failure
from ..values import Json, clone
from .errors import CallFailed, ContextError

T = TypeVar("T", default=Any)


class Result(Generic[T]):
    """An output or a failure. Reading `output` after a failure raises `CallFailed`.

    So does the lane's next operation, if a call failed and nothing has looked at its result.
    """

    __slots__ = ("_before_upgrade", "_edits", "_error", "_input", "_output")

    def __init__(
        self,
        output: Any = None,
        error: CallFailed | None = None,
        input: Json = None,
        edits: Mapping[str, Json] | None = None,
        before_upgrade: bool = False,
    ) -> None:
        self._output: T = output
        self._error, self._input, self._edits = error, input, edits
        self._before_upgrade = before_upgrade

    @property
    def error(self) -> CallFailed | None:
        if self._error is not None:
            self._error.examined = True
        return self._error

    @property
    def failure(self) -> Failure | None:
        return None if self._error is None or (error := self.error) is None else error.failure

    @property
    def output(self) -> T:
        if self._error is not None:
            self._error.examined = True
            raise self._error
        return self._output

    @property
    def input(self) -> Json:
        """What a tool was called with, including an approver's edits."""
        return clone(self._input)

    @property
    def edits(self) -> dict[str, Json]:
        """The arguments that an approver changed, with their new values."""
        return dict(clone(self._edits)) if self._edits else {}

    def __bool__(self) -> bool:
        if self._before_upgrade:  # It was true then, and what the run went on to do stands.
            return True
        raise ContextError(
            "A Result is neither true nor false. Test its `.output` or its `.failure`, or write"
            " `await ctx.call(tool, ...)`, which gives the output itself."
        )

    def __repr__(self) -> str:
        error = self._error
        return f"Result(failure={error.failure})" if error else f"Result({self._output!r})"


class _Refusal(dict[str, Json]):
    """An answer that says no. It is a plain dict in every other way."""

    def __bool__(self) -> bool:
        return False


def false_if_refused(answer: Json) -> Json:
    """So that `if await ctx.ask(...)` does not take `{"approved": false}` for a yes."""
    refused = isinstance(answer, dict) and answer.get("approved") is False
    return _Refusal(answer) if refused else answer


def errors_in(value: object, depth: int = 3) -> Iterator[CallFailed]:
    """The failures of the results that a branch returned, bare or inside lists and the like."""
    if isinstance(value, Result):
        yield from [value._error] if value._error else errors_in(value._output, depth)
    elif depth:
        parts = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from errors_in(part, depth - 1)


def text_in(response: Mapping[str, Json]) -> str:
    return "".join(b.get("text") or "" for b in response["content"] if b.get("type") == "text")


@dataclass(frozen=True)
class Reply:
    """A model's response, in the shape of the Messages API, as it was recorded."""

    response: dict[str, Json]
    event: AnyEvent = field(repr=False)

    @property
    def content(self) -> list[dict[str, Json]]:
        return list(self.response["content"])

    @property
    def text(self) -> str:
        return text_in(self.response)

    @property
    def stop_reason(self) -> str | None:
        return self.response.get("stop_reason")

    @property
    def usage(self) -> dict[str, Json]:
        return dict(self.response["usage"])
