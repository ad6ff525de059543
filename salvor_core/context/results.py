"""What calls hand back."""

from dataclasses import dataclass, field
from typing import Any, Generic

from typing_extensions import TypeVar

from ..log import Event, Failure
from ..values import Json, clone
from .errors import CallFailed

T = TypeVar("T", default=Any)


class Result(Generic[T]):
    """An output or a failure. Reading `output` after a failure raises `CallFailed`."""

    __slots__ = ("_input", "_output", "error")

    def __init__(
        self, output: Any = None, error: CallFailed | None = None, input: Json = None
    ) -> None:
        self._output: T = output
        self._input = input
        self.error = error

    @property
    def input(self) -> Json:
        """What a tool was called with, including an approver's edits."""
        return clone(self._input)

    @property
    def failure(self) -> Failure | None:
        return None if self.error is None else self.error.failure

    @property
    def output(self) -> T:
        if self.error is not None:
            raise self.error
        return self._output

    def __repr__(self) -> str:
        return f"Result(failure={self.failure})" if self.error else f"Result({self._output!r})"


@dataclass(frozen=True)
class Reply:
    """A model's response, in the shape of the Messages API, as it was recorded."""

    response: dict[str, Json]
    event: Event = field(repr=False)

    @property
    def content(self) -> list[dict[str, Json]]:
        return list(self.response["content"])

    @property
    def text(self) -> str:
        return "".join(b.get("text") or "" for b in self.content if b.get("type") == "text")

    @property
    def stop_reason(self) -> str | None:
        return self.response.get("stop_reason")

    @property
    def usage(self) -> dict[str, Json]:
        return dict(self.response["usage"])
