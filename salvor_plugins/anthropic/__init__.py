"""Models behind Anthropic's Messages API: `claude-...` and `anthropic:...`."""

from typing import TYPE_CHECKING

from salvor_core.specs import Config, ModelClient, hookimpl, lazy_exports

if TYPE_CHECKING:
    from .client import AnthropicClient

__all__ = ["AnthropicClient"]
__getattr__ = lazy_exports(__name__, AnthropicClient="client")


@hookimpl
def salvor_model_client(model: str, config: Config) -> ModelClient | None:
    from ..providers import client_for, provider_for

    provider = provider_for(model, config)
    return client_for(model, config=config) if provider and provider.api == "messages" else None
