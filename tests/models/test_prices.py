from datetime import UTC, datetime, timedelta

import pytest
from genai_prices import Usage, calc_price
from genai_prices.data_snapshot import get_snapshot, set_custom_snapshot
from genai_prices.types import ConditionalPrice, TimeOfDateConstraint
from models.price_list import rates

from salvor_plugins.prices import salvor_prices
from salvor_plugins.providers.catalog import BUILT_IN

MODEL = "claude-sonnet-4-5"  # $3 and $15 a million; past 200,000 input tokens, twice that.


def cost(model=MODEL, **usage):
    return salvor_prices(model, {}).cost({"input_tokens": 0, "output_tokens": 0} | usage)


def test_each_kind_of_token_has_its_own_price():
    hour = {"ephemeral_1h_input_tokens": 1000, "ephemeral_5m_input_tokens": 0}
    assert cost(input_tokens=1000, cache_read_input_tokens=None) == pytest.approx(0.003)
    assert cost(output_tokens=1000) == pytest.approx(0.015)
    assert cost(cache_read_input_tokens=1000) == pytest.approx(0.0003)
    assert cost(cache_creation_input_tokens=1000) == pytest.approx(0.00375)
    assert cost(cache_creation_input_tokens=1000, cache_creation=hour) == pytest.approx(0.006)
    assert cost(server_tool_use={"web_search_requests": 2}) == pytest.approx(0.02)


def test_cache_tokens_count_towards_the_long_context_tier():
    assert cost(input_tokens=1000, cache_read_input_tokens=200_000) == pytest.approx(0.006 + 0.12)


def test_the_tier_that_served_a_call_sets_its_price():
    usual = cost("openai:gpt-6-luna", input_tokens=1000, service_tier="default")
    assert cost("openai:gpt-6-luna", input_tokens=1000, service_tier="priority") > usual


@pytest.mark.parametrize("model", [MODEL, "openai:gpt-6-luna", "gemini:gemini-3-pro"])
@pytest.mark.parametrize("size", [1000, 300_000])
def test_no_way_of_caching_costs_more_than_the_worst_case(model, size):
    hour = {"ephemeral_1h_input_tokens": size}
    usages = [
        {"input_tokens": size},
        {"cache_read_input_tokens": size},
        {"cache_creation_input_tokens": size},
        {"cache_creation_input_tokens": size, "cache_creation": hour},
    ]
    tier = "priority" if model.startswith("openai:") else None  # A project's default may be that.
    dearest = max(cost(model, output_tokens=50, service_tier=tier, **usage) for usage in usages)
    assert salvor_prices(model, {}).worst_case(size, 50) == dearest > 0


def test_a_call_just_before_peak_hours_reserves_the_peak_rate(prices):
    start, end = ((datetime.now(UTC) + timedelta(hours=n)).timetz() for n in (0.9, 3))
    _, model = prices.find_provider_model(MODEL, None, "anthropic", None)
    peak = ConditionalPrice(TimeOfDateConstraint(start, end), prices=rates(2, 2))
    model.prices = [ConditionalPrice(prices=rates(1, 1)), peak]
    assert salvor_prices(MODEL, {}).worst_case(0, 10**6) == 2


@pytest.mark.parametrize(
    ("prefix", "vendor"), [("anthropic", "anthropic"), ("openai", "openai"), ("gemini", "google")]
)
def test_the_installed_list_is_read_whatever_its_figures(prefix, vendor):
    set_custom_snapshot(None)
    models = get_snapshot().find_provider(None, vendor, None).models
    priced = list(filter(None, (salvor_prices(f"{prefix}:{model.id}", {}) for model in models)))
    usage = {"input_tokens": 1000, "output_tokens": 50}
    assert any(0 < prices.cost(usage) <= prices.worst_case(1000, 50) for prices in priced)


@pytest.mark.parametrize(
    "model", ["claude-unheard-of", "openai:", "gpt-4o", "ollama:gpt-4o", f"vllm:{MODEL}", "acme:m"]
)
def test_unknown_and_self_hosted_models_have_no_price(model):
    assert salvor_prices(model, {}) is None


def test_a_provider_of_ones_own_is_priced_by_its_url():
    def priced(url):
        return salvor_prices("ds:deepseek-chat", {"ds": {"api": "chat", "base_url": url}})

    found = priced("https://api.deepseek.com/v1")
    listed = calc_price(Usage(input_tokens=1000), "deepseek-chat", provider_id="deepseek")
    assert found.cost({"input_tokens": 1000, "output_tokens": 0}) == float(listed.total_price)
    assert priced("https://own.invalid/v1") is None


def test_tokens_served_in_the_us_cost_a_tenth_more_and_that_is_reserved():
    model, searches = "claude-sonnet-5-6", {"web_search_requests": 1}
    dearer = cost(model, output_tokens=1000, inference_geo="us", server_tool_use=searches)
    assert dearer == pytest.approx(0.011 + 0.01)
    assert cost(model, output_tokens=1000, inference_geo="global") == pytest.approx(0.01)
    assert salvor_prices(model, {}).worst_case(0, 1000) == pytest.approx(0.011)


def test_every_hosted_prefix_has_prices_under_its_usual_names():
    set_custom_snapshot(None)
    for provider in BUILT_IN.values():
        if not provider.self_hosted:
            models = get_snapshot().find_provider(None, provider.vendor, None).models
            folder = "accounts/fireworks/models/" if provider.name == "fireworks" else ""
            assert any(salvor_prices(f"{provider.name}:{folder}{m.id}", {}) for m in models)
    for alias, name in [
        ("gemini:models/gemini-2.5-flash", "gemini:gemini-2.5-flash"),
        ("mistral:mistral-large-latest", "mistral:mistral-large-4"),
    ]:
        assert cost(alias, input_tokens=1000) == cost(name, input_tokens=1000) > 0
    bedrock = {"api": "messages", "base_url": "https://bedrock-mantle.us-east-1.api.aws/anthropic"}
    assert salvor_prices("aws:anthropic.claude-opus-5-5", {"aws": bedrock})
