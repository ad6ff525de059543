"""The contract of a model client. Requests and responses have the shape of the Messages API."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from ..values import Json, SalvorError
from .budgets import Pricing

OnText: TypeAlias = Callable[[str], None]
SurchargeKind: TypeAlias = Literal["rate", "tokens", "fee"]
Surcharge: TypeAlias = tuple[SurchargeKind, str, str]
ModelErrorKind: TypeAlias = Literal["too_long", "reply_limit", "attachment", "retired", "slip"]


class ConfigError(SalvorError):
    """A setting or credential is missing or wrong. Raised before a run starts."""

    code = "bad_config"


class ModelError(SalvorError):
    """One attempt at a model call failed. Its message is recorded, so keep credentials out.

    `billed` is false only when the provider certainly did no work, as with a 429 or a refused
    connection. `retry_after` is the wait in seconds that the provider asked for.

    `kind` names a failure that an agent can get past: the request is `too_long` for the model's
    window, its `reply_limit` is more than the model allows, an `attachment` was refused, the model
    is `retired` or unknown, or the model made a `slip`, such as a garbled call. `limit` is the
    window or the greatest reply limit in tokens, if the provider said.
    """

    code = "model_error"

    def __init__(
        self,
        message: str,
        *,
        retryable: bool = False,
        billed: bool = True,
        retry_after: float | None = None,
        kind: ModelErrorKind | None = None,
        limit: int | None = None,
    ) -> None:
        super().__init__(message)
        self.retryable, self.billed, self.retry_after = retryable, billed, retry_after
        self.kind, self.limit = kind, limit


@dataclass(frozen=True)
class ModelLimits:
    """The size of a model in tokens. None stands for not known."""

    window: int | None = None  # A request and its reply together.
    reply: int | None = None


class ModelClient(ABC):
    """Makes single attempts. The core retries, so that each attempt is recorded and paid for."""

    max_retries: int = 2
    any_provider = False  # Whether it also answers for a fallback with another prefix.

    @abstractmethod
    async def complete(self, request: dict[str, Json], on_text: OnText) -> Json:
        """Return the response, passing reply text to `on_text` as it arrives.

        `request` has `model`, `max_tokens` and `messages`, and may have `system`, `tools` and
        `settings` (the agent's own, for the provider). Do not mutate it. The response needs
        `content` and `usage`; its blocks are recorded whole and come back in later requests.
        Raise `ModelError` on failure.
        """

    def check(self) -> None:  # noqa: B027
        """Raise `ConfigError` if a call could not work, for lack of a key for example."""

    async def limits(self, model: str) -> ModelLimits:
        """What is known of the model's size. Asked before every call, so it must be quick."""
        return ModelLimits()

    def surcharges(self, settings: Mapping[str, Json]) -> Iterable[Surcharge]:
        """The kind, name and value (or "") of each setting that makes a call dearer.

        A `rate` changes the price of a token. `tokens` adds some that the request does not bound,
        though `usage` counts them. A `fee` is neither bounded nor among the tokens in `usage`.
        Raise `ConfigError` for a setting that cannot be sent at all.
        """
        return ()

    async def close(self) -> None:  # noqa: B027
        """Let go of connections. The client may be used again afterwards."""


class ModelChoice(NamedTuple):
    """The part of an agent that says which model is asked, and how. A run may change it."""

    model: str
    client: ModelClient | None
    pricing: Pricing | None
    settings: dict[str, Json]
    max_response_tokens: int | None


@dataclass(frozen=True)
class TextDelta:
    """A piece of a reply, streamed from the model call at `seq`. It is never recorded."""

    run_id: str
    seq: int
    lane: str
    text: str
    agent: str | None = None  # The name of the agent that writes it, if it has one.
    offset: int = 0  # How many characters of this reply come before `text`.
    internal: bool = False  # From a sub-agent or a branch node, and so not meant for a customer.


@dataclass(frozen=True)
class AttemptRestarted:
    """The text so far for the model call at `seq` is void: it failed, or its reply differs."""

    run_id: str
    seq: int
    lane: str
    agent: str | None = None
    internal: bool = False
