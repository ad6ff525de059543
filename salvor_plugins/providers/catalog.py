"""The providers that a model string can name."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

from salvor_core.specs import Config, ConfigError

APIS = ("messages", "responses", "chat")
_AZURE_HOSTS = (".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com")


@dataclass(frozen=True)
class Provider:
    name: str  # The model string's prefix.
    api: str
    base_url: str = ""
    base_url_env: str | None = None
    key_envs: tuple[str, ...] = ()
    vendor: str | None = None  # Its id in genai-prices.
    chat_limit_field: str = "max_tokens"  # What limits a reply on Chat Completions.
    table: str | None = None  # Its table in the configuration, if that is not `name`.
    self_hosted: bool = False
    formats: bool = False  # Whether its Chat Completions can hold a reply to a schema.

    @property
    def max_tokens_field(self) -> str:
        fields = {"messages": "max_tokens", "responses": "max_output_tokens"}
        return fields.get(self.api, self.chat_limit_field)

    def configured(self, config: Config | None) -> dict[str, Any]:
        """The settings that `config` holds for this provider."""
        name = self.table or self.name
        table = (config or {}).get(name, {})
        if not isinstance(table, Mapping):
            raise ConfigError(f"`{name}` in the configuration must be a table of settings")
        return {key: value for key, value in table.items() if key != "api"}

    def model_id(self, model: str) -> str:
        """The model as the server knows it. Colons of its own, as in `qwen3:8b`, stay."""
        prefix, colon, rest = model.partition(":")
        known = prefix in BUILT_IN and prefix != "mistral"  # Ollama has a model `mistral:7b`.
        return rest if colon and (prefix == self.name or known) else model


def _hosted(name: str, url: str, **fields: Any) -> Provider:
    defaults: dict[str, Any] = {
        "key_envs": (f"{name.upper()}_API_KEY",),
        "vendor": name,
        "formats": True,
    }
    return Provider(name, "chat", url, f"{name.upper()}_BASE_URL", **defaults | fields)


def _self_hosted(name: str, port: int, url_env: str, key_env: str) -> Provider:
    url = f"http://127.0.0.1:{port}/v1"
    return Provider(name, "chat", url, url_env, (key_env,), self_hosted=True, formats=True)


_NEWER_FIELD = "max_completion_tokens"
_OPENAI = _hosted("openai", "https://api.openai.com/v1", chat_limit_field=_NEWER_FIELD)
_AZURE = replace(
    _OPENAI,
    name="azure",
    base_url="",
    base_url_env="AZURE_OPENAI_ENDPOINT",
    key_envs=("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
    vendor="azure",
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
        replace(_OPENAI, api="responses"),
        replace(_OPENAI, name="openai-chat", table="openai"),
        replace(_AZURE, api="responses"),
        replace(_AZURE, name="azure-chat", table="azure"),
        _hosted(
            "gemini",
            "https://generativelanguage.googleapis.com/v1beta/openai",
            key_envs=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
            vendor="google",
        ),
        _hosted("cerebras", "https://api.cerebras.ai/v1", chat_limit_field=_NEWER_FIELD),
        _hosted("deepseek", "https://api.deepseek.com/v1", formats=False),
        _hosted("fireworks", "https://api.fireworks.ai/inference/v1"),
        _hosted("groq", "https://api.groq.com/openai/v1", chat_limit_field=_NEWER_FIELD),
        _hosted("mistral", "https://api.mistral.ai/v1"),
        _hosted(
            "moonshot",
            "https://api.moonshot.ai/v1",
            key_envs=("MOONSHOT_API_KEY", "MOONSHOTAI_API_KEY"),
            vendor="moonshotai",
            formats=False,
        ),
        _hosted("openrouter", "https://openrouter.ai/api/v1"),
        _hosted("together", "https://api.together.xyz/v1"),
        _hosted("xai", "https://api.x.ai/v1", vendor="x-ai"),
        _hosted("zai", "https://api.z.ai/api/paas/v4", formats=False),
        _self_hosted("llamacpp", 8080, "LLAMACPP_BASE_URL", "LLAMA_API_KEY"),
        _self_hosted("lmstudio", 1234, "LMSTUDIO_BASE_URL", "LMSTUDIO_API_KEY"),
        _self_hosted("ollama", 11434, "OLLAMA_HOST", "OLLAMA_API_KEY"),
        _self_hosted("vllm", 8000, "VLLM_BASE_URL", "VLLM_API_KEY"),
    )
}
_VENDORS = {urlsplit(p.base_url).hostname: p.vendor for p in BUILT_IN.values() if p.base_url}


def vendor_at(url: str) -> str | None:
    """The vendor whose own server this is."""
    host = (urlsplit(url).hostname or "").rstrip(".")
    return "azure" if host.endswith(_AZURE_HOSTS) else _VENDORS.get(host)


def provider_for(model: str, config: Config | None = None) -> Provider | None:
    """The provider that a model string names: a built-in one, or a table with an `api` key."""
    prefix, colon, _ = model.partition(":")
    if model.startswith("claude-"):
        prefix = "anthropic"
    elif not colon:
        return None
    built_in, table = BUILT_IN.get(prefix), (config or {}).get(prefix)
    if not isinstance(table, Mapping) or "api" not in table:
        return built_in
    if table["api"] not in APIS:
        raise ConfigError(f"`api` of provider `{prefix}` must be one of {', '.join(APIS)}")
    if built_in and ("base_url" not in table or built_in.self_hosted or prefix == "azure"):
        return replace(built_in, api=table["api"])
    return Provider(prefix, table["api"])  # It gets no key or price for having a vendor's name.
