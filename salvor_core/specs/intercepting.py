"""What an interceptor is given. The manual's page on interceptors has the rules."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from ..values import Json


class LiveCall(NamedTuple):
    """One attempt at a call, whose intent has been recorded."""

    kind: Literal["model", "read", "idempotent", "write", "reconcile"]
    name: str  # Of the tool or the model.
    input: Json  # A copy of the tool's input or the model's request.
    run_id: str
    seq: int  # The position of its intent in the run's log.
    labels: Mapping[str, str]
    idempotency_key: str = ""  # Empty for a read or a model call.


# `async def intercept(call, proceed): return await proceed()`
Interceptor: TypeAlias = Callable[[LiveCall, Callable[..., Awaitable[Any]]], Awaitable[Any]]
