"""What a run is given from above: the clock, the application's objects, and ways to find things."""

from __future__ import annotations

import random
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

from ..log import Event
from ..specs import (
    Agent,
    AttemptRestarted,
    Clock,
    ConfigError,
    ModelClient,
    Observer,
    Prices,
    TextDelta,
    Tool,
)
from .threads import Threads

if TYPE_CHECKING:
    from .ctx import RunCtx


def _needs_runtime(*_: object) -> NoReturn:
    raise ConfigError("This needs a Runtime; a bare RunCtx has no plugins to look in.")


def _choose_client(model: str, own: ModelClient | None) -> ModelClient:
    return own or _needs_runtime()


def _just_call(kind: str, intent: Event, call: Callable[[], Awaitable[Any]]) -> Awaitable[Any]:
    return call()


def _random_bits() -> int:
    return random.SystemRandom().getrandbits(64)


@dataclass
class Services:
    clock: Clock = field(default_factory=Clock)
    random: Callable[[], int] = _random_bits
    deps: Any = None
    client_for: Callable[[str, ModelClient | None], ModelClient] = _choose_client
    prices_for: Callable[[str], Prices | None] = lambda _: None
    find_tool: Callable[[str], Tool] = _needs_runtime
    find_agent: Callable[[str], Agent[Any]] = _needs_runtime
    # Today's tools by name, each asking for approval if the record of a run's start says so.
    with_approvals: Callable[[Mapping[str, Tool], Mapping[str, str]], Mapping[str, Tool]] = (
        _needs_runtime
    )
    run_child: Callable[[RunCtx, Any, Any], Awaitable[Any]] = _needs_runtime
    on_events: Observer = lambda _: None
    on_text: Callable[[TextDelta | AttemptRestarted], None] = lambda _: None
    # Is handed the kind, the intent and the making of each live call. A crash sweep cuts in here.
    around_call: Callable[[str, Event, Callable[[], Awaitable[Any]]], Awaitable[Any]] = _just_call
    settle_after: Callable[[Tool], float] = lambda tool: tool.settle_after  # A sweep skips it.
    threads: Threads = field(default_factory=Threads)
