"""Settings that make a call dearer: reserved where the price is known, and refused where not."""

from contextlib import asynccontextmanager

import pytest
from models.programs import runtime_for
from models.standin import StandIn
from models.vendors import KEY, Chat, Messages, Responses

from salvor_core import Agent, Budgets, Pricing, flow, hookimpl
from salvor_core.specs import ConfigError
from salvor_plugins.providers import client_for

SONNET, OPUS, LUNA = "claude-sonnet-5-6", "claude-opus-5-6", "openai:gpt-6-luna"
CHAT, GEMINI = "openai-chat:gpt-6-luna", "gemini:gemini-3-pro"
VENDORS = {LUNA: Responses, "openai:gpt-fast": Responses, CHAT: Chat, GEMINI: Chat}
LIMIT, DECLARED = Budgets(max_cost_usd=10), Pricing(10, 100)
SEARCH = {"type": "web_search_20260209", "name": "web_search"}
ASK = "Hi. " * 30  # Long enough to be the 120 tokens that the stand-ins count.
HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


@pytest.fixture
def serving(tmp_path, monkeypatch):
    """A runtime and a stand-in that accepts these settings, and answers at the token limit."""
    monkeypatch.setenv("MODEL_KEY", KEY)

    @asynccontextmanager
    async def serve(model, settings, served=(), **options):
        vendor = VENDORS.get(model, Messages)()
        vendor.settings, vendor.served, vendor.usage = " ".join(settings), dict(served), (20, 4096)
        with StandIn(vendor) as server:
            async with runtime_for(model, server.url, tmp_path, **options) as runtime:
                yield runtime, server
        assert server.rejections == []

    return serve


async def money(runtime, run):
    """What the run's one call reserved, and the cost that was recorded."""
    assert run.output == "Hello."
    payloads = {event.kind: event.payload for event in await runtime.history(run.id)}
    requested, completed = payloads["ModelCallRequested"], payloads["ModelCallCompleted"]
    return requested.get("reserved_usd"), completed.get("cost_usd")


def bill(input, output, cache_read):
    return pytest.approx((20 * input + 4096 * output + 100 * cache_read) / 1e6)


def tier(name):
    return {"service_tier": name}


@pytest.mark.parametrize(
    ("model", "settings", "served", "rates"),
    [
        (OPUS, {"speed": "fast"}, {"speed": "fast"}, (8, 40, 0.4)),
        (OPUS, {"speed": "fast"}, {"speed": "standard"}, (4, 20, 0.2)),
        (SONNET, HOUR | tier("auto") | {"inference_geo": "global"}, {}, (2, 10, 0.1)),
        (LUNA, tier("ultrafast"), tier("ultrafast"), (6, 30, 0.6)),
        (LUNA, tier("priority"), tier("default"), (1, 5, 0.1)),
        (LUNA, tier("flex"), tier("flex"), (0.5, 2.5, 0.05)),
        (LUNA, {}, tier("priority"), (2, 10, 0.2)),  # The project's default.
        (LUNA, {"reasoning": {"effort": "high"}, "conversation": None}, {}, (1, 5, 0.1)),
        ("openai:gpt-fast", tier("fast"), tier("priority"), (2, 10, 0.2)),
        (CHAT, tier("fast"), tier("priority"), (2, 10, 0.2)),
        (GEMINI, tier("priority"), {}, (4, 24, 0.4)),
    ],
)
async def test_a_listed_rate_is_reserved_and_recorded(serving, model, settings, served, rates):
    async with serving(model, settings, served) as (runtime, _):
        run = await runtime.start(Agent(model, settings=settings), ASK, budgets=LIMIT)
        reserved, cost = await money(runtime, run)
    assert cost == bill(*rates)
    assert reserved >= cost


async def test_a_call_that_fits_only_at_the_standard_rate_is_not_made(serving):
    fast, limit = {"speed": "fast"}, Budgets(max_cost_usd=0.1)
    async with serving(OPUS, fast) as (runtime, server):
        agent = Agent(OPUS, settings=fast, max_response_tokens=4096)
        run = await runtime.start(agent, ASK, budgets=limit)
        assert (run.state, server.requests) == ("budget_exceeded", [])
        agent = Agent(OPUS, max_response_tokens=4096)
        assert (await runtime.start(agent, ASK, budgets=limit)).output == "Hello."


@pytest.mark.parametrize(
    ("model", "settings", "named"),
    [
        (SONNET, {"speed": "fast"}, "`speed` (fast)"),
        (SONNET, {"inference_geo": "us"}, "`inference_geo` (us)"),
        (LUNA, tier("scale"), "`service_tier` (scale)"),
        (LUNA, {"prompt_cache_options": {"ttl": "12h"}}, "`prompt_cache_options.ttl` (12h)"),
        (GEMINI, HOUR, "`cache_control.ttl` (1h)"),
        (CHAT, {"invented_next_year": True}, "`invented_next_year`,"),
    ],
)
async def test_an_unlisted_rate_needs_declared_pricing(serving, model, settings, named):
    async with serving(model, settings) as (runtime, server):
        with pytest.raises(ConfigError, match="pricing=") as raised:
            await runtime.start(Agent(model, settings=settings), ASK, budgets=LIMIT)
        assert named in str(raised.value)
        assert await runtime.list() == server.requests == []
        unlimited = await runtime.start(Agent(model, settings=settings), ASK)
        assert await money(runtime, unlimited) == (None, None)
        agent = Agent(model, settings=settings, pricing=DECLARED, budgets=LIMIT)
        reserved, cost = await money(runtime, await runtime.start(agent, ASK))
    assert reserved >= cost == bill(10, 100, 10)


@pytest.mark.parametrize(
    ("model", "settings", "is_costed"),
    [
        (SONNET, {"tools": [SEARCH]}, True),
        (SONNET, {"tools": [{"type": "web_fetch_20260209", "name": "web_fetch"}]}, True),
        (SONNET, {"tools": [SEARCH, {"type": "advisor_20260301", "name": "advisor"}]}, False),
        (SONNET, {"mcp_servers": [{"authorization_token": "s3cret"}]}, True),
        (SONNET, {"fallbacks": [{"model": OPUS}]}, False),
        (SONNET, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, False),
        (LUNA, {"tools": [{"type": "web_search"}]}, False),
        (LUNA, {"previous_response_id": "resp_0"}, True),
        (LUNA, {"reasoning": {"mode": "pro"}}, True),
        (CHAT, {"web_search_options": {}}, False),
        (CHAT, {"modalities": ["text", "audio"]}, False),
        (CHAT, {"prediction": {"type": "content", "content": "Hello."}}, True),
        (CHAT, {"stream_options": None}, False),
        (CHAT, {"n_predict": 10**6}, True),
    ],
)
async def test_an_unbounded_setting_runs_only_without_a_cost_limit(
    serving, model, settings, is_costed
):
    async with serving(model, settings) as (runtime, server):
        for pricing in (None, DECLARED):
            agent = Agent(model, settings=settings, pricing=pricing)
            with pytest.raises(ConfigError, match=f"`{next(iter(settings))}.*Remove") as raised:
                await runtime.start(agent, ASK, budgets=LIMIT)
            assert "s3cret" not in str(raised.value)
        assert await runtime.list() == server.requests == []
        run = await runtime.start(Agent(model, settings=settings), ASK)
        _, cost = await money(runtime, run)
    assert (cost is not None) == is_costed


async def test_searches_are_costed_by_the_list_and_leaving_them_out_is_said_once(serving, caplog):
    settings, served = {"tools": [SEARCH]}, {"server_tool_use": {"web_search_requests": 3}}
    async with serving(SONNET, settings, served) as (runtime, _):
        _, cost = await money(runtime, await runtime.start(Agent(SONNET, settings=settings), ASK))
        assert cost - 0.03 == bill(2, 10, 0.1) and not caplog.messages
        for _ in range(2):
            run = await runtime.start(Agent(SONNET, settings=settings, pricing=DECLARED), ASK)
            assert await money(runtime, run) == (None, None)
    (warning,) = caplog.messages
    assert "No cost is recorded" in warning and "`tools`" in warning


@pytest.mark.parametrize("budgets", [None, LIMIT])
@pytest.mark.parametrize("name", ["n", "model", "max_tokens", "max_completion_tokens"])
async def test_what_salvor_sets_itself_is_refused_before_the_run(serving, name, budgets):
    async with serving(CHAT, {}) as (runtime, server):
        with pytest.raises(ConfigError, match=f"`{name}` cannot be"):
            await runtime.start(Agent(CHAT, settings={name: 2}), ASK, budgets=budgets)
        assert await runtime.list() == server.requests == []


async def test_a_limit_covers_the_settings_of_sub_agents_and_of_a_flows_agents(serving):
    searcher = Agent(SONNET, name="searcher", settings={"tools": [SEARCH]})

    @flow
    async def research(ctx):
        return await ctx.run(searcher, ASK)

    async with serving(SONNET, {}) as (runtime, server):
        for program in (Agent(SONNET, tools=[searcher.as_tool()]), research):
            with pytest.raises(ConfigError, match="`tools`"):
                await runtime.start(program, budgets=LIMIT)
    assert server.requests == []


async def test_a_plugins_prices_are_not_taken_for_those_of_a_dearer_tier(serving):
    class Prices:
        @hookimpl
        def salvor_prices(self, model):
            return DECLARED if model == "own-model" else None

    async with serving(SONNET, {}, extra_plugins=[Prices()]) as (runtime, server):
        client = client_for("own-model", base_url=server.url, api_key=KEY)
        agent = Agent("own-model", client=client, settings={"speed": "fast"}, budgets=LIMIT)
        with pytest.raises(ConfigError, match="`speed`"):
            await runtime.start(agent, ASK)
