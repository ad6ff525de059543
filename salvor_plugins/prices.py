"""What hosted models charge, from the data bundled with genai-prices. Nothing is fetched."""

from collections.abc import Mapping
from dataclasses import dataclass

from salvor_core.specs import Config, Prices, hookimpl
from salvor_core.values import Json

_CACHE_WRITES = ((), ("cache_write_tokens",), ("cache_write_tokens", "cache_write_1h_tokens"))


@hookimpl
def salvor_prices(model: str, config: Config) -> Prices | None:
    """Only a string that names a hosted provider pays for loading the price list."""
    from .providers.catalog import BUILT_IN, provider_for

    provider = provider_for(model, config)
    if provider is None:
        return None
    if provider.vendor:
        return _look_up(provider.model_id(model), provider_id=provider.vendor)
    url = None if provider.name in BUILT_IN else provider.configured(config).get("base_url")
    if isinstance(url, str) and url.startswith("https://"):
        return _look_up(provider.model_id(model), provider_api_url=url)
    return None


def _look_up(model: str, **where: Json) -> Prices | None:
    from genai_prices import Usage, calc_price

    try:
        found = calc_price(Usage(input_tokens=1, output_tokens=1), model, **where)
    except LookupError:
        return None
    if found.model_price.input_mtok is None and found.model_price.output_mtok is None:
        return None  # Listed, but not by the token: calling that free would defeat a cost limit.
    return ListPrices(found.provider.id, model)


@dataclass(frozen=True)
class ListPrices:
    """A model's list prices on the day of each call."""

    provider_id: str
    model: str

    def cost(self, usage: Mapping[str, Json]) -> float:
        read = usage.get("cache_read_input_tokens") or 0
        written = usage.get("cache_creation_input_tokens") or 0
        for_an_hour = (usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0
        return self._price(
            {name: usage[name] for name in ("speed", "service_tier") if usage.get(name)},
            input_tokens=usage["input_tokens"] + read + written,
            output_tokens=usage["output_tokens"],
            cache_read_tokens=read,
            cache_write_tokens=written,
            cache_write_1h_tokens=min(for_an_hour, written),
            web_searches=(usage.get("server_tool_use") or {}).get("web_search_requests") or 0,
        )

    def worst_case(self, input_tokens: int, output_tokens: int) -> float:
        return max(
            self._price(
                {},
                output_tokens=output_tokens,
                **dict.fromkeys(("input_tokens", *written), input_tokens),
            )
            for written in _CACHE_WRITES
        )

    def _price(self, context: dict[str, str], **counts: int) -> float:
        from genai_prices import Usage, calc_price

        price = calc_price(
            Usage(**counts), self.model, provider_id=self.provider_id, price_context=context
        )
        return float(price.total_price)
