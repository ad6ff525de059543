"""`@flow`, for people who own their control flow."""

from collections.abc import Awaitable, Callable
from functools import cache
from inspect import Parameter
from typing import Any, TypeVar, get_type_hints, overload

from ..runtime import Flow
from ..values import InvalidValue, Typed, TypedOutput
from .functions import Function, name_of

T = TypeVar("T")


@overload
def flow(function: Callable[..., Awaitable[T]], /, *, name: str | None = None) -> Flow[T]: ...
@overload
def flow(*, name: str | None = None) -> Callable[[Callable[..., Awaitable[T]]], Flow[T]]: ...
def flow(function: Any = None, /, *, name: str | None = None) -> Any:
    """Make `async def f(ctx, input)` durable. It is resolved by `name` when its run is resumed.

    The function is run again from the top on every drive, so whatever it does to the world or
    learns from it must go through `ctx`. The input and the output take the types of their hints.
    """
    if function is None:
        return lambda later: flow(later, name=name)
    name = name or name_of(function)
    described = Function(function, f"flow `{name}`")
    names = described.named(Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    if not described.may_await or not names or any(map(described.is_required, names[2:])):
        raise InvalidValue(f"flow `{name}` must look like `async def {name}(ctx, input)`")

    @cache
    def input_type() -> Typed[Any] | None:
        hint = described.hint(names[1]) if len(names) > 1 else Any
        return None if hint in (Any, object) else Typed(hint)

    @cache
    def output_type() -> Typed[Any] | None:
        try:
            hint = get_type_hints(function, include_extras=True).get("return", Any)
        except Exception:  # The output is still there as JSON.
            return None
        return None if hint in (Any, object) else TypedOutput(hint)

    takes_input = len(names) > 1
    return Flow(
        function, name, takes_input=takes_input, input_type=input_type, output_type=output_type
    )
