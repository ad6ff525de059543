"""What a run is given from above: the clock, the application's objects, and ways to find things."""

import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

from ..log import Intent
from ..specs import (
    Agent,
    AttemptRestarted,
    Clock,
    ConfigError,
    Interceptor,
    ModelChoice,
    ModelClient,
    Prices,
    TextDelta,
    Tool,
)
from ..values import Json, Typed
from .funds import Funds
from .request import ModelRequest
from .results import Result
from .threads import Threads


class ReplayObserver(Protocol):
    """An object that is shown what a replay rebuilds and the log does not hold."""

    def request(self, intent: Intent, request: ModelRequest) -> None: ...

    def item(self, position: str, index: int, result: Result[Any]) -> None: ...


class ChildProgram(Protocol):
    """What `ctx.start` needs to know of a program."""

    label: str
    output_type: Typed[Any] | None

    def accept(self, input: object) -> Json: ...

    def check(self, input: Json) -> None: ...


class ChildRuns(Protocol):
    """Makes one drive's children. A replay that never goes live has no `funds`."""

    @property
    def funds(self) -> Funds | None: ...

    def prepare(self, target: object) -> ChildProgram: ...

    async def create(self, child: str, program: ChildProgram, head: Mapping[str, Json]) -> None: ...

    def lend(self, child: str, program: ChildProgram) -> None: ...

    async def end_of(self, child: str) -> Mapping[str, Json] | None: ...


def _needs_runtime(*_: object) -> NoReturn:
    raise ConfigError("This needs a Runtime; a bare RunCtx has no plugins to look in.")


def _own_client(model: str, own: ModelClient | None) -> ModelClient:
    return own or _needs_runtime()


def random_bits() -> int:
    return random.SystemRandom().getrandbits(64)


@dataclass(frozen=True)
class Services:
    """What all the runs of a runtime share. The defaults serve a `RunCtx` that has no runtime."""

    clock: Clock
    random: Callable[[], int]
    deps: Any = None
    client_for: Callable[[str, ModelClient | None], ModelClient] = _own_client
    check_model: Callable[[ModelChoice, bool], None] = lambda *_: None  # And if it needs a price.
    prices_for: Callable[[str], Prices | None] = lambda _: None
    find_tool: Callable[[str], Tool] = _needs_runtime
    find_agent: Callable[[str], Agent[Any]] = _needs_runtime
    # Today's tools by name, each asking for approval if the record of a run's start says so.
    with_approvals: Callable[[Mapping[str, Tool], Mapping[str, str]], Mapping[str, Tool]] = (
        _needs_runtime
    )
    run_child: Callable[..., Awaitable[Any]] = _needs_runtime  # Of a context, a program and input.
    # Of a context, the conversation's first agent, the agent or name to go to, and if it must.
    hand_off: Callable[..., Awaitable[Agent[Any] | None]] = _needs_runtime
    before_model_call: Callable[[str], Awaitable[None]] | None = None  # Of the run's id.
    on_text: Callable[[TextDelta | AttemptRestarted], None] = lambda _: None
    interceptors: Sequence[Interceptor] = ()  # Outermost first.
    replay_observer: ReplayObserver | None = None
    child_runs: ChildRuns | None = None  # Each drive has its own.
    threads: Threads = field(default_factory=Threads)
