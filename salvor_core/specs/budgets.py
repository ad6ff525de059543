"""Limits on what a run may spend, and the prices that turn tokens into money."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Protocol

from ..values import InvalidValue, Json


def _amount(owner: object, name: str, whole: bool) -> None:
    value = getattr(owner, name)
    if value is None:
        return
    number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
    if not number or not 0 <= value < (2**64 if whole else math.inf):
        kind = "a whole number" if whole else "a number"
        raise InvalidValue(f"{name} must be {kind} that is not negative, not {value!r}")
    if not whole:
        object.__setattr__(owner, name, float(value))  # 120 and 120.0 would hash differently.


@dataclass(frozen=True)
class Budgets:
    """A run parks when it reaches one of these, and goes on when given an extension."""

    max_steps: int | None = None
    max_tokens: int | None = None
    max_cost_usd: float | None = None
    max_wall_time_seconds: float | None = None

    def __post_init__(self) -> None:
        for limit in fields(self):
            _amount(self, limit.name, whole=limit.name in ("max_steps", "max_tokens"))
        if (seconds := self.max_wall_time_seconds) is not None:
            object.__setattr__(self, "max_wall_time_seconds", round(seconds, 9))

    def to_dict(self) -> dict[str, Json]:
        return dict(vars(self))


class Prices(Protocol):
    """What a model charges, in US dollars.

    It may also have `including(name, value)`, which returns its prices with that one of
    `ModelClient.surcharges`, or None if it does not know them.
    """

    def cost(self, usage: Mapping[str, Json]) -> float:
        """The price of a call with this Messages `usage`."""

    def worst_case(self, input_tokens: int, output_tokens: int) -> float:
        """The most that a call of this size can cost, however its input is cached."""


@dataclass(frozen=True)
class Pricing:
    """Dollars per million tokens. Cache tokens cost the same as input unless priced here."""

    input_per_mtok: float
    output_per_mtok: float
    cache_read_per_mtok: float | None = None
    cache_write_per_mtok: float | None = None

    def __post_init__(self) -> None:
        for price in fields(self):
            _amount(self, price.name, whole=False)

    def cost(self, usage: Mapping[str, Json]) -> float:
        read, write = self._cache_prices()
        return float(
            usage["input_tokens"] / 1e6 * self.input_per_mtok
            + usage["output_tokens"] / 1e6 * self.output_per_mtok
            + (usage.get("cache_read_input_tokens") or 0) / 1e6 * read
            + (usage.get("cache_creation_input_tokens") or 0) / 1e6 * write
        )

    def worst_case(self, input_tokens: int, output_tokens: int) -> float:
        dearest = max(self.input_per_mtok, *self._cache_prices())
        return input_tokens / 1e6 * dearest + output_tokens / 1e6 * self.output_per_mtok

    def to_dict(self) -> dict[str, Json]:
        return {name: price for name, price in vars(self).items() if price is not None}

    def _cache_prices(self) -> tuple[float, float]:
        read, write, plain = (
            self.cache_read_per_mtok,
            self.cache_write_per_mtok,
            self.input_per_mtok,
        )
        return plain if read is None else read, plain if write is None else write
