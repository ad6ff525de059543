"""What the model providers share, and the one place where a model string chooses among them."""

from __future__ import annotations

from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from salvor_core.specs import Config, ConfigError
from salvor_core.toolkit import brief, present

from . import azure
from .catalog import BUILT_IN
from .catalog import provider_for as provider_for
from .settings import KEY_SETTINGS, Settings

if TYPE_CHECKING:
    from .client import HttpModelClient

__all__ = ["client_for"]

_CLIENTS = {
    "messages": ("salvor_plugins.anthropic.client", "AnthropicClient"),
    "responses": ("salvor_plugins.openai.responses", "ResponsesClient"),
    "chat": ("salvor_plugins.openai.chat", "ChatClient"),
}


def client_for(model: str, *, config: Config | None = None, **settings: Any) -> HttpModelClient:
    """The client for a model string such as `claude-sonnet-5-6` or `ollama:qwen3`.

    `settings` are the fields of `settings.Settings` (`base_url`, `api_key`, `api_key_env`,
    `context_window`, `max_retries` and more). `api_key` may be a function, sync or async, that is
    called for each request. Settings that are not None win over the provider's table in `config`.
    Given a `base_url`, a model with no known prefix means Messages.
    """
    given = present(**settings)
    provider = provider_for(model, config)
    if provider is None and "base_url" in given:
        provider = BUILT_IN["anthropic"]
    if provider is None:
        prefixes = ", ".join(f"`{name}:`" for name in BUILT_IN)
        raise ConfigError(
            f"no provider is known for model `{brief(model)}`; start it with `claude-` or one of"
            f" {prefixes}, or give a base URL"
        )
    replaced = KEY_SETTINGS if given.keys() & KEY_SETTINGS else ()
    given = {k: v for k, v in provider.configured(config).items() if k not in replaced} | given
    if provider.vendor == "azure" and provider.api == "responses":
        read = Settings.read(provider, given)
        if not azure.has_responses(read.base_url, read.api_version):
            provider = replace(provider, api="chat")
    return _client_class(provider.api)(provider, **given)


def _client_class(api: str) -> type[HttpModelClient]:
    """Imported on first use, since each client's module imports this package."""
    module, name = _CLIENTS[api]
    found: type[HttpModelClient] = getattr(import_module(module), name)
    return found
