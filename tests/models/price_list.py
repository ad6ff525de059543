"""A price list that depends on neither today's date nor the installed genai-prices."""

from decimal import Decimal

from genai_prices.data_snapshot import DataSnapshot
from genai_prices.types import (
    ClauseEquals,
    ModelInfo,
    ModelPrice,
    PriceVariant,
    Provider,
    Tier,
    TieredPrices,
)

KINDS = ("input", "output", "cache_read", "cache_write", "cache_write_1h")


def rates(*per_mtok, times=1, doubles_past=None):
    def price(amount):
        base = Decimal(str(amount)) * Decimal(str(times))
        return TieredPrices(base, [Tier(doubles_past, base * 2)]) if doubles_past else base

    prices = {f"{kind}_mtok": price(amount) for kind, amount in zip(KINDS, per_mtok, strict=False)}
    return ModelPrice(**prices, web_searches_kcount=Decimal(10))


def model(name, *per_mtok, doubles_past=None, **tiers):
    """Each of `tiers` maps a setting's values to their multiples of the standard price."""
    variants = [
        PriceVariant({setting: value}, rates(*per_mtok, times=times, doubles_past=doubles_past))
        for setting, values in tiers.items()
        for value, times in values.items()
    ]
    prices = rates(*per_mtok, doubles_past=doubles_past)
    return ModelInfo(name, ClauseEquals(name), prices=prices, price_variants=variants)


def price_list():
    openai_tiers = {"flex": 0.5, "priority": 2, "fast": 2, "ultrafast": 6}
    models = {
        "anthropic": [
            model("claude-sonnet-4-5", 3, 15, 0.3, 3.75, 6, doubles_past=200_000),
            model("claude-sonnet-5-6", 2, 10, 0.1, 2.5, 4),
            model("claude-opus-5-6", 4, 20, 0.2, 5, 8, speed={"fast": 2}),
        ],
        "openai": [
            model("gpt-6-luna", 1, 5, 0.1, 1.25, doubles_past=272_000, service_tier=openai_tiers),
            model("gpt-fast", 1, 5, 0.1, service_tier={"fast": 2}),
        ],
        "google": [
            model("gemini-3-pro", 2, 12, 0.2, doubles_past=200_000, service_tier={"priority": 2})
        ],
        "deepseek": [model("deepseek-chat", 0.5, 1)],
    }
    providers = [
        Provider(name, name, rf"https://api\.{name}\.com", models=listed)
        for name, listed in models.items()
    ]
    return DataSnapshot(providers, from_auto_update=False)
