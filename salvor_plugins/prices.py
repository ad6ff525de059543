"""What hosted models charge, from the data bundled with genai-prices. Nothing is fetched."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import partial

from salvor_core import Json
from salvor_core.specs import Config, Prices, hookimpl

_CACHE_WRITES = ((), ("cache_write_tokens",), ("cache_write_tokens", "cache_write_1h_tokens"))
_HAS_REGIONS = re.compile(r"claude-[a-z]+-(4-[6-9]\b|[5-9]|preview)")
_TIERS = ("service_tier", "speed")
_SAME_TIER = {"priority": "fast", "fast": "priority"}  # OpenAI takes both, and reports the first.


@hookimpl
def salvor_prices(model: str, config: Config) -> Prices | None:
    """List prices for a hosted model. The price list is loaded only for such a model."""
    from .providers.catalog import provider_for
    from .providers.listing import entry_for

    if (provider := provider_for(model, config)) is None:
        return None
    url = provider.configured(config).get("base_url")
    if (entry := entry_for(provider, provider.model_id(model), url)) is None:
        return None
    from genai_prices.types import TimeOfDateConstraint

    today = entry.model.get_prices(datetime.now(UTC))
    if today.input_mtok is None and today.output_mtok is None:
        return None  # Listed, but not by the token: calling that free would defeat a cost limit.
    rates = entry.model.prices if isinstance(entry.model.prices, list) else ()
    by_the_hour = any(isinstance(rate.constraint, TimeOfDateConstraint) for rate in rates)
    return ListPrices(entry.vendor, entry.name, by_the_hour)


@dataclass(frozen=True)
class ListPrices:
    """A model's list prices at the time of each call."""

    provider_id: str
    model: str
    by_the_hour: bool
    asked: Mapping[str, str] = field(default_factory=dict)  # The tier and speed in the settings.
    _variants: dict[tuple[str, str], dict[str, str]] = field(default_factory=dict, repr=False)

    def including(self, name: str, value: str) -> "ListPrices | None":
        if name in _TIERS:
            variant = self._variant(name, value)
            return replace(self, asked={**self.asked, **variant}) if variant else None
        # Only Anthropic's `usage` counts searches, and tells an hour's cache writes from others.
        counted = (name, value) == ("cache_control.ttl", "1h") or (
            name == "tools" and value.startswith("web_search_")
        )
        return self if counted and self.provider_id == "anthropic" else None

    def cost(self, usage: Mapping[str, Json]) -> float:
        read = usage.get("cache_read_input_tokens") or 0
        written = usage.get("cache_creation_input_tokens") or 0
        for_an_hour = (usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0
        served = dict(self.asked)
        for name in _TIERS:
            if isinstance(value := usage.get(name), str):
                served |= self._variant(name, value) or {name: value}
        searches = (usage.get("server_tool_use") or {}).get("web_search_requests") or 0
        fees = self._price(served, None, web_searches=searches) if searches else 0
        region = self._in_the_us if usage.get("inference_geo") == "us" else 1
        return fees + region * self._price(
            served,
            None,
            input_tokens=usage["input_tokens"] + read + written,
            output_tokens=usage["output_tokens"],
            cache_read_tokens=read,
            cache_write_tokens=written,
            cache_write_1h_tokens=min(for_an_hour, written),
        )

    def worst_case(self, input_tokens: int, output_tokens: int) -> float:
        # An OpenAI project can make priority its default, which no request shows.
        default = self._variant("service_tier", "priority") if self.provider_id == "openai" else {}
        # A call that starts off-peak may end at the peak rate.
        times = (None, datetime.now(UTC) + timedelta(hours=1)) if self.by_the_hour else (None,)
        # An Anthropic workspace can do the same with inference in the US.
        return self._in_the_us * max(
            self._price(
                {**default, **self.asked},
                at,
                output_tokens=output_tokens,
                **dict.fromkeys(("input_tokens", *written), input_tokens),
            )
            for written in _CACHE_WRITES
            for at in times
        )

    @property
    def _in_the_us(self) -> float:
        """What tokens cost in the US alone, as a multiple. The price list does not have it."""
        return 1.1 if self.provider_id == "anthropic" and _HAS_REGIONS.match(self.model) else 1

    def _variant(self, name: str, value: str) -> dict[str, str]:
        """A tier as the price list spells it. Empty if the list has no separate price for it."""
        if (name, value) not in self._variants:
            price = partial(self._price, at=datetime.now(UTC), input_tokens=1, output_tokens=1)
            spellings = ({name: each} for each in (value, _SAME_TIER.get(value, value)))
            self._variants[name, value] = next((s for s in spellings if price(s) != price({})), {})
        return self._variants[name, value]

    def _price(self, context: dict[str, str], at: datetime | None, **counts: int) -> float:
        from genai_prices import Usage, calc_price

        price = calc_price(
            Usage(**counts),
            self.model,
            provider_id=self.provider_id,
            genai_request_timestamp=at,
            price_context=context,
        )
        return float(price.total_price)
