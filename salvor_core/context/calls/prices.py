"""The prices that apply to a model call, given the settings that make it cost more."""

from collections.abc import Iterable

from ...specs import ConfigError, Prices, Surcharge
from ...values import brief

_PRICING = "pricing=Pricing(input_per_mtok=..., output_per_mtok=...)"


def prices_with(
    surcharges: Iterable[Surcharge], model: str, prices: Prices | None, declared: bool, limit: bool
) -> Prices | None:
    """The prices of a call, or None if they would be wrong.

    Under a cost `limit`, raises `ConfigError` unless they also give its worst case.
    """
    subject = f"the model `{model}`"
    for kind, name, value in surcharges:
        if limit and kind != "rate":
            raise ConfigError(
                f"A cost budget cannot hold for {subject} with {_setting(name, value)}, which lets"
                " the provider add charges that have no known bound. Remove the setting, or limit"
                " steps and tokens in place of cost."
            )
        if prices is not None and kind != "tokens" and not (declared and kind == "rate"):
            including = getattr(prices, "including", None)
            prices = including and including(name, value)
            if prices is None and limit:
                raise ConfigError(
                    f"A cost budget needs a price for {subject} with {_setting(name, value)}, and"
                    f" none is known. Remove the setting, or give the agent {_PRICING} at the rates"
                    " that apply with it, cache_write_per_mtok included."
                )
    if prices is None and limit:
        raise ConfigError(
            f"A cost budget needs a price for {subject}, and none is known. Give the agent"
            f" {_PRICING}."
        )
    return prices


def _setting(name: str, value: str) -> str:
    return f"the setting `{brief(name)}`" + (f" ({brief(value)})" if value else "")
