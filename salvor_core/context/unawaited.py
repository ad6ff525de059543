"""A forgotten `await` would skip a check without a word, and a bare coroutine is true."""

import warnings
from collections.abc import Callable, Coroutine, Generator
from functools import cache, wraps
from typing import Any, TypeVar, cast

from .errors import ContextError
from .scheduling.lane import Lane

F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])


class _OperationWithNoAwait(Coroutine[Any, Any, Any]):
    """A coroutine that tells its lane if it is dropped without having been started."""

    __slots__ = ("_lane", "_work")

    def __init__(self, work: Coroutine[Any, Any, Any], lane: Lane) -> None:
        self._work = work
        self._lane: Lane | None = lane

    def __await__(self) -> Generator[Any, None, Any]:
        self._lane = None
        return self._work.__await__()

    def send(self, value: Any) -> Any:
        self._lane = None
        return self._work.send(value)

    def throw(self, *error: Any) -> Any:
        self._lane = None
        return self._work.throw(*error)

    def close(self) -> None:
        self._lane = None
        self._work.close()

    def __bool__(self) -> bool:
        self._work.close()
        raise ContextError(f"Nothing has happened yet: write `await {self._written}`.")

    def __repr__(self) -> str:
        return f"<{self._written}, which lacks its `await`>"

    def __del__(self) -> None:
        if self._lane is not None:
            self._lane.note_unawaited(self._written)
            self._work.close()

    @property
    def _written(self) -> str:
        return f"ctx.{getattr(self._work, '__name__', '')}(...)"


@cache
def notice_unawaited_helpers() -> None:
    """Also notice a dropped coroutine of the flow's own that was given a context.

    The interpreter tells only this function of `warnings`, so it is wrapped.
    """
    warn = getattr(warnings, "_warn_unawaited_coroutine", None)

    def notice(coroutine: Any) -> None:
        for value in coroutine.cr_frame.f_locals.values():
            if type(value).__name__ == "RunCtx" and isinstance(value._lane, Lane):
                value._lane.note_unawaited(f"{coroutine.__name__}(...)")
        if warn is not None:
            warn(coroutine)

    warnings._warn_unawaited_coroutine = notice  # type: ignore[attr-defined]


def must_be_awaited(method: F) -> F:
    """Decorate an operation of `RunCtx`."""

    @wraps(method)
    def begin(ctx: Any, /, *args: Any, **kwargs: Any) -> _OperationWithNoAwait:
        return _OperationWithNoAwait(method(ctx, *args, **kwargs), ctx._lane)

    return cast("F", begin)
