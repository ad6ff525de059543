"""Models behind OpenAI's Responses API, and the many servers that speak Chat Completions."""

from typing import TYPE_CHECKING

from salvor_core.specs import Config, ModelClient, hookimpl, lazy_exports

if TYPE_CHECKING:
    from .chat import ChatClient
    from .responses import ResponsesClient

__all__ = ["ChatClient", "ResponsesClient"]
__getattr__ = lazy_exports(__name__, ChatClient="chat", ResponsesClient="responses")


@hookimpl
def salvor_model_client(model: str, config: Config) -> ModelClient | None:
    from ..providers import client_for, provider_for

    provider = provider_for(model, config)
    return client_for(model, config=config) if provider and provider.api != "messages" else None
