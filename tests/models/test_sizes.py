"""What a client knows of a model's window and its greatest reply."""

import asyncio

import pytest
from models.standin import Raw, sse, whole
from models.vendors import Chat, chunk

from salvor_core.specs import ModelLimits
from salvor_plugins.providers import client, client_for


@pytest.fixture(autouse=True)
def patient_probes(monkeypatch):
    monkeypatch.setattr(client, "PROBE_SECONDS", 120)


@pytest.mark.parametrize(
    ("model", "window", "reply"),
    [
        ("claude-haiku-4-5", 200_000, 64_000),
        ("claude-opus-4-1-20250805", 200_000, 32_000),
        ("claude-3-5-haiku-latest", 200_000, 8192),
        ("openai-chat:gpt-4o-mini", 128_000, 16_384),
        ("openai:gpt-5", 272_000, 128_000),
        ("gemini:models/gemini-3-pro", 1_000_000, 65_536),
        ("openai:unheard-of", None, None),
    ],
)
async def test_a_hosted_model_has_the_size_of_its_family(model, window, reply):
    assert await client_for(model).limits(model) == ModelLimits(window, reply)


async def test_the_price_list_wins_over_the_family_and_settings_win_over_both(prices):
    name = "claude-sonnet-5-6"
    prices.find_provider_model(name, None, "anthropic", None)[1].context_window = 777_000
    assert await client_for(name).limits(name) == ModelLimits(777_000, 128_000)
    assert await client_for(name, context_window=9).limits(name) == ModelLimits(9, 128_000)
    assert await client_for(name, max_reply_tokens=5).limits(name) == ModelLimits(777_000, 5)


@pytest.mark.parametrize(
    ("name", "pages"),
    [
        ("llamacpp:m", {"/props?model=m": {"default_generation_settings": {"n_ctx": 9000}}}),
        ("vllm:m", {"/v1/models": {"data": [{"id": "a"}, {"id": "m", "max_model_len": 9000}]}}),
        ("ollama:m", {"/api/ps": {"models": [{"name": "m:latest", "context_length": 9000}]}}),
        ("ollama:m", {"/api/ps": {"models": []}, "/api/show": {"parameters": "num_ctx    9000"}}),
    ],
)
async def test_a_self_hosted_server_is_asked_once(link, name, pages):
    model = link(Chat(), name)
    model.server.pages = {path: whole(page) for path, page in pages.items()}
    found = await asyncio.gather(*(model.client.limits(name) for _ in range(3)))
    await model.ask()
    assert {*found, await model.client.limits(name)} == {ModelLimits(9000)}
    assert model.server.asked == list(pages)


async def test_ollama_gets_its_least_window_until_the_model_is_loaded(link):
    model = link(Chat(), "ollama:gpt-oss")
    trained = {"general.architecture": "oss", "oss.context_length": 131_072}
    pages = model.server.pages
    pages |= {"/api/ps": whole({"models": []}), "/api/show": whole({"model_info": trained})}
    assert await model.client.limits(model.model) == ModelLimits(4096)
    await model.ask()
    pages["/api/ps"] = whole({"models": [{"name": "gpt-oss", "context_length": 32_768}]})
    assert await model.client.limits(model.model) == ModelLimits(32_768)


@pytest.mark.parametrize(
    "page", [Raw(status=404), Raw(b"<html>"), whole({"data": [7]}), Raw(b"{", ending="hang")]
)
async def test_a_server_that_does_not_say_stops_nothing(link, page, monkeypatch):
    monkeypatch.setattr(client, "PROBE_SECONDS", 0.2)
    model = link(Chat(), "vllm:gpt-4o")
    model.server.pages["/v1/models"] = page
    for _ in range(4):
        assert await model.client.limits(model.model) == ModelLimits()
        await model.ask()
    assert len(model.server.asked) <= 2


@pytest.mark.parametrize(
    ("counts", "stop"),
    [
        ((4000, 96), "model_context_window_exceeded"),
        ((3596, 500), "max_tokens"),
        ((10, 96), "max_tokens"),
    ],
)
async def test_a_full_window_is_told_from_the_reply_limit(link, counts, stop):
    model = link(Chat(), context_window=4096)
    usage = dict(zip(("prompt_tokens", "completion_tokens"), counts, strict=True))
    model.server.queued.append(Raw(sse([chunk({"content": "a"}, "length") | {"usage": usage}])))
    assert (await model.ask())["stop_reason"] == stop
