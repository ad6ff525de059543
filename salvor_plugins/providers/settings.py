"""How to reach a provider. No message here quotes text, since any might be a misplaced key."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from salvor_core import InvalidValue
from salvor_core.specs import ConfigError
from salvor_core.toolkit import present

from ..redaction import spellings_of
from ..urls import is_http_url
from .catalog import Provider

HEADER_NAME = re.compile(r"[A-Za-z0-9_-]+")
HEADER_VALUE = re.compile(r"[!-~]([ -~]*[!-~])?")
_SECRET_HEADER = re.compile("auth|cookie|key|secret|token", re.IGNORECASE)


@dataclass(frozen=True)
class Settings:
    base_url: str
    max_tokens_field: str
    api_key: str | None = field(default=None, repr=False)
    api_key_env: str | None = None
    api_key_kind: str = "api_key"
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    max_retries: int = 2
    timeout_seconds: float = 300  # The longest silence. A whole reply may take longer.
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    context_window: int | None = None
    max_reply_tokens: int | None = None
    prompt_caching: bool = True
    attachments: bool = True

    @classmethod
    def read(cls, provider: Provider, given: Mapping[str, Any]) -> "Settings":
        values = present(**given)
        if values:
            from .table import ProviderTable

            try:
                ProviderTable.read(values)
            except InvalidValue as error:
                raise ConfigError(f"for provider `{provider.name}`, {error}") from None
        values["base_url"] = _base_url(provider, values.get("base_url"))
        values.setdefault("max_tokens_field", provider.max_tokens_field)
        return cls(**values)


def _base_url(provider: Provider, given: str | None) -> str:
    source, url = f"`base_url` of provider `{provider.name}`", given
    if url is None and (url := os.environ.get(provider.base_url_env or "", "").strip()):
        source = f"${provider.base_url_env}"
        if provider.name == "ollama" and "://" not in url:  # Ollama's own spelling: host[:port].
            url = f"http://{url}" if re.search(r":\d+(/|$)", url) else f"http://{url}:11434"
    elif given is None:
        url = provider.base_url
    url = (url or "").strip().rstrip("/")
    if not is_http_url(url):
        raise ConfigError(f"{source} must be a URL that starts with http:// or https://")
    parts = urlsplit(url)
    if "@" in parts.netloc or "?" in url or "#" in url:
        raise ConfigError(
            f"{source} must have no user, password or query, because URLs are logged;"
            " use `api_key_env` or `headers`"
        )
    if provider.api == "messages":
        return url.removesuffix("/v1")
    return url if parts.path else f"{url}/v1"


@dataclass(frozen=True)
class Key:
    secret: str = field(repr=False)
    source: str  # The variable or setting that it came from.


def current_key(provider: Provider, settings: Settings) -> Key | None:
    """Read afresh for each call, so that a rotated key takes effect at once."""
    variables = (settings.api_key_env,) if settings.api_key_env else provider.key_envs
    offers = {"api_key": settings.api_key} | {name: os.environ.get(name) for name in variables}
    for source, value in offers.items():
        if secret := (value or "").strip():
            if not HEADER_VALUE.fullmatch(secret):
                raise ConfigError(
                    f"the key in {source} has a line break or a character that is not ASCII;"
                    " copy it again"
                )
            return Key(secret, source)
    if provider.vendor and settings.base_url == provider.base_url:
        raise ConfigError(f"provider `{provider.name}` needs a key; set {variables[0]}")
    return None


def redact(text: str, key: Key | None, settings: Settings) -> str:
    """Remove credentials from what a server said, in the spellings that an echo may have."""
    secrets = [v.split()[-1] for name, v in settings.headers.items() if _SECRET_HEADER.search(name)]
    for secret in [key.secret, *secrets] if key else secrets:
        for spelling in sorted(spellings_of(secret), key=len, reverse=True):
            text = text.replace(spelling, "[redacted]")
    return text
