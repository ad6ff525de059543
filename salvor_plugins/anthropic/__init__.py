"""Models behind Anthropic's Messages API: `claude-...` and `anthropic:...`."""

from typing import TYPE_CHECKING

from salvor_core.specs import Config, ModelClient, hookimpl

from ..providers import client_class, client_for, provider_for

if TYPE_CHECKING:
    from .client import AnthropicClient

__all__ = ["AnthropicClient"]

_APIS = {"AnthropicClient": "messages"}


def __getattr__(name: str) -> object:
    if name not in _APIS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return client_class(_APIS[name])


@hookimpl
def salvor_model_client(model: str, config: Config) -> ModelClient | None:
    provider = provider_for(model, config)
    return client_for(model, config=config) if provider and provider.api == "messages" else None
