"""Model strings and settings. Clients with a vendor's URL are built here, and never called."""

import subprocess
import sys

import pytest
from models.vendors import Chat

from salvor_core.specs import ConfigError
from salvor_plugins import anthropic, openai
from salvor_plugins.anthropic import AnthropicClient
from salvor_plugins.openai import ChatClient, ResponsesClient
from salvor_plugins.providers import client_for

URL = "https://gateway.invalid"


@pytest.mark.parametrize(
    ("model", "kind", "variable"),
    [
        ("claude-haiku-5-5", AnthropicClient, "ANTHROPIC_API_KEY"),
        ("anthropic:other", AnthropicClient, "ANTHROPIC_API_KEY"),
        ("openai:gpt-6-luna", ResponsesClient, "OPENAI_API_KEY"),
        ("openai-chat:gpt-4o", ChatClient, "OPENAI_API_KEY"),
        ("gemini:gemini-3-pro-preview", ChatClient, "GEMINI_API_KEY"),
        ("ollama:qwen3:8b", ChatClient, None),
        ("vllm:org/model", ChatClient, None),
        ("llamacpp:m", ChatClient, None),
    ],
)
def test_one_plugin_serves_each_string_and_only_vendors_need_a_key(
    model, kind, variable, monkeypatch
):
    offers = [plugin.salvor_model_client(model, {}) for plugin in (anthropic, openai)]
    (client,) = filter(None, offers)
    assert type(client) is kind
    client_for(model, base_url=URL).check()
    if variable:
        monkeypatch.setenv(variable, " \n")
        with pytest.raises(ConfigError, match=f"set {variable}"):
            client.check()
        monkeypatch.setenv(variable, "made-up")
    client.check()


def test_an_unknown_string_means_messages_only_with_a_base_url():
    assert type(client_for("llama3:8b", base_url=URL)) is AnthropicClient
    assert anthropic.salvor_model_client("m", {}) is openai.salvor_model_client("m", {}) is None
    with pytest.raises(ConfigError, match="`openai:`"):
        client_for("gpt-6-luna")


def test_arguments_win_over_the_configuration_and_that_over_the_environment(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{URL}/env")
    config = {"openai": {"base_url": f"{URL}/config/", "max_retries": 5}}
    assert client_for("openai:m").settings.base_url == f"{URL}/env"
    assert client_for("openai-chat:m", config=config).settings.base_url == f"{URL}/config"
    client = client_for("openai:m", config=config, base_url=URL, max_retries=None)
    assert (client.settings.base_url, client.max_retries) == (f"{URL}/v1", 5)


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("box.invalid", "http://box.invalid:11434/v1"),
        ("box.invalid:99", "http://box.invalid:99/v1"),
        ("https://box.invalid/", "https://box.invalid/v1"),
    ],
)
def test_ollama_host_is_read_as_ollama_spells_it(host, url, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert client_for("ollama:m").settings.base_url == url


async def test_a_table_defines_a_provider_of_ones_own(link, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai-only")
    vendor = Chat()
    vendor.key = None
    config = {"acme": {"api": "chat", "max_tokens_field": "max_completion_tokens"}}
    model = link(vendor, "acme:big:v2", config=config, api_key=None)
    await model.ask()
    sent = model.server.requests[0]
    assert (sent["model"], sent["max_completion_tokens"]) == ("big:v2", 500)
    assert "max_tokens" not in sent and "authorization" not in model.server.headers[0]


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ("s3cret", "must be a table"),
        ({"base_uri": URL}, "unknown key `base_uri`; did you mean `base_url`"),
        ({"base_url": "s3cret.invalid"}, "starts with http"),
        ({"base_url": "http://[s3cret"}, "starts with http"),
        ({"base_url": "http://host.invalid:s3cret"}, "starts with http"),
        ({"base_url": "https://me:s3cret@host.invalid"}, "no user, password or query"),
        ({"base_url": "https://host.invalid?key=s3cret"}, "no user, password or query"),
        ({"api_key_env": "sk-s3cret"}, "name of an environment variable"),
        ({"headers": {"x-key": "s3cret\nx: y"}}, "one-line"),
        ({"timeout_seconds": 0}, "positive"),
        ({"requests_per_minute": True}, "whole number"),
    ],
)
def test_a_bad_setting_is_named_and_its_value_is_not(table, complaint):
    with pytest.raises(ConfigError, match=complaint) as raised:
        client_for("claude-x", config={"anthropic": table})
    assert "s3cret" not in str(raised.value)


def test_entry_modules_and_unpriced_models_import_nothing_heavy():
    program = """
import sys
from salvor_plugins import anthropic, mock_model, openai, prices
assert prices.salvor_prices("scripted", {}) is prices.salvor_prices("ollama:m", {}) is None
openai.salvor_model_client("ollama:m", {}).check()
print(*{"httpx", "genai_prices", "click", "pydantic", "http.server"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []
