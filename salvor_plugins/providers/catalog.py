"""The providers that a model string can name."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from salvor_core.specs import Config, ConfigError

APIS = ("messages", "responses", "chat")


@dataclass(frozen=True)
class Provider:
    name: str  # The model string's prefix.
    api: str
    base_url: str = ""
    base_url_env: str | None = None
    key_envs: tuple[str, ...] = ()
    vendor: str | None = None  # Its id in genai-prices. A vendor's own URL needs a key.
    max_tokens_field: str = "max_tokens"
    table: str | None = None  # Its table in the configuration, if that is not `name`.

    @property
    def self_hosted(self) -> bool:
        return self.name in BUILT_IN and self.vendor is None

    def configured(self, config: Config | None) -> dict[str, Any]:
        """The settings that `config` holds for this provider."""
        name = self.table or self.name
        table = (config or {}).get(name, {})
        if not isinstance(table, Mapping):
            raise ConfigError(f"`{name}` in the configuration must be a table of settings")
        settings = dict(table)
        if self.name not in BUILT_IN:
            del settings["api"]
        return settings

    def model_id(self, model: str) -> str:
        """The model as the server knows it. Colons of its own, as in `qwen3:8b`, stay."""
        prefix, colon, rest = model.partition(":")
        return rest if colon and (prefix == self.name or prefix in BUILT_IN) else model


_OPENAI = Provider(
    "openai",
    "responses",
    "https://api.openai.com/v1",
    "OPENAI_BASE_URL",
    ("OPENAI_API_KEY",),
    vendor="openai",
    max_tokens_field="max_output_tokens",
)

BUILT_IN = {
    provider.name: provider
    for provider in (
        Provider(
            "anthropic",
            "messages",
            "https://api.anthropic.com",
            "ANTHROPIC_BASE_URL",
            ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
            vendor="anthropic",
        ),
        _OPENAI,
        replace(
            _OPENAI,
            name="openai-chat",
            api="chat",
            max_tokens_field="max_completion_tokens",
            table="openai",
        ),
        Provider(
            "gemini",
            "chat",
            "https://generativelanguage.googleapis.com/v1beta/openai",
            "GEMINI_BASE_URL",
            ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
            vendor="google",
        ),
        Provider("ollama", "chat", "http://127.0.0.1:11434/v1", "OLLAMA_HOST", ("OLLAMA_API_KEY",)),
        Provider("vllm", "chat", "http://127.0.0.1:8000/v1", "VLLM_BASE_URL", ("VLLM_API_KEY",)),
        Provider(
            "llamacpp", "chat", "http://127.0.0.1:8080/v1", "LLAMACPP_BASE_URL", ("LLAMA_API_KEY",)
        ),
    )
}


def provider_for(model: str, config: Config | None = None) -> Provider | None:
    """The provider that a model string names: a built-in one, or a table with an `api` key."""
    if model.startswith("claude-"):
        return BUILT_IN["anthropic"]
    prefix, colon, _ = model.partition(":")
    if not colon:
        return None
    if prefix in BUILT_IN:
        return BUILT_IN[prefix]
    table = (config or {}).get(prefix)
    if not isinstance(table, Mapping) or "api" not in table:
        return None
    if table["api"] not in APIS:
        raise ConfigError(f"`api` of provider `{prefix}` must be one of {', '.join(APIS)}")
    field = _OPENAI.max_tokens_field if table["api"] == "responses" else "max_tokens"
    return Provider(prefix, table["api"], max_tokens_field=field)
