"""How to reach a provider. No message here quotes text, since any might be a misplaced key."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from salvor_core import InvalidValue
from salvor_core.specs import ConfigError
from salvor_core.toolkit import present

from ..urls import is_http_url
from . import azure
from .catalog import Provider, vendor_at

KEY_SETTINGS = ("api_key", "api_key_env", "api_key_file", "api_key_command")
API_VERSION = re.compile(r"[\w.-]+", re.ASCII)
HEADER_NAME = re.compile(r"[A-Za-z0-9_-]+")
HEADER_VALUE = re.compile(r"[!-~]([ -~]*[!-~])?")
# The variables that each vendor's own SDK sends as headers.
_ACCOUNT_HEADERS = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
_CUSTOM_HEADERS = {"openai": "OPENAI_CUSTOM_HEADERS", "anthropic": "ANTHROPIC_CUSTOM_HEADERS"}


@dataclass(frozen=True)
class Settings:
    base_url: str
    max_tokens_field: str
    at_another_vendor: bool = False  # Then the provider's own variables are not sent there.
    api_version: str | None = None
    api_key: str | Callable[[], object] | None = field(default=None, repr=False)
    api_key_env: str | None = None
    api_key_file: str | os.PathLike[str] | None = field(default=None, repr=False)
    api_key_command: str | list[str] | None = field(default=None, repr=False)
    api_key_seconds: float = 300
    api_key_kind: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)  # Names in lower case.
    max_retries: int = 2
    timeout_seconds: float = 300  # The longest silence. A whole reply may take longer.
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    input_tokens_per_minute: int | None = None
    output_tokens_per_minute: int | None = None
    context_window: int | None = None
    max_reply_tokens: int | None = None
    strict: bool | None = None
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
        sources = [name for name in KEY_SETTINGS if name in values]
        if len(sources) > 1 and sources != ["api_key", "api_key_env"]:
            both = " and ".join(f"`{name}`" for name in sources)
            raise ConfigError(f"provider `{provider.name}` has {both}; keep one")
        url, version = _address(provider, values.get("base_url"), values.get("api_version"))
        elsewhere = "base_url" in values and vendor_at(url) not in (None, provider.vendor)
        headers = {} if elsewhere else _headers_from_variables(provider)
        headers |= {name.lower(): value for name, value in values.get("headers", {}).items()}
        values.setdefault("max_tokens_field", provider.max_tokens_field)
        values |= {"base_url": url, "api_version": version, "headers": headers}
        return cls(**values, at_another_vendor=elsewhere)


def are_headers(headers: dict[str, str]) -> bool:
    return all(HEADER_NAME.fullmatch(k) and HEADER_VALUE.fullmatch(v) for k, v in headers.items())


def _variable(name: str | None) -> str:
    return os.environ.get(name or "", "").strip()


def _headers_from_variables(provider: Provider) -> dict[str, str]:
    headers = {}
    if provider.vendor == "openai":
        headers = {name: _variable(variable) for name, variable in _ACCOUNT_HEADERS.items()}
    custom = _CUSTOM_HEADERS.get(provider.vendor or "")
    for line in _variable(custom).split("\n"):
        name, _, value = line.partition(":")
        headers[name.strip().lower()] = value.strip()
    headers = {name: value for name, value in headers.items() if value}
    if not are_headers(headers):
        variables = [custom, *(_ACCOUNT_HEADERS.values() if provider.vendor == "openai" else ())]
        raise ConfigError(
            f"{' or '.join(f'${name}' for name in variables)} holds what cannot be sent as a header"
        )
    return headers


def _address(provider: Provider, given: str | None, version: str | None) -> tuple[str, str | None]:
    """The base URL, and the `api-version` that goes in the query."""
    source, url = f"`base_url` of provider `{provider.name}`", given
    if url is None and (url := _variable(provider.base_url_env)):
        source = f"${provider.base_url_env}"
        if provider.name == "ollama" and "://" not in url:  # Ollama's own spelling: host[:port].
            url = f"http://{url}" if re.search(r":\d+(/|$)", url) else f"http://{url}:11434"
    elif given is None:
        url = provider.base_url
        if not url and provider.base_url_env:
            raise ConfigError(f"set {provider.base_url_env}, or {source}")
    url = (url or "").strip()
    if query := re.search(rf"\?api-version=({API_VERSION.pattern})$", url, re.ASCII):
        url, version = url[: query.start()], version or query[1]
    url = url.rstrip("/")
    if not is_http_url(url):
        raise ConfigError(f"{source} must be a URL that starts with http:// or https://")
    parts = urlsplit(url)
    if "@" in parts.netloc or "?" in url or "#" in url:
        raise ConfigError(
            f"{source} must have no user, password or query other than `api-version`, because URLs"
            " are logged; use `api_key_env` or `headers`"
        )
    if provider.api == "messages":
        return url.removesuffix("/v1"), version
    if provider.vendor == "azure":
        if not url.endswith("/v1"):
            version = version or _variable("OPENAI_API_VERSION") or None
        return azure.root_of(url, version), version
    if not parts.path and vendor_at(url) == "groq":  # Its SDK takes only the host.
        return f"{url}/openai/v1", version
    return url if parts.path else f"{url}/v1", version
