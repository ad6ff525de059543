"""A flow: an async function of a `RunCtx`, found again by its name."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import update_wrapper
from typing import Any, Generic

from typing_extensions import TypeVar

from ...context import RunCtx
from ...values import Json, Typed, clone

T = TypeVar("T", default=Any, covariant=True)


class Flow(Generic[T]):
    """Make one with `@flow`. It stays callable as the function that it was."""

    def __init__(
        self,
        function: Callable[..., Awaitable[T]],
        name: str,
        *,
        takes_input: bool = True,
        input_type: Callable[[], Typed[Any] | None] = lambda: None,
        output_type: Callable[[], Typed[Any] | None] = lambda: None,
    ) -> None:
        update_wrapper(self, function)
        self.function, self.name = function, name
        self.input_type, self.output_type = input_type, output_type
        self._takes_input = takes_input

    def __call__(self, ctx: RunCtx, *input: Any) -> Awaitable[T]:
        return self.function(ctx, *input)

    async def run(self, ctx: RunCtx, input: Json, old: bool) -> T:
        """Call it on recorded JSON."""
        if self._takes_input and not old and (typed := self.input_type()) is not None:
            input = await ctx.fill_defaults(typed, input)
        return await self.function(ctx, *self.arguments(input, old))

    def arguments(self, input: Json, old: bool = False) -> tuple[Any, ...]:
        """What follows the context in a call, built from recorded JSON.

        An `old` input is one that 0.1.0 has acted on, which did not read serialization aliases.
        """
        if not self._takes_input:
            return ()
        if (typed := self.input_type()) is None:
            return (clone(input),)
        parse = typed.parse_literally if old else typed.parse
        return (parse(input, f"the input of flow `{self.name}`"),)

    def __repr__(self) -> str:
        return f"<Flow {self.name}>"
